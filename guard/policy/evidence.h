// What the user's source and objects show about a fault. The Python layer collects it, and
// _devguard/analysis/evidence.py mirrors these types; the hints are chosen and worded from it here.
#ifndef DEVGUARD_GUARD_POLICY_EVIDENCE_H_
#define DEVGUARD_GUARD_POLICY_EVIDENCE_H_

#include <optional>
#include <string>
#include <vector>

#include "guard/policy/findings.h"

namespace devguard {

// The bytes of an expression within an excerpt.
struct Piece {
  size_t begin = 0;
  size_t end = 0;
  bool primary = true;  // Takes ".method()" without parentheses around it.
};

// Whole lines of source, without the first one's indentation.
struct Excerpt {
  std::string file;
  int line = 0;
  int last_line = 0;
  std::string text;

  std::string Text(const Piece& piece) const {
    return text.substr(piece.begin, piece.end - piece.begin);
  }
  std::string Receiver(const Piece& piece) const {
    return piece.primary ? Text(piece) : "(" + Text(piece) + ")";
  }
  std::string With(const Piece& piece, const std::string& replacement) const {
    return std::string(text).replace(piece.begin, piece.end - piece.begin, replacement);
  }
  Edit Replace() const { return {file, line, last_line, false}; }
  Edit InsertBefore() const { return {file, line, line, true}; }
};

struct SourceCall {
  // The text of a keyword argument's value, or empty.
  std::string Keyword(const std::string& keyword) const;
  // The call with that keyword set to `value`, or without it if `value` is empty. It may have been
  // given at `position` instead. Everything else keeps its layout and comments.
  std::string Spell(const std::string& keyword, const std::string& value,
                    size_t position = SIZE_MAX) const;

  Excerpt excerpt;
  Piece whole;
  Piece callee;
  std::string function;  // The last part of its name.
  std::optional<Piece> receiver;
  std::vector<Piece> arguments;       // In source order; of a keyword argument, its value.
  std::vector<std::string> keywords;  // One for each argument; empty if it is positional.
  std::string device;                 // An expression for the target device that is valid there.
};

struct SourceAssignment {
  Excerpt excerpt;
  std::string target;
  Piece value;
  bool in_constructor = false;
  std::string device;
};

// How the program holds a tensor.
enum class Holder : uint8_t {
  kUnknown,
  kVariable,
  kTensorList,  // In a list of nothing but tensors.
  kTensorTuple,
  kNamedTuple,
  kMixedDict,  // In a dict that also holds other things, such as a batch with file names.
  kTensorDict,
  kModuleState,     // A parameter or buffer.
  kLooseParameter,  // A parameter that belongs to no module.
  kPlainAttribute,  // An attribute of a module that is neither.
  kPlainList,       // State of a layer that a module keeps in a list or tuple.
  kPlainDict,       // The same, in a dict.
  kParameterList,   // A parameter that a module keeps in a list or tuple.
  kParameterDict,
  kOptimizerState,
  kListOfLists,       // State of a layer in a list of lists or tuples that hold only layers.
  kNestedContainer,   // In any other nesting of plain containers.
  kDerivedAttribute,  // A plain attribute that a hook computes, as weight_norm does.
};

// A place on the stray's way through the user's code at which it can be moved.
struct Entry {
  enum Kind : uint8_t {
    kValues,      // Move each of `values`.
    kWrongMove,   // `replaced` is a move of the one value to the CPU.
    kVariable,    // Rebind `name` before the excerpt.
    kArgument,    // Pass the device to `call`.
    kStaleCache,  // Have the model `name` drop what it has cached, before the excerpt.
    kTrace,       // Move each of `values`, the examples that a function was traced with.
  };

  Kind kind{};
  Excerpt excerpt;
  std::string name;
  std::string device;
  std::vector<Piece> values;
  std::optional<Piece> replaced;
  std::optional<SourceCall> call;
  Holder holder = Holder::kVariable;
  int line = 0;        // Where `name` gets its value.
  bool leads = false;  // The program's own moves are here, so it beats a factory further back.
};

struct StrayEvidence {
  std::optional<Excerpt> statement;  // At the site.
  std::optional<Excerpt> before;     // The statement before which `reference` can be moved.
  std::optional<Piece> operand;      // The stray, within `statement`.
  Holder holder = Holder::kUnknown;
  std::string name;         // What the user calls the stray.
  std::string description;  // The type and shape under that name, of which the stray may be a view.
  std::string reference;    // Its variable, container or module, as `before` can spell it.
  std::string anchor;       // What the user calls an operand on the target device.
  std::string device;       // An expression for the target device at the site.
  std::string nn;           // How the file of `assignment` spells torch.nn.
  std::optional<SourceAssignment> assignment;  // Of the attribute or module.
  std::optional<SourceCall> placed;            // The call that chose its device.
  std::optional<SourceCall> discarded;         // A move whose result was thrown away.
  std::vector<Entry> entries;                  // The best first.
  // The layers in a plain container are in training mode, and neither frozen nor under no_grad().
  bool is_training = false;
  std::string torch;  // How the site's file spells torch. Empty if it cannot.
  // transformers' from_pretrained leaves a buffer that it does not load uninitialized, and DDP
  // replaces each rank's buffers by those of rank 0.
  bool buffer_would_be_overwritten = false;
  // The process is a fork that cannot use CUDA. `assignment` is then that of the anchor.
  bool is_forked = false;
};

// For a fault in the arguments of a call, rather than in where a tensor is.
struct CallEvidence {
  std::optional<Excerpt> statement;
  std::optional<SourceCall> call;     // The one that failed.
  std::optional<SourceCall> earlier;  // The latest call of the function that was asked for.
  std::optional<Excerpt> literal;     // The latest statement with the string that was asked for,
  Piece literal_piece;                // and that string.
  std::optional<SourceCall> default_device;  // The call that made a GPU the default device.
  bool calls_torch = false;  // `call` takes its function from the module torch, and runs no Python.
};

// For an expression that copies a tensor.
struct CopyEvidence {
  std::optional<Excerpt> statement;
  std::optional<SourceCall> call;
  std::optional<SourceCall> receiver_call;
  bool rebound = false;  // x = x.to(...)
};

// An expression whose device data reaches the host.
struct HostValue {
  Piece whole;   // What the fix replaces.
  Piece tensor;  // The tensor, or the sequence of them.
  bool sequence = false;
  bool detach = false;
  std::string dtype;
};

struct HostReadEvidence {
  std::optional<Excerpt> statement;
  std::string name;
  bool goes_back_to_torch = false;  // What host code makes of it becomes a tensor again.
  std::optional<Excerpt> returned;  // If set, the values are in this statement of a callback.
  std::vector<HostValue> values;    // In source order.
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_POLICY_EVIDENCE_H_
