#include "guard/base/sites.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "guard/base/options.h"

namespace devguard {
namespace {

// Pseudo files that hold what a person typed. Others, such as "<frozen os>", are generated.
constexpr const char* kTypedCode[] = {
    "<string>", "<stdin",         "<console>", "<python-input", "<ipython-input",
    "<doctest", "<dynamic-code>", "<timed ",   "<magic-timeit", "<timeit-src>"};
constexpr const char* kLibraryMarks[] = {"/site-packages/", "/dist-packages/"};
constexpr char kInductorCache[] = "/torchinductor_";

bool Below(const std::vector<std::string>& folders, const std::string& file) {
  return std::any_of(folders.begin(), folders.end(), [&](const std::string& folder) {
    return absl::StartsWith(file, folder + "/");
  });
}

// Libraries such as torch-geometric write code to temporary files named after their modules.
bool GeneratedByLibrary(const std::vector<std::string>& folders, const std::string& file) {
  const std::string name = std::filesystem::path(file).stem();
  const size_t dot = name.find('.');
  if (dot == std::string::npos) return false;
  return std::any_of(folders.begin(), folders.end(), [&](const std::string& folder) {
    const size_t next = name.find('.', dot + 1);
    const std::string package = name.substr(0, dot) + "/" + name.substr(dot + 1, next - dot - 1);
    return next != std::string::npos && access((folder + "/" + package).c_str(), F_OK) == 0;
  });
}

}  // namespace

SiteTable::SiteTable() : sites_{{"<unknown>", 0, ""}}, expressions_(1) {}

SiteId SiteTable::InternSite(const Site& site) {
  const std::lock_guard lock(mutex_);
  const auto [entry, added] =
      site_ids_.try_emplace({site.file, site.line, site.function}, sites_.size());
  if (added) sites_.push_back(site);
  return entry->second;
}

ExpressionId SiteTable::InternExpression(const Expression& expression) {
  const std::lock_guard lock(mutex_);
  const auto [entry, added] = expression_ids_.try_emplace(
      {expression.site, expression.end_line, expression.column, expression.end_column},
      expressions_.size());
  if (added) expressions_.push_back(expression);
  return entry->second;
}

ExpressionId SiteTable::InternVariant(ExpressionId outer, ExpressionId innermost,
                                      ExpressionId library) {
  const std::lock_guard lock(mutex_);
  const auto [entry, added] =
      variant_ids_.try_emplace({outer, innermost, library}, expressions_.size());
  if (added) {
    Expression& variant = expressions_.emplace_back(expressions_[outer]);
    variant.outer = outer;
    variant.innermost = innermost;
    variant.library = library;
  }
  return entry->second;
}

const Site* SiteTable::InsideOf(ExpressionId id) const {
  const Expression& variant = expression(id);
  if (variant.outer == kNowhere) return nullptr;
  const Site& site = SiteOf(variant.library != kNowhere ? variant.library : variant.innermost);
  // The simulator's Python stands in for torch's.
  return absl::StrContains(site.file, "/_devguard/") ? nullptr : &site;
}

const Site& SiteTable::site(SiteId id) const {
  const std::lock_guard lock(mutex_);
  return sites_[id];
}

[[gnu::hot]] const Expression& SiteTable::expression(ExpressionId id) const {
  const std::lock_guard lock(mutex_);
  return expressions_[id];
}

CodeKind CodeLayout::Classify(const std::string& file,
                              const std::vector<std::string>& user_globs) const {
  for (const std::string& glob : user_globs) {
    if (PathMatches(glob, file)) return CodeKind::kUser;
  }
  if (absl::StartsWith(file, "<")) {
    for (const char* prefix : kTypedCode) {
      if (absl::StartsWith(file, prefix)) return CodeKind::kUser;
    }
    return CodeKind::kFramework;
  }
  if (Below(framework_folders, file) || absl::StrContains(file, kInductorCache)) {
    return CodeKind::kFramework;
  }
  for (const char* mark : kLibraryMarks) {
    if (absl::StrContains(file, mark)) return CodeKind::kLibrary;
  }
  const bool installed = Below(library_folders, file) || GeneratedByLibrary(library_folders, file);
  return installed ? CodeKind::kLibrary : CodeKind::kUser;
}

}  // namespace devguard
