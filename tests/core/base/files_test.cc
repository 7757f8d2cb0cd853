#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "guard/base/printable.h"
#include "guard/base/replace_file.h"

namespace devguard {
namespace {

TEST(Printable, MasksControlsInEveryEncodingAndNothingElse) {
  EXPECT_EQ(Printable("a\x1b[2J\r\x7f\u009b\x9b|\xe2\x80\xae"), "a�[2J����|�");
  EXPECT_EQ(Printable("café\t日本\n\xff\xe2"), "café\t日本\n\xff\xe2");
  EXPECT_EQ(PrintableJson("[\"\u009bé\"]\n"), "[\"\\u009bé\"]\n");
}

class ReplacedFile : public testing::Test {
 protected:
  ReplacedFile() : folder_(testing::TempDir() + "devguard-XXXXXX") { mkdtemp(folder_.data()); }
  ~ReplacedFile() override {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  std::string Path(const char* name) const { return folder_ + "/" + name; }

  std::string Content(const char* name) const {
    std::ifstream file(Path(name));
    return {std::istreambuf_iterator<char>(file), {}};
  }

  std::tuple<uid_t, gid_t, mode_t> Access(const char* name) const {
    struct stat status {};
    stat(Path(name).c_str(), &status);
    return {status.st_uid, status.st_gid, status.st_mode & ALLPERMS};
  }

  std::string folder_;
};

TEST_F(ReplacedFile, KeepsItsOwnerModeAndLinks) {
  ASSERT_EQ(ReplaceFile(Path("file"), "the first text"), 0);
  ASSERT_EQ(chmod(Path("file").c_str(), 0640), 0);
  if (geteuid() == 0) {
    ASSERT_EQ(chown(Path("file").c_str(), 4321, 4322), 0);
  }
  const auto before = Access("file");
  std::filesystem::create_symlink("file", Path("link"));
  EXPECT_EQ(ReplaceFile(Path("link"), "second"), 0);
  EXPECT_TRUE(std::filesystem::is_symlink(Path("link")));
  EXPECT_EQ(std::pair(Content("file"), Access("file")), std::pair(std::string("second"), before));

  std::filesystem::create_hard_link(Path("file"), Path("twin"));
  EXPECT_EQ(ReplaceFile(Path("file"), "third"), 0);
  EXPECT_EQ(Content("twin"), "third");

  EXPECT_EQ(ReplaceFile(Path("child"), "new", Path("file")), 0);
  EXPECT_EQ(Access("child"), before);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder_), {}), 4);
}

TEST_F(ReplacedFile, IsMadeBehindALinkThatLeadsNowhereYet) {
  std::filesystem::create_symlink("later", Path("link"));
  std::filesystem::create_symlink("absent/later", Path("broken"));
  std::filesystem::create_symlink("loop", Path("loop"));
  EXPECT_EQ(TestReplacing(Path("link")), 0);
  EXPECT_EQ(TestReplacing(Path("broken")), ENOENT);
  EXPECT_EQ(TestReplacing(Path("loop")), ELOOP);
  EXPECT_EQ(ReplaceFile(Path("link"), "text"), 0);
  EXPECT_EQ(Content("later"), "text");
}

}  // namespace
}  // namespace devguard
