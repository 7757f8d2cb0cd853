// Shows `devguard fix` the values that reach backward() and the host, and which of its edits each
// depends on. It is off in any other run. The other side is _devguard/fix/value_log.py.
#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/observers.h"
#include "bindings/guard/operator_names.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/guard/tensors.h"
#include "guard/base/uncounted.h"

namespace devguard {

extern const Observer kValueLog;

namespace {

// A bit for each edit on trial. A line has those of the edits that change it or cure its fault. A
// storage has those of the line that computed it, and those of that call's operands.
using EditMarks = uint32_t;

py::handle value_log;

template <typename... Arguments>
py::object TellLog(const char* method, Arguments&&... arguments) {
  const InsideGuard inside;
  const Uncounted uncounted;
  return value_log.attr(method)(std::forward<Arguments>(arguments)...);
}

struct LoggedLine {
  py::handle place;  // The file and the line.
  EditMarks marks = 0;
};

LoggedLine CurrentLoggedLine() {
  static auto* const lines = new absl::flat_hash_map<ExpressionId, LoggedLine>;
  const ExpressionId expression = CurrentCallerWithGil().expression;
  if (const auto known = lines->find(expression); known != lines->end()) return known->second;
  const Site& site = Runtime::Get().sites().SiteOf(expression);
  auto [place, marks] = TellLog("meet_line", py::bytes(site.file), site.line)
                            .cast<std::pair<py::object, EditMarks>>();
  return (*lines)[expression] = {place.release(), marks};
}

EditMarks MarksOfTensor(PyObject* tensor) {
  const Origin* origin = FindOrigin(PlaceOf(tensor));
  return origin != nullptr ? origin->edit_marks : 0;
}

void MarkResults(const Call& call, PyObject* result, EditMarks marks) {
  absl::InlinedVector<void*, 8> given;
  ForEachOperand(call, [&](PyObject* tensor, Call::Position /*position*/) {
    marks |= MarksOfTensor(tensor);
    given.push_back(PlaceOf(tensor).storage);
  });
  if (marks == 0) return;
  const auto mark = [&](PyObject* tensor) {
    if (const Place place = PlaceOf(tensor); place.storage != nullptr)
      OriginFor(place).edit_marks |= marks;
  };
  ForEachOperand(call, [&](PyObject* tensor, Call::Position position) {
    if (IsWritten(call, position)) mark(tensor);
  });
  // A view has computed nothing, and must not mark the whole data set behind it.
  // set_() is how torch.load brings in memory.
  const bool adopts = absl::string_view(call.hook().name) == "set_";
  ForEachTensor(result, [&](PyObject* tensor) {
    if (adopts || !absl::c_linear_search(given, PlaceOf(tensor).storage)) mark(tensor);
  });
}

bool IsLoggedRead(const Call& call) {
  constexpr absl::string_view kReaders[] = {"item",      "tolist",  "numpy",
                                            "__float__", "__int__", "__bool__"};
  return absl::c_linear_search(kReaders, call.hook().name) && call.self() != nullptr &&
         IsTensor(call.self());
}

bool WrapsArrays(const Hook& hook) {
  constexpr absl::string_view kWrappers[] = {"from_numpy", "as_tensor", "asarray", "frombuffer"};
  return absl::c_linear_search(kWrappers, hook.name);
}

bool MayDraw(const Hook& hook) {
  static auto* const known = new absl::flat_hash_map<const Hook*, bool>;
  const auto [entry, is_new] = known->try_emplace(&hook);
  if (is_new) entry->second = hook.random || torch.api.is_random(hook.name);
  return entry->second;
}

// Returns None if the call should run as it is.
py::object ReplaceDraw(const Call& call) {
  py::list positional;
  py::dict keywords;
  bool is_method = false;
  call.ForEachArgument([&](PyObject* argument, Call::Position position) {
    const bool is_self = position.index == Call::Position::kSelf;
    is_method |= is_self && IsTensor(argument);
    if (position.keyword != nullptr) {
      keywords[position.keyword] = py::handle(argument);
    } else if (!is_self || is_method) {
      positional.append(py::handle(argument));
    }
  });
  return TellLog("replace_draw", call.hook().name, is_method, positional, keywords,
                 CurrentLoggedLine().place);
}

// The log is devguard's own code, so its failure has to end the run and not pass for agreement.
bool RunLogged(absl::FunctionRef<void()> work) {
  if (!value_log || InsideGuard::Active()) return true;
  try {
    work();
  } catch (py::error_already_set& failure) {
    failure.restore();
    return false;
  }
  return true;
}

bool LogLosses(const Call& call) {
  return RunLogged([&] {
    if (call.positional().empty()) return;
    const LoggedLine line = CurrentLoggedLine();
    ForEachTensor(call.positional().front(), [&](PyObject* root) {
      TellLog("add_loss", py::handle(root), line.place, line.marks | MarksOfTensor(root));
    });
  });
}

bool HoldDraw(Call& call) {
  return RunLogged([&] {
    if (!MayDraw(call.hook())) return;
    py::object result = ReplaceDraw(call);
    if (!result.is_none()) call.Finished(result.release().ptr());
  });
}

bool LogCall(const Call& call, PyObject* result) {
  return RunLogged([&] {
    const LoggedLine line = CurrentLoggedLine();
    if (!call.positional().empty() && IsTensor(result) && WrapsArrays(call.hook()) &&
        PyObject_CheckBuffer(call.positional().front()) != 0)
      TellLog("keep_array", py::handle(call.positional().front()), line.place);
    if (!IsLoggedRead(call)) return MarkResults(call, result, line.marks);
    const Place place = PlaceOf(call.self());
    const Origin* origin = FindOrigin(place);
    const bool was_downloaded =
        place.device.is_cuda() || (origin && origin->lineage.kind == Lineage::kDownloaded);
    TellLog("add_read", py::handle(call.self()), py::handle(result), line.place,
            line.marks | MarksOfTensor(call.self()), was_downloaded);
  });
}

void InstallValueLog() {
  if (!value_log) return;
  HookValueReaders();
  SetInterest(kValueLog, Interest::kEveryCall);
}

void BindValueLog(py::module_& module) {
  // Must come before the hooks are installed.
  module.def("log_values", [](py::handle log) { value_log = log.inc_ref(); });
  module.def("run_unlogged", [](py::handle work) {
    const InsideGuard inside;
    const Uncounted uncounted;
    work();
  });
  module.def("edit_marks", [](py::handle tensor) {
    return torch.loaded() && IsTensor(tensor.ptr()) ? MarksOfTensor(tensor.ptr()) : 0;
  });
  module.def("logged_line", [] {
    const LoggedLine line = CurrentLoggedLine();
    return py::make_tuple(line.place, line.marks);
  });
}

}  // namespace

constexpr Observer kValueLog = {.bind = BindValueLog,
                                .install = InstallValueLog,
                                .before_backward = LogLosses,
                                .before_call = HoldDraw,
                                .after_call = LogCall};

}  // namespace devguard
