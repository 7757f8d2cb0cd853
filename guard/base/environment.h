// Reads environment variables.
#ifndef DEVGUARD_GUARD_BASE_ENVIRONMENT_H_
#define DEVGUARD_GUARD_BASE_ENVIRONMENT_H_

#include <cstdlib>
#include <string>

namespace devguard {

// Empty if it is not set.
inline std::string EnvironmentVariable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_ENVIRONMENT_H_
