// Opens files, and copies an original first if it could change.
#pragma once

#include "guard/overlay/lookup.h"

namespace devguard::overlay {

// Afterwards `at.file` may be opened with these flags.
bool LocateToOpen(int folder, const char* name, int flags, Location& at);

int Open(int folder, const char* name, int flags, mode_t mode = 0);

}  // namespace devguard::overlay
