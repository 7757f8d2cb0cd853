// Locks that survive fork(), after which the thread that held one is gone. Shared with the parts
// that are compiled against torch, so free of abseil.
//
// Every lock that a forked child goes on using is one of these two. The locks in Runtime::Run need
// not be, since the child replaces all of that.
#ifndef DEVGUARD_GUARD_ABI_LOCKS_H_
#define DEVGUARD_GUARD_ABI_LOCKS_H_

#include <pthread.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace devguard {

// Holds one lock's place in the fork handlers.
class ForkHandler {
 public:
  // `held` is locked during the fork. Otherwise `renew(lock)` is called in the child.
  explicit ForkHandler(std::mutex* held, void (*renew)(void*) = nullptr, void* lock = nullptr)
      : held_(held), renew_(renew), lock_(lock) {
    const std::lock_guard guard(All().mutex);
    All().handlers.push_back(this);
  }
  ForkHandler(const ForkHandler&) = delete;
  ForkHandler& operator=(const ForkHandler&) = delete;
  ~ForkHandler() {
    const std::lock_guard guard(All().mutex);
    std::erase(All().handlers, this);
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::vector<const ForkHandler*> handlers;
  };

  static Registry& All() {
    static auto* const registry = [] {
      pthread_atfork(
          HoldAll, [] { Release(All().handlers.size()); }, InChild);
      return new Registry;
    }();
    return *registry;
  }

  // It lets go and starts over if one is taken, so the order in which locks nest does not matter.
  static void HoldAll() {
    for (;; std::this_thread::yield()) {
      All().mutex.lock();
      const auto& handlers = All().handlers;
      const auto taken = std::ranges::find_if(handlers, [](const ForkHandler* handler) {
        return handler->held_ != nullptr && !handler->held_->try_lock();
      });
      if (taken == handlers.end()) return;
      Release(taken - handlers.begin());
    }
  }

  static void Release(size_t count) {
    for (size_t i = 0; i < count; ++i) {
      if (std::mutex* held = All().handlers[i]->held_) held->unlock();
    }
    All().mutex.unlock();
  }

  static void InChild() {
    for (const ForkHandler* handler : All().handlers) {
      if (handler->renew_ != nullptr) handler->renew_(handler->lock_);
    }
    Release(All().handlers.size());
  }

  std::mutex* held_;
  void (*renew_)(void*);
  void* lock_;
};

// Guards data. A fork waits for it, so that the child gets that data whole. The forking thread may
// have the GIL, so a holder must not run Python, or drop a tensor or a Python object.
class Mutex : public std::mutex {
  ForkHandler handler_{this};
};

// Makes threads take turns, and guards no data. A holder may run Python. A fork does not wait for
// it, and the child finds it free.
template <typename Lock>
class Turn : public Lock {
  ForkHandler handler_{nullptr, [](void* lock) { std::construct_at(static_cast<Lock*>(lock)); },
                       static_cast<Lock*>(this)};
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ABI_LOCKS_H_
