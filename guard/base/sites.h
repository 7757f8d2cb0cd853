// Source locations, interned so that hot paths carry one integer.
#ifndef DEVGUARD_GUARD_BASE_SITES_H_
#define DEVGUARD_GUARD_BASE_SITES_H_

#include <array>
#include <cstdint>
#include <deque>
#include <string>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "guard/abi/locks.h"

namespace devguard {

// A line. Findings and transfers are counted against these.
using SiteId = uint32_t;
// One expression on a line. Hints need these.
using ExpressionId = uint32_t;
inline constexpr uint32_t kNowhere = 0;

struct Site {
  std::string file;
  int line = 0;
  std::string function;

  friend bool operator==(const Site&, const Site&) = default;
  friend bool operator<(const Site& a, const Site& b) {
    return std::tie(a.file, a.line, a.function) < std::tie(b.file, b.line, b.function);
  }
};

// The user's expression behind a call.
struct Caller {
  ExpressionId expression = kNowhere;
  bool direct = false;           // It made the call itself.
  bool through_library = false;  // Code outside torch made it, which the user cannot change.
};

// Columns count UTF-8 bytes, and are -1 where the interpreter keeps none.
struct Expression {
  SiteId site = kNowhere;
  int end_line = 0;
  int column = -1;
  int end_column = -1;

  // Set on the variants of a user's expression that the ledger keeps apart: one for each place
  // beneath it at which a transfer was made.
  ExpressionId outer = kNowhere;      // The user's expression itself.
  ExpressionId innermost = kNowhere;  // The innermost Python frame, often torch's.
  ExpressionId library = kNowhere;    // The innermost frame of a library other than torch.
};

// Thread-safe. Entries are never removed, so references to them stay valid.
class SiteTable {
 public:
  SiteTable();

  SiteId InternSite(const Site& site);
  ExpressionId InternExpression(const Expression& expression);
  ExpressionId InternVariant(ExpressionId outer, ExpressionId innermost, ExpressionId library);
  const Site& site(SiteId id) const;
  const Expression& expression(ExpressionId id) const;
  const Site& SiteOf(ExpressionId id) const { return site(expression(id).site); }
  ExpressionId OuterOf(ExpressionId id) const {
    const ExpressionId outer = expression(id).outer;
    return outer != kNowhere ? outer : id;
  }
  // Where a variant's transfers were made: in the library that the user called, or else in torch.
  // Null for any other expression.
  const Site* InsideOf(ExpressionId id) const;

 private:
  mutable Mutex mutex_;
  std::deque<Site> sites_;
  std::deque<Expression> expressions_;
  absl::flat_hash_map<std::tuple<std::string, int, std::string>, SiteId> site_ids_;
  absl::flat_hash_map<std::tuple<SiteId, int, int, int>, ExpressionId> expression_ids_;
  absl::flat_hash_map<std::array<ExpressionId, 3>, ExpressionId> variant_ids_;
};

// In rising order of their claim to be the site of a call.
enum class CodeKind : uint8_t { kFramework, kLibrary, kUser };

// Where the interpreter keeps what is not the user's own.
struct CodeLayout {
  std::vector<std::string> framework_folders;  // torch and devguard.
  std::vector<std::string> library_folders;    // The standard library and installed packages.

  CodeKind Classify(const std::string& file, const std::vector<std::string>& user_globs) const;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_BASE_SITES_H_
