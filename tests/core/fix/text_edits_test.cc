#include "guard/fix/text_edits.h"

#include <gtest/gtest.h>

namespace devguard {
namespace {

TextEdit Replacing(const std::string& line, int column, int end_column, const std::string& text) {
  return {"a.py", 1, column, 1, end_column, text, line};
}

TEST(TextEdits, TwoForOneLineCombine) {
  const TextEdit first = Replacing("  f(a, b)", 5, 5, ".cpu()");
  const Patch patch = {first, Replacing("  f(a, b)", 8, 8, ".cpu()"), first};
  EXPECT_EQ(ApplyEdits("  f(a, b)\r\n", patch).value_or(""), "  f(a.cpu(), b.cpu())\r\n");
}

TEST(TextEdits, RefuseOverlapsAndOtherText) {
  Patch patch = {Replacing("y = xyz", 4, 7, "abc")};
  EXPECT_FALSE(ApplyEdits("y = xyz + 1\n", patch).ok());
  EXPECT_FALSE(ApplyEdits("", patch).ok());
  patch.push_back(Replacing("y = xyz", 5, 6, "q"));
  EXPECT_FALSE(ApplyEdits("y = xyz\n", patch).ok());
}

}  // namespace
}  // namespace devguard
