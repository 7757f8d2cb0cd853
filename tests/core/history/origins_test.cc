#include "guard/history/origins.h"

#include <gtest/gtest.h>

#include <random>

namespace devguard {
namespace {

struct Counts {
  bool alive = true;
  int watchers = 0;
};

constexpr WeakStorageOps kCounting = {
    [](void* storage) { ++static_cast<Counts*>(storage)->watchers; },
    [](void* storage) {
      auto& counts = *static_cast<Counts*>(storage);
      counts.watchers -= counts.alive ? 0 : 1;
      return !counts.alive;
    },
    [](void* storage) { --static_cast<Counts*>(storage)->watchers; }};

TEST(OriginTable, KeepsTheLivingAndLetsTheDeadGo) {
  std::vector<Counts> storages(20000);
  std::vector<Counts> temporaries(size_t{2} * RecentResults::kCapacity, {.alive = false});
  {
    OriginTable table(kCounting);
    std::mt19937 chance(1);
    for (size_t i = 0; i < storages.size(); ++i) {
      if (i % 3 == 0) {
        table.Insert(&storages[i]).made = i + 1;
      } else {
        kCounting.watch(&storages[i]);
        table.Adopt({.storage = &storages[i], .made = static_cast<ExpressionId>(i + 1)});
      }
      // All but one in a hundred die: some at once, some much later.
      if (i % 100 != 0) storages[i].alive = chance() % 2 == 0;
      if (i >= 50 && (i - 50) % 100 != 0) storages[i - 50].alive = false;
    }
    for (size_t i = 0; i < storages.size(); i += 100)
      EXPECT_EQ(table.Find(&storages[i])->made, i + 1);
    EXPECT_LT(table.size(), 600 + RecentResults::kCapacity);
    // The dead that still wait in the queue leave it as later results come.
    for (Counts& temporary : temporaries) {
      kCounting.watch(&temporary);
      table.Adopt({.storage = &temporary});
    }
    EXPECT_LT(table.size(), 600);
  }
  for (const Counts& counts : storages) ASSERT_EQ(counts.watchers, 0);
}

TEST(OriginTable, LetsShortLivesGoAtOnceEvenAfterALongOne) {
  std::vector<Counts> storages(2000, {.watchers = 1});
  OriginTable table(kCounting);
  for (Counts& storage : storages) {
    table.Adopt({.storage = &storage, .made = 1});
    storage.alive = &storage == storages.data();
  }
  EXPECT_EQ(table.size(), 2);
  EXPECT_EQ(table.Find(storages.data())->made, 1);
}

TEST(OriginTable, AnAdoptedUploadHasItsMove) {
  Counts storage{.watchers = 1};
  OriginTable table(kCounting);
  table.Adopt({&storage, 7, true, 1});
  const Origin& origin = *table.Find(&storage);
  EXPECT_EQ(origin.made, 7);
  ASSERT_EQ(origin.moves->size(), 1);
  EXPECT_TRUE(origin.moves->front().source.is_cpu());
  EXPECT_EQ(origin.moves->front().target, (Device{Device::kCuda, 1}));
}

TEST(Origin, KeepsItsLatestMovesAndSharesNoneBack) {
  Origin origin;
  for (ExpressionId expression = 1; expression <= 20; ++expression) origin.Add({expression});
  Origin copy = origin;
  copy.Add({21});
  EXPECT_EQ(origin.moves->front().expression, 13);
  EXPECT_EQ(origin.moves->back().expression, 20);
  EXPECT_EQ(copy.moves->size(), Origin::kMaxMoves);
}

}  // namespace
}  // namespace devguard
