// Which of torch's entry points get which hook.
#ifndef DEVGUARD_BINDINGS_MODULE_INSTALL_H_
#define DEVGUARD_BINDINGS_MODULE_INSTALL_H_

#include <string>

namespace devguard {

// `library` is guard/torch, compiled for the torch that is loaded. Needs the GIL. Throws.
void InstallHooks(const std::string& library);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MODULE_INSTALL_H_
