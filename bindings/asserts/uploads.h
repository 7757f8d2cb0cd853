// Notes the range of values on their way to the GPU, beside their origin. Needs the GIL.
#ifndef DEVGUARD_BINDINGS_ASSERTS_UPLOADS_H_
#define DEVGUARD_BINDINGS_ASSERTS_UPLOADS_H_

#include <memory>

#include "bindings/asserts/values.h"
#include "guard/asserts/known_values.h"

namespace devguard {

// False if the options switch device-assert off everywhere, which then costs nothing.
bool ChecksValues();

void NoteUpload(PyObject* data, PyObject* tensor, const Caller& caller);
void NoteCastToIndex(PyObject* source, PyObject* result);

// For a tensor on a GPU. Never null.
std::shared_ptr<KnownValues> KnownValuesOf(PyObject* tensor, const Readable& readable);

// From now on, also larger and floating-point uploads of this expression are read.
void WantRangesOf(ExpressionId upload);

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_ASSERTS_UPLOADS_H_
