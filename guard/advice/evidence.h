// What the user's source shows about an expression that copies or waits. The Python layer collects
// it, and _devguard/advice/evidence.py mirrors these types. Pieces lie within `statement`.
#ifndef DEVGUARD_GUARD_ADVICE_EVIDENCE_H_
#define DEVGUARD_GUARD_ADVICE_EVIDENCE_H_

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "guard/policy/evidence.h"

namespace devguard {

// What the program does with a value that the host has waited for, or with the wait itself.
enum class Use : uint8_t {
  kUnknown,  // There is no source.
  kNeeded,   // The host goes on with it, as an environment does with an action.
  kUnused,
  kLogged,
  kSummed,        // total += tensor.item()
  kCollected,     // values.append(tensor.item())
  kMasked,        // tensor[mask]
  kMaskedSum,     // tensor[mask].sum()
  kElement,       // tensor[i], where nothing else needs the tensor on the GPU.
  kLoopVariable,  // An element of what the loop runs through.
  kIdleWait,      // A synchronize() in a file without timers or streams.
  kDoubtfulWait,  // One in a file that has those elsewhere.
};

// A variable that only adds up or collects, so that it can hold tensors until it is read.
struct Accumulator {
  std::string name;
  std::vector<Excerpt> readers;  // It has to become numbers again before each of these.
  bool is_float = false;         // The source shows that the total is a float.
  bool is_scaled = false;        // The value goes through arithmetic before it is added.
};

struct SyncEvidence {
  Use use = Use::kUnknown;
  Piece whole;
  Piece tensor;
  Piece mask;
  std::optional<Accumulator> accumulator;
  Piece iterated;  // Within the loop's header.
};

// The places at which a library's behaviour can be changed.
struct LibraryEvidence {
  std::optional<SourceCall> constructor;  // Of the object that is called, or whose method is.
  std::optional<SourceCall> named_call;   // The file's only call of one of the names in the query.
  std::optional<Excerpt> after_imports;
  bool imports_torch = false;  // `torch` is bound there.
  std::optional<Excerpt>
      before;                    // The outermost statement around the call that keeps its receiver.
  bool has_causal_mask = false;  // An argument comes from generate_square_subsequent_mask().
  std::string spare_name;        // A variable name that the file does not use.
};

// How downloaded data gets to an upload.
enum class WayBack : uint8_t {
  kUnseen,   // Through other code, which may make new data.
  kNumeric,  // Through nothing but arithmetic, numpy and torch.
  kChain,    // Through a chain of tensor methods that work alike on the GPU.
};

struct UploadEvidence {
  bool depends_on_step = false;  // It uses a variable that the loop or the function computes.
  std::string hoist_name;        // If the call can move before the loop, an unused name for it.
  bool only_read = false;        // Nothing can write to the call's result.
  bool rebindable = false;       // The result can take the receiver's name.
  std::optional<SourceAssignment> assignment;  // Of the receiver, in its module's constructor.
  std::optional<SourceCall> cause;  // The factory, cast or download. Its device may be empty.
  bool chained = false;             // `cause` is the receiver, and the call a plain move.
  bool feeds_only_upload = false;   // Nothing else uses what `cause` has made.
  WayBack way_back = WayBack::kUnseen;
  bool only_views_between = false;   // Without the two copies, the result would be an alias.
  std::optional<SourceCall> loader;  // The DataLoader whose batch is uploaded.
};

// An index that lives on the host, in a subscript of a GPU tensor.
struct IndexEvidence {
  std::string name;
  std::string device;
  bool is_reused = false;         // One value of it is uploaded several times, or slice by slice.
  std::optional<Excerpt> before;  // The variable can move to the GPU before this statement.
  std::optional<SourceCall> arange;  // The call that makes it, if that can run on the GPU.
};

struct AdviceEvidence {
  std::optional<Excerpt> statement;
  std::optional<SourceCall> call;
  std::optional<Excerpt> loop;  // The header of the loop around it.
  std::string torch;            // How the file spells torch. Empty if it cannot.
  SyncEvidence sync;
  LibraryEvidence library;
  UploadEvidence upload;
  std::optional<IndexEvidence> index;
};

struct EvidenceQuery {
  ExpressionId expression;
  ExpressionId cause;
  // Each subscript that has had an index on the host, with its host_index_places.
  const std::map<ExpressionId, uint32_t>& host_indices;
  absl::string_view named_calls;  // Separated by spaces.
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_ADVICE_EVIDENCE_H_
