#include <gtest/gtest.h>

#include <cmath>

#include "guard/fix/agreement.h"
#include "guard/fix/text_edits.h"

namespace devguard {
namespace {

Patch PatchFor(const std::string& hint, const std::string& line) {
  Explanation explanation{.hint = hint, .edit = Edit{"a.py", 1, 1}};
  DeriveEdits(
      Rule::kMixedDevices, {}, [&](const Edit&) { return std::vector{line}; }, explanation);
  return explanation.edits;
}

TEST(TextEdits, TwoHintsForOneLineCombine) {
  Patch patch = PatchFor("f(a.cpu(), b)", "  f(a, b)");
  patch.push_back(PatchFor("f(a, b.cpu())", "  f(a, b)").front());
  patch.push_back(patch.front());
  EXPECT_EQ(ApplyEdits("  f(a, b)\r\n", patch).value_or(""), "  f(a.cpu(), b.cpu())\r\n");
}

TEST(TextEdits, NeverSplitACharacter) {
  const TextEdit edit = PatchFor("x = 'è'", "x = 'é'").front();
  EXPECT_EQ(edit.text, "è");
  EXPECT_EQ(edit.end_column - edit.column, 2);
}

TEST(TextEdits, RefuseOverlapsAndOtherText) {
  Patch patch = PatchFor("y = abc", "y = xyz");
  EXPECT_FALSE(ApplyEdits("y = xyz + 1\n", patch).ok());
  EXPECT_FALSE(ApplyEdits("", patch).ok());
  patch.push_back(PatchFor("y = xqz", "y = xyz").front());
  EXPECT_FALSE(ApplyEdits("y = xyz\n", patch).ok());
}

TEST(Agreement, AllowsRoundingAndNothingMore) {
  const std::vector<Digest> repaired = {{1, NAN, NAN, 0}, {1, 0.5, 0.5, 0}, {2, 3, 3, 1}};
  EXPECT_EQ(CountAgreeing(repaired, {{1, NAN, NAN, 0}, {1, 0.50001, 0.50001, 0}, {2, 3, 3, 1}}), 3);
  EXPECT_EQ(CountAgreeing(repaired, {{1, NAN, NAN, 0}, {1, 0.51, 0.51, 0}}), 1);
  EXPECT_EQ(CountAgreeing(repaired, {{1, NAN, NAN, 0}, {1, 0.5, 0.5, 0}, {2, 3, 3, 2}}), 2);
  EXPECT_TRUE(AgreeInOtherPieces({{1, 1, 1, 0}, {1, 2, 2, 0}}, {{2, 3, 3, 1}}));
  const Digest one = {1, 1, 1, 0};
  const Digest two = {1, 2, 2, 0};
  EXPECT_TRUE(AgreeInOtherPieces({one, two}, {one, one, two}));
  EXPECT_FALSE(AgreeInOtherPieces({two, one}, {one, one, two}));
  EXPECT_FALSE(AgreeInOtherPieces({}, {one}));
}

}  // namespace
}  // namespace devguard
