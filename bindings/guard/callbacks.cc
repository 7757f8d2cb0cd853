#include "bindings/guard/callbacks.h"

#include <stdexcept>

#include "absl/strings/str_split.h"

namespace devguard {

static py::handle callbacks;

void SetCallbacks(py::handle module) { callbacks = module.inc_ref(); }

py::object FindCallback(const char* name) {
  if (!callbacks) throw std::logic_error("devguard has not been started");
  const std::vector<std::string> path = absl::StrSplit(name, '.');
  if (path.size() == 1) return callbacks.attr(name);
  // Not py::module_::import(), which needs __import__ among the builtins of the user's frame.
  const py::object package = Checked(PyImport_ImportModuleLevel(
      ("_devguard." + path[0]).c_str(), nullptr, nullptr, py::make_tuple(path[1]).ptr(), 0));
  return package.attr(path[1].c_str()).attr(path[2].c_str());
}

py::object ToPython(const Frame& frame) {
  const py::object locals = Checked(frame.NewLocals());
  return python.make_frame(py::handle(frame.code()), frame.offset(), py::handle(frame.globals()),
                           locals, frame.kind() == CodeKind::kUser);
}

py::list UsersFrames() {
  py::list frames;
  for (const Frame& frame : Stack::Capture().frames) {
    if (frame.kind() == CodeKind::kUser) frames.append(ToPython(frame));
  }
  return frames;
}

py::list ToPython(const Stack& stack) {
  py::list frames;
  for (const Frame& frame : stack.frames) frames.append(ToPython(frame));
  return frames;
}

}  // namespace devguard
