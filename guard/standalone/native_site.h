// Where a C++ program called into libtorch, and whether it would catch the error there.
#ifndef DEVGUARD_GUARD_STANDALONE_NATIVE_SITE_H_
#define DEVGUARD_GUARD_STANDALONE_NATIVE_SITE_H_

#include "guard/base/sites.h"

namespace devguard {

struct NativeSite {
  // The file and line, given debug information and addr2line. Otherwise the binary and an offset.
  Site site;
  bool handled = false;  // By a catch in a frame up to and including the site.
};

// Thread-safe. Each call path is symbolised once.
NativeSite FindNativeSite();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_STANDALONE_NATIVE_SITE_H_
