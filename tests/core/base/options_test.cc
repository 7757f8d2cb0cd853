#include "guard/base/options.h"

#include <gmock/gmock.h>

#include "guard/base/sites.h"

namespace devguard {
namespace {

using ::testing::HasSubstr;

std::string Complaint(absl::string_view name, absl::string_view value) {
  return std::string(Options().Set(name, value).message());
}

TEST(Options, CaseAndSpacesDoNotMatterButPathsKeepTheirCase) {
  Options options;
  ASSERT_TRUE(options.Set(" MODE", " Strict ").ok());
  ASSERT_TRUE(options.Set("User-Code", " A/* ,, b ").ok());
  EXPECT_EQ(options.mode, Mode::kStrict);
  EXPECT_THAT(options.user_code, testing::ElementsAre("A/*", "b"));
  ASSERT_TRUE(options.Set("mode", "").ok());
  EXPECT_EQ(options.mode, Mode::kMigrate);
}

TEST(Options, MistakesGetTheNearestValidWord) {
  EXPECT_THAT(Complaint("simualte", "1"), HasSubstr("Did you mean 'simulate'?"));
  EXPECT_THAT(Complaint("mode", "obsreve"), HasSubstr("Did you mean 'observe'?"));
  EXPECT_THAT(Complaint("suppress", "mixed_devices:a.py"), HasSubstr("mean 'mixed-devices'?"));
  EXPECT_THAT(Complaint("simulate", "17"), HasSubstr("from 0 to 16"));
  EXPECT_THAT(Complaint("mode", std::string(70000, 'x')), HasSubstr("limited to 65536 bytes"));
}

TEST(Options, TimelineStepsAreOneStepOrARange) {
  Options options;
  ASSERT_TRUE(options.Set("timeline_steps", " 100 - 110").ok());
  EXPECT_THAT(options.timeline_steps, testing::Optional(testing::FieldsAre(100, 110)));
  ASSERT_TRUE(options.Set("timeline_steps", "7").ok());
  EXPECT_THAT(options.timeline_steps, testing::Optional(testing::FieldsAre(7, 7)));
  for (const char* bad : {"9-3", "1-2-3", "-4", "4-", "1.5", "1,2", "1-99999999999"})
    EXPECT_THAT(Complaint("timeline_steps", bad), HasSubstr("such as '100-110'")) << bad;
  ASSERT_TRUE(options.Set("timeline_steps", "").ok());
  EXPECT_FALSE(options.timeline_steps);
}

TEST(Options, ABadListChangesNothing) {
  Options options;
  ASSERT_TRUE(options.Set("suppress", "host-read : vendor/").ok());
  ASSERT_FALSE(options.Set("suppress", "mixed-devices,nonsense").ok());
  EXPECT_TRUE(options.Suppresses(Rule::kHostRead, "/app/vendor/deep/a.py"));
  EXPECT_FALSE(options.Suppresses(Rule::kHostRead, "/app/myvendor/a.py"));
  EXPECT_FALSE(options.Suppresses(Rule::kMixedDevices, "/app/vendor/a.py"));
}

TEST(CodeLayout, TellsTheUsersCodeFromTheRest) {
  const CodeLayout layout{{"/env/site-packages/torch"}, {"/usr/lib/python3"}};
  const std::pair<const char*, CodeKind> cases[] = {
      {"/app/train.py", CodeKind::kUser},
      {"<string>", CodeKind::kUser},
      {"/usr/lib/python3-tools/a.py", CodeKind::kUser},
      {"/env/site-packages/mine/a.py", CodeKind::kUser},
      {"/env/site-packages/torchvision/a.py", CodeKind::kLibrary},
      {"/usr/lib/python3/os.py", CodeKind::kLibrary},
      {"/env/site-packages/torch/nn.py", CodeKind::kFramework},
      {"<eval_with_key>.3", CodeKind::kFramework}};
  for (const auto& [file, kind] : cases) EXPECT_EQ(layout.Classify(file, {"mine"}), kind) << file;
}

}  // namespace
}  // namespace devguard
