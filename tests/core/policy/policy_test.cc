#include "guard/policy/policy.h"

#include <gmock/gmock.h>

#include "guard/repair/placement.h"

namespace devguard {
namespace {

constexpr Device kHost;
constexpr Device kGpu0{Device::kCuda, 0};
constexpr Device kGpu1{Device::kCuda, 1};

TEST(Decide, CoversEveryMode) {
  const struct {
    Situation situation;
    bool repair;
    bool annotate;
    std::optional<Action> record;
  } cases[] = {
      {{Mode::kMigrate}, true, false, Action::kMigrated},
      {{.mode = Mode::kMigrate, .handled = true}, false, true, {}},
      {{.mode = Mode::kMigrate, .handled_further_out = true}, false, true, Action::kRaised},
      {{.mode = Mode::kMigrate, .handled_further_out = true, .expected = true}, false, true, {}},
      {{.mode = Mode::kStrict, .handled_further_out = true}, false, true, Action::kRaised},
      {{.mode = Mode::kMigrate, .suppressed = true}, true, false, {}},
      {{.mode = Mode::kMigrate, .obstacle = Obstacle::kCapturing}, false, true, Action::kRaised},
      {{Mode::kStrict}, false, true, Action::kRaised},
      {{.mode = Mode::kStrict, .handled = true}, false, true, {}},
      {{.mode = Mode::kStrict, .suppressed = true}, false, false, {}},
      {{Mode::kObserve}, false, true, Action::kObserved},
      {{Mode::kOff}, false, false, {}}};
  for (const auto& row : cases) {
    SCOPED_TRACE(&row - cases);
    const Decision decision = Decide(row.situation);
    EXPECT_EQ(decision.repair, row.repair);
    EXPECT_EQ(decision.annotate, row.annotate);
    EXPECT_EQ(decision.record, row.record);
  }
}

TEST(HostRead, OnlyListedReadersMayCutAGradient) {
  const TensorFacts logits{.dtype_name = "float32", .needs_gradient = true};
  EXPECT_EQ(HostReadObstacle(logits, OnlyReads("sklearn.metrics._ranking")), Obstacle::kNone);
  EXPECT_EQ(HostReadObstacle(logits, OnlyReads("sklearn.svm")), Obstacle::kCutsGradient);
  EXPECT_EQ(HostReadObstacle(logits, OnlyReads("PILLAR")), Obstacle::kCutsGradient);
  EXPECT_EQ(HostReadObstacle({.dtype_name = "bfloat16"}, false), Obstacle::kNoHostType);
}

Operand On(Device device, const char* argument = "input", int element = -1) {
  return {.tensor = {.place = {.device = device}}, .argument = argument, .element = element};
}

Operand Written(Operand operand) {
  operand.written = true;
  return operand;
}

Operand As(Operand::Kind kind, Operand operand) {
  operand.kind = kind;
  return operand;
}

struct Planned {
  Planned(absl::string_view op, std::vector<Operand> given)
      : operands(std::move(given)), plan(PlanPlacement(op, absl::MakeSpan(operands), 2)) {
    for (const Operand& operand : operands) destinations.push_back(operand.destination);
  }

  std::vector<Operand> operands;
  Plan plan;
  std::vector<Device> destinations;
};

TEST(Placement, InputsGoToTheGpuThatIsWrittenTo) {
  const Planned add("aten::add", {On(kHost), On(kGpu0), Written(On(kGpu1, "out"))});
  EXPECT_THAT(add.destinations, testing::Each(kGpu1));
  EXPECT_EQ(add.plan.stray, 0);
}

TEST(Placement, AnInPlaceOperatorRunsAtItsTarget) {
  Planned update("aten::index_add_", {Written(On(kHost)), On(kGpu0), On(kGpu0)});
  EXPECT_TRUE(RunAtTarget("aten::index_add_", absl::MakeSpan(update.operands)));
  EXPECT_THAT(update.operands, testing::Each(testing::Field(&Operand::destination, kHost)));
}

TEST(Placement, ScalarsAreBlamedLastAndInDoubt) {
  Operand scalar = On(kHost);
  scalar.tensor.place.scalar = true;
  EXPECT_TRUE(Planned("aten::add", {scalar, On(kGpu0)}).plan.doubtful);
  EXPECT_FALSE(Planned("aten::add_", {Written(scalar), On(kGpu0)}).plan.doubtful);
  EXPECT_EQ(Planned("aten::addcmul", {scalar, On(kGpu0), On(kHost)}).plan.stray, 2);
}

TEST(Placement, IndicesFollowTheIndexedTensor) {
  EXPECT_FALSE(Planned("aten::index", {On(kGpu0), On(kHost, "indices", 0)}).plan.found());
  EXPECT_THAT(Planned("aten::index", {On(kHost), On(kGpu0, "indices", 0)}).destinations,
              testing::Each(kHost));
}

TEST(Placement, EachPositionOfAForeachHasItsOwnDevice) {
  const Planned add("aten::_foreach_add", {On(kHost, "self", 0), On(kGpu0, "self", 1),
                                           On(kHost, "other", 0), On(kHost, "other", 1)});
  EXPECT_THAT(add.destinations, testing::ElementsAre(kHost, kGpu0, kHost, kGpu0));
}

TEST(Placement, RunningStatisticsAreWrites) {
  EXPECT_TRUE(
      Planned("aten::batch_norm", {On(kGpu0), On(kHost, "running_mean")}).operands[1].written);
}

TEST(Placement, TheOperatorGoesToItsGenerator) {
  const Planned randn("aten::randn",
                      {As(Operand::kGenerator, On(kHost)), As(Operand::kDevice, On(kGpu1))});
  EXPECT_THAT(randn.destinations, testing::Each(kHost));
  EXPECT_EQ(randn.plan.result, kGpu1);
  EXPECT_EQ(randn.plan.rule, Rule::kCpuArgument);
}

TEST(Placement, OnlyAnOrdinalPastTheLastIsMissing) {
  EXPECT_FALSE(Planned("aten::ones", {As(Operand::kDevice, On(kGpu1))}).plan.found());
  EXPECT_EQ(Planned("aten::ones", {As(Operand::kDevice, On({Device::kCuda, 2}))}).plan.rule,
            Rule::kMissingDevice);
}

TEST(Placement, RefusesWhatItCannotRepeatFaithfully) {
  const auto obstacle = [](absl::string_view op, Operand second) {
    return Planned(op, {On(kGpu0), second}).plan.obstacle;
  };
  EXPECT_EQ(obstacle("aten::add", On({Device::kMeta})), Obstacle::kHoldsNoData);
  EXPECT_EQ(obstacle("aten::set_", On(kHost)), Obstacle::kSharesMemory);
  EXPECT_EQ(obstacle("mine::update", Written(On(kHost))), Obstacle::kUnrepeatable);
  EXPECT_EQ(obstacle("c10d::allreduce_", On(kHost)), Obstacle::kUnrepeatable);
  EXPECT_EQ(obstacle("mine::pure", On(kHost)), Obstacle::kNone);
}

}  // namespace
}  // namespace devguard
