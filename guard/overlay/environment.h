// Keeps the overlay in a child process whose parent has given it an environment of its own.
#pragma once

#include <alloca.h>

#include <cstddef>

namespace devguard::overlay {

// How many bytes AddOverlayTo needs.
size_t RoomForEnvironment(char* const* environment);
char** AddOverlayTo(char* const* environment, void* room);

// Calls `start` with the environment and what the overlay needs. It is built on the stack, since
// this may be the child of a vfork.
template <typename Start>
int WithOverlay(char* const* environment, Start start) {
  void* room = alloca(RoomForEnvironment(environment));
  return start(AddOverlayTo(environment, room));
}

}  // namespace devguard::overlay
