#include "bindings/guard/callbacks.h"

namespace devguard {

void SetCallbacks(py::handle module) {
#define DEVGUARD_LOOKUP(name, ...) python.name.function = py::object(module.attr(#name)).release();
  DEVGUARD_CALLBACKS(DEVGUARD_LOOKUP)
#undef DEVGUARD_LOOKUP
}

py::object ToPython(const Frame& frame) {
  const py::object locals = Checked(frame.NewLocals());
  return python.make_frame(py::handle(frame.code()), frame.offset(), py::handle(frame.globals()),
                           locals, frame.kind() == CodeKind::kUser);
}

py::list ToPython(const Stack& stack) {
  py::list frames;
  for (const Frame& frame : stack.frames) frames.append(ToPython(frame));
  return frames;
}

}  // namespace devguard
