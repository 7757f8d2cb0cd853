// libc makes temporary files with calls of its own, which no wrapper sees.
#include <sys/random.h>

#include <cstdio>

#include "guard/overlay/opening.h"

namespace devguard::overlay {
namespace {

constexpr std::string_view kBlanks = "XXXXXX";
constexpr std::string_view kLetters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

// Fills in the pattern until `make` finds the name free.
template <typename Make>
int MakeUnderNewName(char* pattern, int suffix, Make make) {
  const size_t size = std::strlen(pattern);
  if (suffix < 0 || size < kBlanks.size() + suffix) return Fail(EINVAL);
  char* blanks = pattern + size - suffix - kBlanks.size();
  if (std::string_view(blanks, kBlanks.size()) != kBlanks) return Fail(EINVAL);
  for (int attempt = 0; attempt < TMP_MAX; ++attempt) {
    unsigned char noise[kBlanks.size()];
    if (getrandom(noise, sizeof(noise), 0) < 0) return -1;
    for (size_t i = 0; i < sizeof(noise); ++i) blanks[i] = kLetters[noise[i] % kLetters.size()];
    if (const int result = make(); result >= 0 || errno != EEXIST) return result;
  }
  return -1;
}

}  // namespace

DEVGUARD_WRAP(int, mkostemps, char* pattern, int suffix, int flags) {
  flags = (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL;
  return MakeUnderNewName(pattern, suffix,
                          [&] { return Open(AT_FDCWD, pattern, flags, S_IRUSR | S_IWUSR); });
}
DEVGUARD_WRAP(int, mkstemps, char* pattern, int suffix) {
  return wrap_mkostemps(pattern, suffix, 0);
}
DEVGUARD_WRAP(int, mkostemp, char* pattern, int flags) { return wrap_mkostemps(pattern, 0, flags); }
DEVGUARD_WRAP(int, mkstemp, char* pattern) { return wrap_mkostemps(pattern, 0, 0); }
DEVGUARD_ALIAS(mkostemps, mkostemps64);
DEVGUARD_ALIAS(mkstemps, mkstemps64);
DEVGUARD_ALIAS(mkostemp, mkostemp64);
DEVGUARD_ALIAS(mkstemp, mkstemp64);

DEVGUARD_WRAP(char*, mkdtemp, char* pattern) {
  return MakeUnderNewName(pattern, 0, [&] { return mkdir(pattern, S_IRWXU); }) == 0 ? pattern
                                                                                    : nullptr;
}

DEVGUARD_WRAP(FILE*, tmpfile) {
  char name[] = P_tmpdir "/tmpfXXXXXX";
  const int descriptor = wrap_mkstemp(name);
  if (descriptor < 0) return nullptr;
  unlink(name);
  return fdopen(descriptor, "w+b");
}
DEVGUARD_ALIAS(tmpfile, tmpfile64);

}  // namespace devguard::overlay
