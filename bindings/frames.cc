#include "bindings/frames.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>

#include "guard/core/runtime.h"

// Last, because CPython's internal headers define short macros.
// clang-format off
#include "bindings/cpython.h"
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
  std::atomic<CodeKind> kind;
  std::vector<std::atomic<SpotId>> spots;  // By instruction, filled on first use.
};

struct Registry {
  std::mutex mutex;
  CodeLayout layout;
  absl::flat_hash_map<PyCodeObject*, std::unique_ptr<CodeInfo>> codes;
  destructor free_code = nullptr;

  CodeKind Classify(const std::string& file) const {
    return layout.Classify(file, Runtime::Get().options().user_code);
  }
};

Registry* registry = nullptr;
// Changes whenever a known code object dies, since another may then take its address.
std::atomic<uint64_t> epoch = 1;
std::atomic<SpotId> borrowed_spot = kNowhere;

class CodeCache {
 public:
  static CodeCache& OfThisThread() {
    static thread_local CodeCache storage;
    CodeCache* cache = &storage;
    asm("" : "+r"(cache));  // Or the compiler looks the address up again for each use.
    if (const uint64_t now = epoch.load(std::memory_order_acquire); cache->epoch_ != now) {
      cache->entries_ = {};
      cache->epoch_ = now;
    }
    return *cache;
  }

  CodeInfo& Find(PyCodeObject* code) {
    Entry& entry = entries_[(reinterpret_cast<uintptr_t>(code) * kSpread) >> (64 - kBits)];
    if (entry.code != code) entry = {code, &Register(code)};
    return *entry.info;
  }

 private:
  static constexpr int kBits = 8;
  static constexpr uint64_t kSpread = 0x9E3779B97F4A7C15;
  struct Entry {
    PyCodeObject* code;
    CodeInfo* info;
  };

  [[gnu::noinline]] static CodeInfo& Register(PyCodeObject* code) {
    const std::lock_guard lock(registry->mutex);
    std::unique_ptr<CodeInfo>& info = registry->codes[code];
    if (!info) {
      info = std::make_unique<CodeInfo>();
      info->file = Utf8(code->co_filename);
      info->kind = registry->Classify(info->file);
      info->spots = std::vector<std::atomic<SpotId>>(Py_SIZE(code));
    }
    return *info;
  }

  uint64_t epoch_ = 0;
  std::array<Entry, 1 << kBits> entries_ = {};
};

void FreeCode(PyObject* code) {
  {
    const std::lock_guard lock(registry->mutex);
    if (registry->codes.erase(reinterpret_cast<PyCodeObject*>(code)) != 0) ++epoch;
  }
  registry->free_code(code);
}

[[gnu::noinline]] SpotId InternSpot(PyCodeObject* code, int instruction, const std::string& file) {
  int line = 0;
  Spot spot;
  PyCode_Addr2Location(code, instruction * 2, &line, &spot.column, &spot.end_line, &spot.end_column);
  SiteTable& sites = Runtime::Get().sites();
  spot.site = sites.InternSite({file, line, Utf8(code->co_name)});
  return sites.InternSpot(spot);
}

struct Found {
  RawFrame* frame = nullptr;
  SpotId spot = kNowhere;
};

Found FindSite(RawFrame* innermost) {
  CodeCache& cache = CodeCache::OfThisThread();
  RawFrame* best = nullptr;
  CodeInfo* best_info = nullptr;
  CodeKind best_kind = CodeKind::kFramework;
  for (RawFrame* frame = innermost; frame != nullptr; frame = cpython::Caller(frame)) {
    CodeInfo& info = cache.Find(cpython::Code(frame));
    const CodeKind kind = info.kind.load(std::memory_order_relaxed);
    if (best != nullptr && kind <= best_kind) continue;
    best = frame;
    best_info = &info;
    best_kind = kind;
    if (kind == CodeKind::kUser) break;
  }
  if (best_kind == CodeKind::kFramework) {
    if (const SpotId spot = borrowed_spot; spot != kNowhere || best == nullptr) return {nullptr, spot};
  }
  const int instruction = std::max(cpython::Instruction(best), 0);
  std::atomic<SpotId>& known = best_info->spots[instruction];
  SpotId spot = known.load(std::memory_order_relaxed);
  if (spot == kNowhere) known = spot = InternSpot(cpython::Code(best), instruction, best_info->file);
  return {best, spot};
}

