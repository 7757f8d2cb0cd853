#include "guard/abi/locks.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <latch>

namespace devguard {
namespace {

bool HoldsInChild(const auto& condition) {
  const pid_t child = fork();
  if (child == 0) _exit(condition() ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Locks, AChildGetsWholeDataInWhateverOrderLocksNest) {
  Mutex inner;
  Mutex outer;
  int halves = 0;
  std::atomic<bool> stop = false;
  std::thread writer([&] {
    for (; !stop; usleep(100)) {
      const std::lock_guard first(outer);
      ++halves;
      usleep(100);
      const std::lock_guard second(inner);
      ++halves;
    }
  });
  for (int i = 0; i < 10; ++i) {
    EXPECT_TRUE(
        HoldsInChild([&] { return outer.try_lock() && inner.try_lock() && halves % 2 == 0; }));
  }
  stop = true;
  writer.join();
}

TEST(Locks, AForkDoesNotWaitForATurn) {
  Turn<std::recursive_mutex> turn;
  std::latch taken(1);
  std::latch forked(1);
  std::thread holder([&] {
    const std::lock_guard lock(turn);
    taken.count_down();
    forked.wait();
  });
  taken.wait();
  EXPECT_TRUE(HoldsInChild([&] { return turn.try_lock(); }));
  EXPECT_FALSE(turn.try_lock());
  forked.count_down();
  holder.join();
}

}  // namespace
}  // namespace devguard
