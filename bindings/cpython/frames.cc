#include "bindings/cpython/frames.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>

#include "bindings/cpython/position_cache.h"
#include "guard/base/threads.h"
#include "guard/process/runtime.h"
#include "guard/transfers/step_counter.h"

// Last, because CPython's internal headers define short macros.
// clang-format off
#include "bindings/cpython/frame_layout.h"
#include "guard/abi/locks.h"
#include <opcode.h>
// clang-format on

namespace devguard {
namespace {

using cpython::RawFrame;

// Strings are immutable, so this needs no GIL, unlike PyUnicode_AsUTF8.
std::string Utf8(PyObject* text) {
  std::u32string points;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i) {
    const Py_UCS4 point = PyUnicode_READ_CHAR(text, i);
    points += Py_UNICODE_IS_SURROGATE(point) ? U'\uFFFD' : static_cast<char32_t>(point);
  }
  return std::filesystem::path(points).string();
}

// Lives as long as its code object.
struct CodeInfo {
  std::string file;
  CodeKind kind{};
  absl::flat_hash_map<uintptr_t, ExpressionId> expressions;

  void Uncache() const {
    for (const auto& [address, expression] : expressions) positions.Forget(address);
  }
};

struct Registry {
  Mutex mutex;
  CodeLayout layout;
  absl::flat_hash_map<PyCodeObject*, CodeInfo> codes;
  destructor free_code = nullptr;

  CodeKind Classify(const std::string& file) const {
    return layout.Classify(file, Runtime::Get().options().user_code);
  }
};

Registry* registry = nullptr;
std::atomic<ExpressionId> borrowed_expression = kNowhere;

// Another code object may take this one's address.
void FreeCode(PyObject* code) {
  {
    const std::lock_guard lock(registry->mutex);
    if (const auto known = registry->codes.extract(reinterpret_cast<PyCodeObject*>(code))) {
      known.mapped().Uncache();
    }
  }
  registry->free_code(code);
}

ExpressionId InternExpression(RawFrame* frame, const std::string& file) {
  PyCodeObject* code = cpython::Code(frame);
  int line = 0;
  Expression expression;
  PyCode_Addr2Location(code, 2 * cpython::Instruction(frame), &line, &expression.column,
                       &expression.end_line, &expression.end_column);
  SiteTable& sites = Runtime::Get().sites();
  expression.site = sites.InternSite({file, line, Utf8(code->co_name)});
  return sites.InternExpression(expression);
}

[[gnu::noinline, gnu::cold]] Position Register(RawFrame* frame) {
  const std::lock_guard lock(registry->mutex);
  const auto [entry, added] = registry->codes.try_emplace(cpython::Code(frame));
  CodeInfo& info = entry->second;
  if (added) {
    info.file = Utf8(entry->first->co_filename);
    // Inductor makes its launchers with exec(), which gives them the file name of `python -c`.
    if (info.file == "<string>" && Utf8(entry->first->co_name) == "launcher")
      info.file = "<launcher>";
    info.kind = registry->Classify(info.file);
  }
  ExpressionId& expression = info.expressions[cpython::Address(frame)];
  if (expression == kNowhere) {
    expression = InternExpression(frame, info.file);
    if (info.kind == CodeKind::kUser) step_counter.OnNewCode();
  }
  positions.Store(cpython::Address(frame), {expression, info.kind});
  return {expression, info.kind};
}

Position PositionOf(RawFrame* frame) {
  Position position;
  return positions.Find(cpython::Address(frame), position) ? position : Register(frame);
}

struct Found : Caller {
  RawFrame* frame = nullptr;
};

[[gnu::always_inline]] inline Found FindSite(RawFrame* innermost) {
  Found best;
  CodeKind best_kind = CodeKind::kFramework;
  for (RawFrame* frame = innermost; frame != nullptr; frame = frame->previous) {
    Position position;
    // Only complete frames are cached, so after a hit there is no need to check the frame.
    if (!positions.Find(cpython::Address(frame), position)) {
      if (!cpython::IsComplete(frame)) continue;
      position = Register(frame);
    }
    if (position.kind == CodeKind::kUser)
      return {{position.expression, best.frame == nullptr, best_kind == CodeKind::kLibrary}, frame};
    if (best.frame != nullptr && position.kind <= best_kind) continue;
    best = {{position.expression, false, true}, frame};
    best_kind = position.kind;
  }
  const ExpressionId borrowed = borrowed_expression;
  return best_kind == CodeKind::kFramework && borrowed != kNowhere ? Found{{borrowed, false, true}}
                                                                   : best;
}

// FindSite has just visited these frames, so they are registered.
[[gnu::noinline]] ExpressionId VariantOf(const Found& site, RawFrame* innermost) {
  ExpressionId first = kNowhere;
  ExpressionId library = kNowhere;
  for (RawFrame* frame = innermost; frame != site.frame && library == kNowhere;
       frame = frame->previous) {
    if (!cpython::IsComplete(frame)) continue;
    const Position position = PositionOf(frame);
    if (first == kNowhere) first = position.expression;
    if (position.kind == CodeKind::kLibrary) library = position.expression;
  }
  return first == kNowhere ? site.expression
                           : Runtime::Get().sites().InternVariant(site.expression, first, library);
}

// The main thread's state lasts until exit. Asking CPython for it takes four calls.
std::atomic<void*> main_thread = nullptr;
PyThreadState* main_state = nullptr;

[[gnu::always_inline]] inline PyThreadState* ThisThread() {
  if (main_thread.load(std::memory_order_relaxed) == __builtin_thread_pointer()) [[likely]]
    return main_state;
  return Py_IsInitialized() != 0 ? PyGILState_GetThisThreadState() : nullptr;
}

RawFrame* InnermostFrame() {
  PyThreadState* thread = ThisThread();
  return thread == nullptr ? nullptr : cpython::Innermost(thread);
}

RawFrame* Raw(void* frame) { return static_cast<RawFrame*>(frame); }

[[gnu::noinline]] bool PopsNext(RawFrame* frame) {
  if (frame == nullptr) return false;
  // Unspecialized, with zeros for the caches. The code object keeps it for the next time.
  PyObject* bytecode = PyCode_GetCode(cpython::Code(frame));
  if (bytecode == nullptr) {
    PyErr_Clear();
    return false;
  }
  const char* bytes = PyBytes_AS_STRING(bytecode);
  Py_ssize_t next = 2 * static_cast<Py_ssize_t>(cpython::Instruction(frame) + 1);
  while (next < PyBytes_GET_SIZE(bytecode) && bytes[next] == CACHE) next += 2;
  const bool pops = next < PyBytes_GET_SIZE(bytecode) && bytes[next] == POP_TOP;
  Py_DECREF(bytecode);
  Position position;
  if (!pops && positions.Find(cpython::Address(frame), position))
    positions.Store(cpython::Address(frame), {position.expression, position.kind, true});
  return pops;
}

}  // namespace