RawFrame* InnermostFrame() {
  PyThreadState* thread = Py_IsInitialized() != 0 ? PyGILState_GetThisThreadState() : nullptr;
  return thread == nullptr ? nullptr : cpython::Innermost(thread);
}

RawFrame* Raw(void* frame) { return static_cast<RawFrame*>(frame); }

}  // namespace

void StartWatchingFrames(CodeLayout layout) {
  if (registry != nullptr) return;
  registry = new Registry;
  registry->layout = std::move(layout);
  registry->free_code = std::exchange(PyCode_Type.tp_dealloc, FreeCode);
  const auto unlock = [] { registry->mutex.unlock(); };
  pthread_atfork([] { registry->mutex.lock(); }, unlock, unlock);
}

void ReclassifyCode() {
  if (registry == nullptr) return;
  const std::lock_guard lock(registry->mutex);
  for (const auto& [code, info] : registry->codes) info->kind = registry->Classify(info->file);
}

SpotId CurrentSpot() { return FindSite(InnermostFrame()).spot; }

void SetBorrowedSpot(SpotId spot) { borrowed_spot = spot; }

bool ResultIsDiscarded() {
  RawFrame* frame = InnermostFrame();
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
  const bool discarded = next < PyBytes_GET_SIZE(bytecode) && bytes[next] == POP_TOP;
  Py_DECREF(bytecode);
  return discarded;
}

bool IsTemporary(PyObject* object) { return cpython::IsTemporary(object); }

PyObject* Frame::code() const { return reinterpret_cast<PyObject*>(cpython::Code(Raw(raw_))); }

int Frame::offset() const { return 2 * cpython::Instruction(Raw(raw_)); }

CodeKind Frame::kind() const { return CodeCache::OfThisThread().Find(cpython::Code(Raw(raw_))).kind; }

bool Frame::has_handlers() const { return PyBytes_GET_SIZE(cpython::Code(Raw(raw_))->co_exceptiontable) > 0; }

PyObject* Frame::globals() const { return Raw(raw_)->f_globals; }

PyObject* Frame::NewLocals() const {
  RawFrame* frame = Raw(raw_);
  PyCodeObject* code = cpython::Code(frame);
  const bool has_namespace = (code->co_flags & CO_OPTIMIZED) == 0 && frame->f_locals != nullptr &&
                             frame->f_locals != frame->f_globals && PyDict_Check(frame->f_locals);
  PyObject* locals = has_namespace ? PyDict_Copy(frame->f_locals) : PyDict_New();
  for (int i = 0; locals != nullptr && i < code->co_nlocalsplus; ++i) {
    PyObject* value = cpython::Slot(frame, i);
    if (value != nullptr && cpython::IsCellVariable(code, i) && PyCell_Check(value)) value = PyCell_GET(value);
    if (value != nullptr && PyDict_SetItem(locals, PyTuple_GET_ITEM(code->co_localsplusnames, i), value) != 0) {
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

Stack Stack::Capture() {
  RawFrame* innermost = InnermostFrame();
  const Found site = FindSite(innermost);
  Stack stack;
  stack.spot = site.spot;
  for (RawFrame* frame = innermost; frame != nullptr; frame = cpython::Caller(frame)) {
    stack.frames.emplace_back(frame);
    if (frame == site.frame || site.frame == nullptr) stack.to_site = stack.frames.size();
  }
  return stack;
}

}  // namespace devguard
