#include "guard/fix/text_edits.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace devguard
