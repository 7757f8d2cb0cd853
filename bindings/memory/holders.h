// Searches the program's variables and autograd graphs for who holds each GPU storage. It runs none
// of the program's code, and allocates nothing on a GPU. Needs the GIL, and throws.
#ifndef DEVGUARD_BINDINGS_MEMORY_HOLDERS_H_
#define DEVGUARD_BINDINGS_MEMORY_HOLDERS_H_

#include "bindings/cpython/frames.h"
#include "bindings/cpython/python_error.h"
#include "guard/memory/survey.h"
#include "guard/policy/cure.h"

namespace devguard {

struct FoundHolders {
  MemorySurvey survey;
  // For each of the survey's holders: the object itself, and the one whose attribute it is.
  std::vector<std::pair<py::object, py::object>> objects;
};

// `frames` are as the callbacks take them. `in_blocks` rounds each storage up as the allocator
// does.
FoundHolders FindHolders(py::handle frames, bool in_blocks = false);

// As FindCure, for a cure that is also told of a holder. `lines` have made its tensors.
std::optional<Cure> CureHolder(const char* cure, const FoundHolders& found, int holder,
                               const MemoryByOrigin& lines, py::handle frames, const Facts& facts);

// All of them, also those beyond the site.
py::list AllFrames(const Stack& stack);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_MEMORY_HOLDERS_H_