void StartWatchingFrames(CodeLayout layout) {
  if (registry != nullptr) {
    {
      const std::lock_guard lock(registry->mutex);
      registry->layout = std::move(layout);
    }
    return ReclassifyCode();
  }
  registry = new Registry;
  registry->layout = std::move(layout);
  registry->free_code = std::exchange(PyCode_Type.tp_dealloc, FreeCode);
  if (IsMainThread()) {
    main_state = PyThreadState_Get();
    main_thread = __builtin_thread_pointer();
  }
  pthread_atfork(nullptr, nullptr, ForgetMainThread);
}

void ForgetMainThread() { main_thread = nullptr; }

void ReclassifyCode() {
  if (registry == nullptr) return;
  const std::lock_guard lock(registry->mutex);
  for (auto& [code, info] : registry->codes) {
    info.kind = registry->Classify(info.file);
    info.Uncache();
  }
}

[[gnu::hot]] Caller CurrentCaller() {
  PyThreadState* thread = ThisThread();
  return FindSite(thread == nullptr ? nullptr : cpython::Running(thread));
}

[[gnu::hot]] Caller CallerOfTransfer() {
  RawFrame* innermost = InnermostFrame();
  Found site = FindSite(innermost);
  if (!site.direct && site.frame != nullptr) site.expression = VariantOf(site, innermost);
  return site;
}

[[gnu::hot]] Caller CurrentCallerWithGil() noexcept {
  try {
    return FindSite(cpython::Running(PyThreadState_Get()));
  } catch (const std::exception&) {
    return {};
  }
}

PyObject* ContextVariables() {
  const PyThreadState* thread = ThisThread();
  return thread == nullptr || thread->context == nullptr ? nullptr
                                                         : cpython::Variables(thread->context);
}

bool IsOnStack(const void* frame_address) {
  RawFrame* frame = InnermostFrame();
  while (frame != nullptr && frame != frame_address) frame = frame->previous;
  return frame != nullptr;
}

[[gnu::hot]] void LendCaller(ExpressionId expression) {
  borrowed_expression.store(expression, std::memory_order_relaxed);
}

