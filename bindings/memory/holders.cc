#include "bindings/memory/holders.h"

#include <deque>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "bindings/guard/backward_passes.h"
#include "bindings/guard/containment.h"
#include "bindings/guard/cures.h"
#include "bindings/guard/origin_lookup.h"
#include "bindings/memory/object_paths.h"

namespace devguard {
namespace {

constexpr int64_t kSearchNs = 500'000'000;
constexpr Py_ssize_t kLargeContainer = 1000;

int64_t LengthOf(PyObject* object) {
  if (PyList_Check(object) || PyTuple_Check(object)) return Py_SIZE(object);
  if (PyDict_Check(object)) return PyDict_GET_SIZE(object);
  const bool is_deque = absl::string_view(Py_TYPE(object)->tp_name) == "collections.deque";
  return is_deque || PyAnySet_CheckExact(object) ? PyObject_Size(object) : 0;
}

bool IsTableOfHooks(const std::string& path) {
  return path.ends_with("._forward_hooks") || path.ends_with("._forward_pre_hooks") ||
         path.ends_with("._backward_hooks");
}

class HolderSearch {
 public:
  explicit HolderSearch(bool in_blocks) : in_blocks_(in_blocks) {
    origins->ForEach([&](void* storage, ExpressionId made) {
      if (const GpuStorage live = torch.api.describe_storage(storage); live.bytes > 0)
        storages_[storage] = {.made = made, .gpu = live.gpu, .live = Rounded(live.bytes)};
    });
  }

  // Each is a function's name, or nothing, a dict of variables, and their keeper. The shortest path
  // wins within one, and otherwise the earlier.
  void Search(py::handle namespaces) {
    for (const py::handle entry : namespaces) {
      const auto [function, variables, keeper] =
          entry.cast<std::tuple<std::string, py::dict, Keeper>>();
      for (const auto& [name, value] : variables) {
        if (IsWorthVisiting(value.ptr()))
          Reach(paths_.AddRoot(value, name.cast<std::string>(), function, keeper));
      }
      Drain();
    }
    // A data set must not use up the time, and parameters belong to their model.
    Resume(postponed_);
    SearchGraphs();
  }

  // After the running frames, so that these are blamed only for what the program has let go of.
  void SearchCachesAndErrors() {
    is_searching_last_ = true;
    Resume(last_);
    Resume(postponed_);
    is_searching_last_ = false;
    SearchGraphs();
  }

  bool HasMissedMuch() const {
    int64_t all = 0;
    int64_t unheld = 0;
    for (const auto& [storage, holding] : storages_) {
      all += holding.live.bytes;
      unheld += holding.kind == MemoryKind::kUnheld ? holding.live.bytes : 0;
    }
    return unheld > all / 20;
  }

  FoundHolders Finish() {
    FoundHolders found{{.is_complete = is_complete_}};
    absl::flat_hash_map<std::string, int> holders;
    absl::flat_hash_map<std::tuple<int, MemoryKind, ExpressionId, int, Keeper>, Holding> sums;
    for (auto& [storage, holding] : storages_)
      sums.try_emplace({holding.holder, holding.kind, holding.made, holding.gpu, holding.keeper})
          .first->second.live.Add(holding.live);
    for (const auto& [key, sum] : sums) {
      Holding holding{.live = sum.live};
      std::tie(holding.holder, holding.kind, holding.made, holding.gpu, holding.keeper) = key;
      if (holding.holder != Holding::kNoHolder) {
        const ObjectPath& path = paths_.path(holding.holder);
        if (holding.keeper == Keeper::kVariable && IsTableOfHooks(path.holder.path))
          holding.keeper = Keeper::kHook;
        const auto [entry, added] = holders.try_emplace(path.holder.Name(), found.objects.size());
        if (added) {
          found.objects.emplace_back(path.object, path.owner);
          found.survey.holders.push_back(path.holder);
          found.survey.holders.back().items =
              std::max(LengthOf(path.object.ptr()), terms_[path.object.ptr()]);
        }
        holding.holder = entry->second;
      }
      found.survey.holdings.push_back(holding);
    }
    return found;
  }

 private:
  LiveMemory Rounded(int64_t bytes) const { return {in_blocks_ ? InWholeBlocks(bytes) : bytes, 1}; }

  bool HasTime() {
    constexpr int kTurnsPerLook = 256;
    if (++turns_ % kTurnsPerLook == 0 && NowNs() > deadline_ns_)
      is_out_of_time_ = true, is_complete_ = false;
    return !is_out_of_time_;
  }

