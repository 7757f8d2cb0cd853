#include "guard/repair/attempts.h"

#include <gmock/gmock.h>

namespace devguard {
namespace {

// An operator with one operand on the GPU and one on the CPU.
class MixedCall final : public OperatorCall {
 public:
  explicit MixedCall(const char* op, Watchers seen_by = {}) {
    name = op;
    watchers = seen_by;
    operands = pair_;
    count = 2;
    pair_[0].tensor.place.device = {Device::kCuda, 0};
  }

  bool RefusesRehearsal(ErrorText* /*error*/) noexcept override { return ++rehearsals, refuses; }

  Plan plan() { return PlanPlacement(name, absl::MakeSpan(pair_), 1); }

  bool refuses = true;
  int rehearsals = 0;

 private:
  Operand pair_[2];
};

constexpr Watchers kCheckpoint{.saved_tensor_hooks = true};

TEST(Attempts, AnUnwatchedCallIsSimplyTried) {
  MixedCall call("aten::mul");
  EXPECT_FALSE(RefusedInAdvance(call, call.plan()));
  EXPECT_EQ(call.rehearsals, 0);
  EXPECT_EQ(RetryObstacle(call, call.plan()), Obstacle::kNone);
}

TEST(Attempts, AWatchedCallIsRehearsedAndNeverRetried) {
  MixedCall call("aten::mul", kCheckpoint);
  EXPECT_TRUE(RefusedInAdvance(call, call.plan()));
  EXPECT_EQ(call.rehearsals, 1);
  EXPECT_EQ(RetryObstacle(call, call.plan()), Obstacle::kWatched);
}

TEST(Attempts, ALegalMixIsRehearsedOnce) {
  MixedCall call("aten::div", kCheckpoint);
  call.refuses = false;
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(RefusedInAdvance(call, call.plan()));
  EXPECT_EQ(call.rehearsals, 1);
}

TEST(Attempts, ACustomOperatorIsNotRehearsed) {
  MixedCall call("mine::pure", kCheckpoint);
  EXPECT_EQ(ChooseApproach(call, call.plan()), Approach::kRunOnce);
}

TEST(Attempts, ARandomCallIsJudgedByItsDevicesOrRunOnce) {
  MixedCall call("aten::normal");
  call.random = true;
  EXPECT_EQ(ChooseApproach(call, call.plan()), Approach::kTrustPlan);
  call.operands[1].tensor.place.scalar = true;
  EXPECT_EQ(ChooseApproach(call, call.plan()), Approach::kRunOnce);
  EXPECT_EQ(RetryObstacle(call, call.plan()), Obstacle::kRandomDrawn);
}

}  // namespace
}  // namespace devguard