CodeKind KindOfFile(const std::string& file) {
  const std::lock_guard lock(registry->mutex);
  return registry->Classify(file);
}

[[gnu::hot]] bool ResultIsDiscarded() {
  RawFrame* frame = cpython::Running(PyThreadState_Get());
  Position position;
  if (frame != nullptr && positions.Find(cpython::Address(frame), position) && position.uses_result)
    return false;
  return PopsNext(cpython::Complete(frame));
}

bool IsTemporary(PyObject* object) { return cpython::IsTemporary(object); }

Frame Frame::caller() const { return Frame(cpython::Caller(Raw(raw_))); }

PyObject* Frame::code() const { return reinterpret_cast<PyObject*>(cpython::Code(Raw(raw_))); }

int Frame::offset() const { return 2 * cpython::Instruction(Raw(raw_)); }

CodeKind Frame::kind() const { return PositionOf(Raw(raw_)).kind; }

bool Frame::has_handlers() const {
  return PyBytes_GET_SIZE(cpython::Code(Raw(raw_))->co_exceptiontable) > 0;
}

bool Frame::is_iterated() const {
  const PyCodeObject* code = cpython::Code(Raw(raw_));
  const auto is_named = [code](const char* name) {
    return PyUnicode_CompareWithASCIIString(code->co_name, name) == 0;
  };
  return (code->co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)) != 0 || is_named("<listcomp>") ||
         is_named("<setcomp>") || is_named("<dictcomp>");
}

int Frame::CountOnStack(PyObject* object) const {
  const PyCodeObject* code = cpython::Code(Raw(raw_));
  int count = 0;
  for (int i = 0; i < code->co_stacksize; ++i)
    count += cpython::SlotOwns(Raw(raw_), code->co_nlocalsplus + i, object) ? 1 : 0;
  return count;
}

Frame Frame::Of(PyObject* frame_object) {
  return Frame(reinterpret_cast<PyFrameObject*>(frame_object)->f_frame);
}

PyObject* Frame::globals() const { return Raw(raw_)->f_globals; }

PyObject* Frame::Variable(int index) const {
  PyCodeObject* code = cpython::Code(Raw(raw_));
  PyObject* value = index < code->co_nlocalsplus ? cpython::Slot(Raw(raw_), index) : nullptr;
  const bool is_cell =
      value != nullptr && cpython::IsCellVariable(code, index) && PyCell_Check(value);
  return is_cell ? PyCell_GET(value) : value;
}

PyObject* Frame::Variable(const char* name) const {
  const PyCodeObject* code = cpython::Code(Raw(raw_));
  for (int i = 0; i < code->co_nlocalsplus; ++i) {
    if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(code->co_localsplusnames, i), name) == 0)
      return Variable(i);
  }
  return nullptr;
}

PyObject* Frame::NewLocals() const {
  RawFrame* frame = Raw(raw_);
  PyCodeObject* code = cpython::Code(frame);
  const bool has_namespace = (code->co_flags & CO_OPTIMIZED) == 0 && frame->f_locals != nullptr &&
                             frame->f_locals != frame->f_globals && PyDict_Check(frame->f_locals);
  PyObject* locals = has_namespace ? PyDict_Copy(frame->f_locals) : PyDict_New();
  for (int i = 0; locals != nullptr && i < code->co_nlocalsplus; ++i) {
    PyObject* value = Variable(i);
    if (value != nullptr &&
        PyDict_SetItem(locals, PyTuple_GET_ITEM(code->co_localsplusnames, i), value) != 0) {
      Py_CLEAR(locals);
    }
  }
  return locals;
}

PyObject* Frame::ContextManager(int depth) const {
  // A bound __exit__, or from Python 3.14 the manager itself.
  PyObject* exit = cpython::Slot(Raw(raw_), cpython::Code(Raw(raw_))->co_nlocalsplus + depth - 1);
  return exit != nullptr && PyMethod_Check(exit) ? PyMethod_GET_SELF(exit) : exit;
}

[[gnu::hot, gnu::flatten]] Frame Frame::Innermost() { return Frame(InnermostFrame()); }

Stack Stack::Capture(Frame from) {
  RawFrame* innermost = Raw(from.raw_);
  const Found site = FindSite(innermost);
  Stack stack;
  stack.expression = site.expression;
  for (RawFrame* frame = innermost; frame != nullptr; frame = cpython::Caller(frame)) {
    stack.frames.emplace_back(frame);
    if (frame == site.frame || site.frame == nullptr) stack.to_site = stack.frames.size();
  }
  return stack;
}

}  // namespace devguard
