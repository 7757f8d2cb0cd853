// What the program would do with an error if devguard let it through. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_GUARD_EXCEPTION_HANDLERS_H_
#define DEVGUARD_BINDINGS_GUARD_EXCEPTION_HANDLERS_H_

#include <string>

#include "bindings/cpython/frames.h"
#include "bindings/guard/containment.h"

namespace devguard {

struct Handling {
  // Whether a test that compares the error's text would still pass with this note on it.
  bool AllowsNote(const Error& error, const std::string& note) const;

  bool may_end = false;  // Some handler on the stack may, whoever it belongs to.
  // A handler up to and including the site may end it. One that cannot be read counts.
  bool at_site = false;
  // Beyond the site, a handler of the user's can carry on after it.
  bool further_out = false;
  // It ends a task, or a worker's job, so any code may fetch it later.
  bool ends_job = false;
  bool expected = false;  // A test asks for it, with pytest.raises, assertRaises or doctest.
  // What that test compares the text with: a pattern, True for all of it, or null for nothing.
  py::object comparison;
};

// `error` is null if the call has not raised it yet.
Handling FindHandling(const Stack& stack, PyObject* error_type, const Error* error = nullptr);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_GUARD_EXCEPTION_HANDLERS_H_
