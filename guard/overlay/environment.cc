#include "guard/overlay/environment.h"

#include <cstdio>
#include <cstdlib>
#include <span>

#include "guard/overlay/settings.h"

namespace devguard::overlay {
namespace {

// The run's folder, LD_PRELOAD and LD_LIBRARY_PATH, and the null at the end.
constexpr size_t kAddedVariables = 4;

std::span<char* const> VariablesOf(char* const* environment) {
  size_t count = 0;
  while (environment != nullptr && environment[count] != nullptr) ++count;
  return {environment, count};
}

// The place of the variable that starts with `name`, or else the free one at the end.
char** PlaceOf(char** environment, std::string_view name) {
  while (*environment != nullptr && !std::string_view(*environment).starts_with(name))
    ++environment;
  return environment;
}

template <typename... Parts>
char* Join(char*& room, Parts... parts) {
  char* start = room;
  for (const std::string_view part : {std::string_view(parts)...})
    room = std::ranges::copy(part, room).out;
  *room++ = '\0';
  return start;
}

// system() and popen() start their shell with the process's own environment.
void RestoreOwnEnvironment() {
  WithOverlay(environ, [](char** wanted) {
    const auto present = VariablesOf(environ);
    const auto variables = VariablesOf(wanted);
    char* missing[kAddedVariables] = {};
    for (size_t i = 0, count = 0; i < variables.size(); ++i) {
      if (i >= present.size() || variables[i] != present[i]) missing[count++] = variables[i];
    }
    for (char* variable : VariablesOf(missing)) {
      if (char* kept = strdup(variable)) putenv(kept);
    }
    return 0;
  });
}

}  // namespace

size_t RoomForEnvironment(char* const* environment) {
  const auto variables = VariablesOf(environment);
  size_t size = (variables.size() + kAddedVariables) * sizeof(char*);
  size += sizeof(kRunVariable) + RunFolder().size() + 1;
  for (const Record& record : Records()) {
    if (record.kind == Record::kLoaderEntry) size += record.text.size() + 2;
  }
  for (const std::string_view variable : variables) {
    if (variable.starts_with("LD_")) size += variable.size();
  }
  return size;
}

char** AddOverlayTo(char* const* environment, void* room) {
  const auto variables = VariablesOf(environment);
  char** result = static_cast<char**>(room);
  std::fill_n(std::ranges::copy(variables, result).out, kAddedVariables, nullptr);
  if (RunFolder().empty()) return result;
  char* text = reinterpret_cast<char*>(result + variables.size() + kAddedVariables);
  if (char** place = PlaceOf(result, Path(kRunVariable, "=").view()); *place == nullptr)
    *place = Join(text, kRunVariable, "=", RunFolder());
  for (const Record& record : Records()) {
    if (record.kind != Record::kLoaderEntry) continue;
    const std::string_view name(record.text.data(), record.text.find('=') + 1);
    std::string_view entry = record.text;
    entry.remove_prefix(name.size());
    char** place = PlaceOf(result, name);
    if (*place == nullptr || *place == name) {
      *place = Join(text, record.text);
    } else if (std::string_view(*place).find(entry) == std::string_view::npos) {
      *place = Join(text, *place, ":", entry);
    }
  }
  return result;
}

DEVGUARD_WRAP(int, system, const char* command) {
  RestoreOwnEnvironment();
  return DEVGUARD_NEXT(system)(command);
}

DEVGUARD_WRAP(FILE*, popen, const char* command, const char* mode) {
  RestoreOwnEnvironment();
  return DEVGUARD_NEXT(popen)(command, mode);
}

}  // namespace devguard::overlay