  // The collector tracks every object that can lead to a tensor.
  bool IsWorthVisiting(PyObject* object) {
    return PyObject_GC_IsTracked(object) != 0 && !PyModule_Check(object) && !PyType_Check(object) &&
           seen_.insert(object).second;
  }

  void Reach(int number) {
    PyObject* object = paths_.object(number).ptr();
    // A wrapper subclass keeps its data in its attributes.
    if (IsTensor(object) && !PlaceOf(object).opaque) return ClaimTensor(number);
    if (IsCacheOrError(paths_.keeper(number)) && !is_searching_last_)
      return last_.push_back(number);
    const bool can_wait = paths_.IsOptimizer(object) || LengthOf(object) > kLargeContainer;
    (can_wait ? postponed_ : queue_).push_back(number);
  }

  void Resume(std::deque<int>& waiting) {
    while (!waiting.empty() && HasTime()) {
      const int number = waiting.front();
      waiting.pop_front();
      Expand(number);
      Drain();
    }
  }

  void Drain() {
    while (!queue_.empty() && HasTime()) {
      const int number = queue_.front();
      queue_.pop_front();
      Expand(number);
    }
  }

  void Expand(int number) {
    PyObject* object = paths_.object(number).ptr();
    children_.clear();
    const visitproc collect = [](PyObject* child, void* search) noexcept {
      auto& self = *static_cast<HolderSearch*>(search);
      try {
        if (child != nullptr && self.IsWorthVisiting(child))
          self.children_.push_back(py::reinterpret_borrow<py::object>(child));
      } catch (const std::bad_alloc&) {
        return 1;
      }
      return self.HasTime() ? 0 : 1;
    };
    if (PyFunction_Check(object)) {  // Its globals would lead to every library.
      collect(PyFunction_GET_CLOSURE(object), this);
      collect(PyFunction_GET_DEFAULTS(object), this);
    } else {
      Py_TYPE(object)->tp_traverse(object, collect, this);
    }
    for (const py::object& child : children_) Reach(paths_.Add(child, number));
  }

  void Claim(void* tensor, int path, MemoryKind kind, Keeper keeper) {
    const Place place = torch.api.place(tensor);
    if (place.storage == nullptr) {
      for (void* part : torch.api.sparse_parts(tensor)) {
        if (part != nullptr) Claim(part, path, kind, keeper);
      }
      return;
    }
    const GpuStorage live = torch.api.describe_storage(place.storage);
    if (live.bytes == 0) return;
    Holding& holding =
        storages_.try_emplace(place.storage, Holding{.gpu = live.gpu, .live = Rounded(live.bytes)})
            .first->second;
    const bool is_taken = IsCacheOrError(keeper) && holding.kind != MemoryKind::kUnheld &&
                          !IsCacheOrError(holding.keeper);
    if (kind < holding.kind && !is_taken)
      holding.holder = path, holding.kind = kind, holding.keeper = keeper;
  }

  void ClaimTensor(int number) {
    PyObject* tensor = paths_.object(number).ptr();
    const AutogradFacts autograd = torch.api.autograd_facts(Unwrap(tensor));
    if (autograd.has_graph) with_graphs_.push_back(number);
    if (!DeviceOf(tensor).is_cuda()) return;
    const bool is_parameter = PyObject_TypeCheck(tensor, torch.parameter) != 0;
    const int path =
        is_parameter ? paths_.OwnerOfParameter(paths_.PathOf(number)) : paths_.PathOf(number);
    const Keeper keeper = paths_.keeper(number);
    Claim(Unwrap(tensor), path, is_parameter ? MemoryKind::kParameters : paths_.path(path).kind,
          keeper);
    if (autograd.gradient != nullptr)
      Claim(autograd.gradient, path, MemoryKind::kGradients, keeper);
  }

  void SearchGraphs() {
    // A running pass frees saved tensors without the GIL.
    if (PassReader().pass() != nullptr) is_complete_ = false;
    // A mean of a list's items reaches all of their graphs too, but the list is what keeps them.
    std::stable_partition(with_graphs_.begin(), with_graphs_.end(),
                          [&](int number) { return !paths_.IsRoot(number); });
    for (const int number : std::exchange(with_graphs_, {})) {
      if (is_complete_) SearchGraph(number);
    }
  }

