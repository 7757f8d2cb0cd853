# Puts the licence of each project in NOTICES.md into the wheel, from the copy that was built with.
set(licenses "${SKBUILD_METADATA_DIR}/licenses")

function(devguard_install_license project)
  file(GLOB found ${ARGN})
  if(found)
    list(GET found 0 license)
    install(FILES "${license}" DESTINATION "${licenses}/${project}" RENAME LICENSE)
  elseif(DEVGUARD_STAGE)
    message(FATAL_ERROR "The licence of ${project} is not at ${ARGN}.")
  else()
    message(WARNING "The licence of ${project} was not found, so do not pass this wheel on.")
  endif()
endfunction()

devguard_install_license(abseil "${DEVGUARD_SOURCES}/abseil/LICENSE")
devguard_install_license(nlohmann-json "${DEVGUARD_SOURCES}/json/LICENSE.MIT"
                         "${nlohmann_json_DIR}/../../doc/nlohmann-json3-dev/copyright")
devguard_install_license(pybind11 "${pybind11_INCLUDE_DIR}/../../pybind11-*.dist-info/licenses/LICENSE")
if(DEVGUARD_STAGE)
  install(DIRECTORY "${DEVGUARD_STAGE}/licenses/" DESTINATION "${licenses}")
endif()
