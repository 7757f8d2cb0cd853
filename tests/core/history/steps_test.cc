#include "guard/history/steps.h"

#include <gtest/gtest.h>

namespace devguard {
namespace {

StepId Compute(StepGraph& graph, Caller caller, std::initializer_list<StepId> from,
               Step::Kind kind = Step::kResult) {
  std::vector<Input> inputs;
  for (const StepId step : from) inputs.push_back({step, static_cast<int>(inputs.size())});
  const StepId id = graph.Run(kind, caller, "op", 0, inputs);
  for (const Input& input : inputs) graph.Use(id, input);
  return id;
}

TEST(StepGraph, ARecurrenceDoesNotGrowIt) {
  for (const bool is_direct : {true, false}) {
    StepGraph graph;
    StepId state = Compute(graph, {1, true}, {});
    for (int turn = 0; turn < 1000; ++turn) state = Compute(graph, {2, is_direct}, {state});
    EXPECT_EQ(graph.size(), 3);
    EXPECT_EQ(graph[state].count, 1000);
    ASSERT_EQ(graph[state].inputs.size(), 2);
    EXPECT_EQ(graph[state].inputs[1].count, 999);
  }
}

TEST(StepGraph, ALibrarysCallsAreApartIfTheirInputsAre) {
  StepGraph graph;
  const StepId images = Compute(graph, {1, true}, {});
  const StepId labels = Compute(graph, {2, true}, {});
  EXPECT_NE(Compute(graph, {3, false}, {images}), Compute(graph, {3, false}, {labels}));
  EXPECT_EQ(Compute(graph, {4, true}, {images}), Compute(graph, {4, true}, {labels}));
}

TEST(StepGraph, AncestorsComeFirstAndOtherFaultsNotAtAll) {
  StepGraph graph;
  const StepId root = Compute(graph, {1, true}, {});
  const StepId sibling = Compute(graph, {2, true}, {root});
  const StepId parent = Compute(graph, {3, true}, {root});
  Compute(graph, {4, true}, {root}, Step::kFault);
  const StepId fault = Compute(graph, {5, true}, {parent}, Step::kFault);
  EXPECT_EQ(graph.Around(fault, 10), (std::vector{fault, parent, root, sibling}));
  EXPECT_EQ(graph.Around(fault, 2), (std::vector{fault, parent}));
}

TEST(StepGraph, SaysWhenItHasLeftOutAnInput) {
  StepGraph graph;
  const StepId root = Compute(graph, {1, true}, {});
  const StepId stack = Compute(graph, {2, true}, {});
  for (size_t i = 0; i < StepGraph::kMaxInputs; ++i) graph.Use(stack, {root, static_cast<int>(i)});
  EXPECT_TRUE(graph[stack].has_all_inputs);
  EXPECT_EQ(graph.Use(stack, {root, -1}), -1);
  EXPECT_FALSE(graph[stack].has_all_inputs);
}

}  // namespace
}  // namespace devguard
