// CPython's frame layout, which changes with each version. Its macros are kept to two files.
#ifndef DEVGUARD_BINDINGS_CPYTHON_FRAME_LAYOUT_H_
#define DEVGUARD_BINDINGS_CPYTHON_FRAME_LAYOUT_H_

#ifndef Py_BUILD_CORE
#define Py_BUILD_CORE
#endif
#include <Python.h>
#include <internal/pycore_code.h>
#include <internal/pycore_context.h>
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif

#include <cstring>

#ifdef Py_GIL_DISABLED
#error "devguard needs a Python with the GIL"
#endif

namespace devguard::cpython {

using RawFrame = _PyInterpreterFrame;

inline bool IsComplete(RawFrame* frame) { return !_PyFrame_IsIncomplete(frame); }

inline RawFrame* Complete(RawFrame* frame) {
  while (frame != nullptr && !IsComplete(frame)) frame = frame->previous;
  return frame;
}

// May be incomplete.
inline RawFrame* Running(PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030D0000
  return thread->current_frame;
#else
  return thread->cframe->current_frame;
#endif
}

inline RawFrame* Innermost(PyThreadState* thread) { return Complete(Running(thread)); }

inline RawFrame* Caller(RawFrame* frame) { return Complete(frame->previous); }

inline PyCodeObject* Code(RawFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return _PyFrame_GetCode(frame);
#else
  return frame->f_code;
#endif
}

// Of the running instruction: unique for as long as the code object lives.
inline uintptr_t Address(RawFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return reinterpret_cast<uintptr_t>(frame->instr_ptr);
#else
  return reinterpret_cast<uintptr_t>(frame->prev_instr);
#endif
}

// In code units of two bytes.
inline int Instruction(RawFrame* frame) { return _PyInterpreterFrame_LASTI(frame); }

// Variables come first, then the value stack. Borrowed, and null if empty.
inline PyObject* Slot(RawFrame* frame, int index) {
#if PY_VERSION_HEX >= 0x030E0000
  const _PyStackRef slot = frame->localsplus[index];
  return PyStackRef_IsNull(slot) ? nullptr : PyStackRef_AsPyObjectBorrow(slot);
#else
  return frame->localsplus[index];
#endif
}

// Safe on a slot that is not in use. From Python 3.14, a borrowed reference has other bits.
inline bool SlotOwns(RawFrame* frame, int index, PyObject* object) {
  return std::memcmp(&frame->localsplus[index], &object, sizeof(uintptr_t)) == 0;
}

inline bool IsCellVariable(PyCodeObject* code, int index) {
  return (_PyLocals_GetKind(code->co_localspluskinds, index) & (CO_FAST_CELL | CO_FAST_FREE)) != 0;
}

inline PyObject* Variables(PyObject* context) {
  return reinterpret_cast<PyObject*>(reinterpret_cast<PyContext*>(context)->ctx_vars);
}

inline bool IsTemporary(PyObject* object) {
#if PY_VERSION_HEX >= 0x030E0000
  return PyUnstable_Object_IsUniqueReferencedTemporary(object) != 0;
#else
  return Py_REFCNT(object) == 1;
#endif
}

}  // namespace devguard::cpython

#endif  // DEVGUARD_BINDINGS_CPYTHON_FRAME_LAYOUT_H_
