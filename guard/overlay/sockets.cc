// Unix sockets that have a name in a folder, as those of multiprocessing do.
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>

#include "guard/overlay/lookup.h"
#include "guard/overlay/settings.h"

namespace devguard::overlay {
namespace {

constexpr size_t kNameOffset = offsetof(sockaddr_un, sun_path);
constexpr size_t kMaxSocketName = sizeof(sockaddr_un::sun_path) - 1;

bool HasFileName(const sockaddr_un* address, socklen_t size) {
  return address != nullptr && size > kNameOffset && address->sun_family == AF_UNIX &&
         address->sun_path[0] != '\0';
}

Path FileNameOf(const sockaddr_un* address, socklen_t size) {
  return Path(std::string_view(address->sun_path, strnlen(address->sun_path, size - kNameOffset)));
}

template <typename Use>
auto WithAddress(const Path& file, Use use) -> decltype(use(nullptr, 0)) {
  if (file.size() > kMaxSocketName) return Fail(ENAMETOOLONG);
  sockaddr_un address = {AF_UNIX, {}};
  std::memcpy(address.sun_path, file.c_str(), file.size());
  return use(&address, sizeof(address));
}

template <typename Use>
auto Reach(const sockaddr_un* address, socklen_t size, Use use) -> decltype(use(nullptr, 0)) {
  if (!HasFileName(address, size)) return use(address, size);
  Location at;
  if (!LocateExisting(AT_FDCWD, FileNameOf(address, size).c_str(), Last::kFollow, at)) return -1;
  if (at.file.size() <= kMaxSocketName) return WithAddress(at.file, use);
  const Descriptor socket(at.file.c_str(), O_PATH);
  return WithAddress(LinkTo(socket.get()), use);
}

}  // namespace

DEVGUARD_WRAP(int, bind, int socket, const sockaddr_un* address, socklen_t size) {
  const auto bind_to = [&](const sockaddr_un* chosen, socklen_t length) {
    return Kernel(SYS_bind, socket, chosen, length);
  };
  if (!HasFileName(address, size)) return bind_to(address, size);
  Location at;
  if (!LocateNew(AT_FDCWD, FileNameOf(address, size).c_str(), at))
    return Fail(errno == EEXIST ? EADDRINUSE : errno);
  if (at.kind == Location::kShared) return bind_to(address, size);
  if (at.file.size() <= kMaxSocketName) return WithAddress(at.file, bind_to);
  // The socket gets a short name as well. That one stays, because getsockname() returns it.
  Path other(RunFolder(), "/");
  AppendUniqueName(other);
  if (WithAddress(other, bind_to) != 0) return -1;
  return Kernel(SYS_linkat, AT_FDCWD, other.c_str(), AT_FDCWD, at.file.c_str(), 0);
}

DEVGUARD_WRAP(int, connect, int socket, const sockaddr_un* address, socklen_t size) {
  return Reach(address, size, [&](const sockaddr_un* chosen, socklen_t length) {
    return DEVGUARD_NEXT(connect)(socket, chosen, length);
  });
}

DEVGUARD_WRAP(ssize_t, sendto, int socket, const void* data, size_t count, int flags,
              const sockaddr_un* address, socklen_t size) {
  return Reach(address, size, [&](const sockaddr_un* chosen, socklen_t length) {
    return DEVGUARD_NEXT(sendto)(socket, data, count, flags, chosen, length);
  });
}

}  // namespace devguard::overlay
