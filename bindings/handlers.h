// Whether the program deals with an error itself. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_HANDLERS_H_
#define DEVGUARD_BINDINGS_HANDLERS_H_

#include "bindings/frames.h"

namespace devguard {

// A matching handler that can finish without raising surrounds the call, in a frame up to and
// including the site.
bool IsHandled(const Stack& stack, PyObject* error_type);

// A test asks for this error in a frame beyond the site, with pytest.raises or assertRaises.
bool IsExpected(const Stack& stack, PyObject* error_type);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_HANDLERS_H_
