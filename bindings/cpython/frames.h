// The calling thread's Python stack, read without creating frame objects, so nothing is kept alive.
#ifndef DEVGUARD_BINDINGS_CPYTHON_FRAMES_H_
#define DEVGUARD_BINDINGS_CPYTHON_FRAMES_H_

#include <cstddef>

#include "absl/container/inlined_vector.h"
#include "guard/base/sites.h"

using PyObject = struct _object;  // NOLINT(bugprone-reserved-identifier)

namespace devguard {

// These two need the GIL.
void StartWatchingFrames(CodeLayout layout);
void ReclassifyCode();

// Must come before the interpreter is finalized.
void ForgetMainThread();

// The innermost expression of the user's own code on this thread. Needs no GIL: a thread's frames
// stand still while it is in a C call.
Caller CurrentCaller();
Caller CurrentCallerWithGil() noexcept;  // The same, a little faster. Nowhere if it fails.
// Like CurrentCaller(), but with the expression's variant for the frames beneath it.
Caller CallerOfTransfer();

// These need no GIL either. The first is null if the thread has set no context variable.
PyObject* ContextVariables();
bool IsOnStack(const void* frame_address);

// Stands in where a thread runs nothing but torch, as autograd's threads do.
void LendCaller(ExpressionId expression);

CodeKind KindOfFile(const std::string& file);

// Whether the innermost frame is about to throw away the result of its call. Needs the GIL.
bool ResultIsDiscarded();

// Whether the only reference to the object is the argument of the running call.
bool IsTemporary(PyObject* object);

// Valid, with the GIL, until the hook that took it returns. References are borrowed.
class Frame {
 public:
  static Frame Innermost();
  static Frame Of(PyObject* frame_object);

  explicit Frame(void* raw) : raw_(raw) {}

  const void* address() const { return raw_; }  // Null past the outermost frame.
  Frame caller() const;
  PyObject* code() const;
  int offset() const;  // In bytes, as `dis` counts.
  CodeKind kind() const;
  bool has_handlers() const;
  bool is_iterated() const;  // It is a generator's or a comprehension's.
  PyObject* globals() const;
  // A function's argument or variable, by its position or name. Null if it has none.
  PyObject* Variable(int index) const;
  PyObject* Variable(const char* name) const;
  // A new dict. The frame's own f_locals would keep its variables alive.
  PyObject* NewLocals() const;
  // The manager of the `with` block whose handler has this stack depth, or null.
  PyObject* ContextManager(int depth) const;
  // How many slots of its value stack own the object. Slots that are no longer in use count too.
  int CountOnStack(PyObject* object) const;

 private:
  friend struct Stack;

  void* raw_;
};

struct Stack {
  static Stack Capture(Frame from = Frame::Innermost());

  absl::InlinedVector<Frame, 32> frames;  // Innermost first.
  size_t to_site = 0;                     // How many of them lead up to and include the site.
  ExpressionId expression = kNowhere;
};

}  // namespace devguard

#endif  // DEVGUARD_BINDINGS_CPYTHON_FRAMES_H_