  void SearchGraph(int number) {
    const py::handle tensor = paths_.object(number);
    // Past any property of a subclass. A view whose base has changed may refuse.
    const auto root = py::reinterpret_steal<py::object>(
        Py_TYPE(grad_fn_.ptr())->tp_descr_get(grad_fn_.ptr(), tensor.ptr(), nullptr));
    PyErr_Clear();
    if (!root || root.is_none()) return;
    const int path = paths_.PathOf(number);
    const Keeper keeper = paths_.keeper(number);
    // The flag marks the chain of first inputs, along which `total += loss` leaves a node per step.
    std::vector<std::pair<py::object, bool>> stack = {{root, true}};
    while (!stack.empty() && HasTime()) {
      auto [node, is_on_chain] = std::move(stack.back());
      stack.pop_back();
      if (node.is_none() || !seen_nodes_.insert(node.ptr()).second) continue;
      nodes_.push_back(node);
      if (is_on_chain && Py_TYPE(node.ptr()) == Py_TYPE(root.ptr())) ++terms_[tensor.ptr()];
      for (const py::object& saved : SavedTensorsOf(node)) {
        if (torch.api.saved_data != nullptr) {
          Claim(torch.api.saved_data(SavedVariableOf(saved)), path, MemoryKind::kSavedActivations,
                keeper);
        } else if (const py::object data = DataOfSaved(saved); IsTensor(data.ptr())) {
          Claim(Unwrap(data.ptr()), path, MemoryKind::kSavedActivations, keeper);
        }
      }
      const py::tuple edges = py::getattr(node, next_functions_, py::tuple());
      for (size_t i = edges.size(); i-- > 0;)
        stack.emplace_back(py::tuple(edges[i])[0], is_on_chain && i == 0);
    }
  }

  const bool in_blocks_;
  const int64_t deadline_ns_ = NowNs() + kSearchNs;
  const py::object grad_fn_ = TensorBaseType().attr("grad_fn");
  const py::str next_functions_{"next_functions"};
  int turns_ = 0;
  bool is_complete_ = true;
  bool is_out_of_time_ = false;
  bool is_searching_last_ = false;
  ObjectPaths paths_;
  absl::flat_hash_map<void*, Holding> storages_;  // Until the end, `holder` is a path's number.
  absl::flat_hash_set<PyObject*> seen_;
  std::deque<int> queue_;
  std::deque<int> postponed_;
  std::deque<int> last_;
  std::vector<py::object> children_;
  std::vector<int> with_graphs_;
  absl::flat_hash_set<PyObject*> seen_nodes_;
  std::vector<py::object> nodes_;  // A node keeps its Python object only while that is held.
  absl::flat_hash_map<PyObject*, int64_t> terms_;
};

// Holders stay apart even if their names become the same, since each grows by itself.
void MaskKeys(std::vector<MemoryHolder>& holders) {
  std::vector<std::string> paths(holders.size());
  std::ranges::transform(holders, paths.begin(), &MemoryHolder::path);
  paths = python.mask_keys(paths);
  for (size_t i = 0; i < holders.size(); ++i) holders[i].path = paths.at(i);
}

}  // namespace

FoundHolders FindHolders(py::handle frames, bool in_blocks) {
  if (origins == nullptr) return {};
  const InsideGuard inside;
  const py::object own = python.memory_roots(frames, 0);
  const py::object beneath = python.memory_roots(frames, 1);
  // A collection could run the program's finalizers in the middle of the search.
  const absl::Cleanup resume = [was_on = PyGC_Disable()] {
    if (was_on != 0) PyGC_Enable();
  };
  HolderSearch search(in_blocks);
  search.Search(own);
  search.Search(beneath);
  search.SearchCachesAndErrors();
  if (search.HasMissedMuch()) {
    search.Search(python.memory_roots(frames, 2));
    search.SearchCachesAndErrors();
  }
  FoundHolders found = search.Finish();
  MaskKeys(found.survey.holders);
  return found;
}

std::optional<Cure> CureHolder(const char* cure, const FoundHolders& found, int holder,
                               const MemoryByOrigin& lines, py::handle frames, const Facts& facts) {
  return FindCure(cure, [&] {
    py::dict all("frames"_a = frames, **py::cast(facts));
    if (holder == Holding::kNoHolder) return all;
    py::list files;
    for (const MemoryLine& line : MemoryByLine(lines, Runtime::Get().sites()))
      files.append(Text(line.site.file));
    const auto& [object, owner] = found.objects[holder];
    return py::dict("path"_a = Text(found.survey.holders[holder].path), "holder"_a = object,
                    "owner"_a = owner, "files"_a = files, **all);
  });
}

py::list AllFrames(const Stack& stack) {
  const InsideGuard inside;
  py::list frames;
  for (const Frame& frame : stack.frames) frames.append(ToPython(frame));
  return frames;
}

}  // namespace devguard
