#include "bindings/guard/scopes.h"

#include <pthread.h>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "bindings/cpython/frames.h"
#include "bindings/cpython/python_error.h"
#include "bindings/guard/tensors.h"
#include "guard/abi/locks.h"

namespace devguard {
namespace {

// A context variable holds its context's blocks in a capsule of this name. The capsule and its list
// are never changed, only replaced.
constexpr char kCapsule[] = "devguard.blocks";

PyObject* BlocksVariable() {
  static PyObject* const variable = PyContextVar_New(kCapsule, nullptr);
  return variable;
}

// PyContextVar_Get needs the GIL. A context's variables are an immutable tree that only its own
// thread replaces, so that thread can search them as the garbage collector would.
int SearchVariables(PyObject* object, void* found) {
  if (PyCapsule_CheckExact(object) && PyCapsule_GetName(object) == kCapsule) {
    *static_cast<void**>(found) = PyCapsule_GetPointer(object, kCapsule);
    return 1;
  }
  PyTypeObject* type = Py_TYPE(object);
  const bool is_node =
      (type->tp_flags & Py_TPFLAGS_HEAPTYPE) == 0 && absl::StartsWith(type->tp_name, "hamt");
  return is_node ? type->tp_traverse(object, SearchVariables, found) : 0;
}

ScopeBlocks BlocksOfContext() {
  void* found = nullptr;
  if (PyObject* variables = ContextVariables()) SearchVariables(variables, &found);
  ScopeBlocks blocks = found != nullptr ? *static_cast<const ScopeBlocks*>(found) : ScopeBlocks{};
  std::erase_if(blocks, [](const auto& block) { return block->abandoned.load(); });
  return blocks;
}

void SetBlocksOfContext(ScopeBlocks blocks) {
  const py::object capsule =
      Checked(PyCapsule_New(new ScopeBlocks(std::move(blocks)), kCapsule, [](PyObject* dying) {
        delete static_cast<ScopeBlocks*>(PyCapsule_GetPointer(dying, kCapsule));
      }));
  Checked(PyContextVar_Set(BlocksVariable(), capsule.ptr()));
}

struct Shared {
  struct Loan {
    pthread_t lender;
    ScopeBlocks blocks;
  };

  Mutex mutex;
  ScopeBlocks in_generators;
  std::vector<Loan> loans;

  static Shared& Get() {
    static auto* const shared = new Shared;
    return *shared;
  }

  auto OwnLoan() {
    return std::find_if(loans.rbegin(), loans.rend(),
                        [](const Loan& loan) { return loan.lender == pthread_self(); });
  }
};

}  // namespace

void EnterBlock(const std::shared_ptr<ScopeBlock>& block) {
  block->begin_ns = NowNs();
  if (block->generator != nullptr) {
    const std::lock_guard lock(Shared::Get().mutex);
    Shared::Get().in_generators.push_back(block);
  } else {
    ScopeBlocks blocks = BlocksOfContext();
    blocks.push_back(block);
    SetBlocksOfContext(std::move(blocks));
    block->context = PyThreadState_Get()->context;
  }
  blocks_exist = true;
  ++open_blocks;
  if (block->kind == ScopeBlock::kStrict) ++strict_blocks;
}

void LeaveBlock(const std::shared_ptr<ScopeBlock>& block) {
  --open_blocks;
  if (block->kind == ScopeBlock::kStrict) --strict_blocks;
  if (block->generator != nullptr) {
    const std::lock_guard lock(Shared::Get().mutex);
    std::erase(Shared::Get().in_generators, block);
  } else if (block->context == PyThreadState_Get()->context) {
    ScopeBlocks blocks = BlocksOfContext();
    std::erase(blocks, block);
    SetBlocksOfContext(std::move(blocks));
  } else {
    block->abandoned = true;
  }
}

ScopeBlocks CoveringBlocks() {
  ScopeBlocks blocks = BlocksOfContext();
  const auto add = [&](const std::shared_ptr<ScopeBlock>& block) {
    if (!absl::c_linear_search(blocks, block)) blocks.push_back(block);
  };
  Shared& shared = Shared::Get();
  const std::lock_guard lock(shared.mutex);
  for (const auto& block : shared.in_generators) {
    if (IsOnStack(block->generator)) add(block);
  }
  // Autograd does not say which pass a task belongs to, so its threads take the latest.
  if (!shared.loans.empty() && torch.api.in_backward()) {
    const auto own = shared.OwnLoan();
    absl::c_for_each((own != shared.loans.rend() ? *own : shared.loans.back()).blocks, add);
  }
  return blocks;
}

void LendBlocks() {
  ScopeBlocks blocks = CoveringBlocks();
  const std::lock_guard lock(Shared::Get().mutex);
  Shared::Get().loans.push_back({pthread_self(), std::move(blocks)});
}

void RecallBlocks() {
  Shared& shared = Shared::Get();
  const std::lock_guard lock(shared.mutex);
  shared.loans.erase(std::next(shared.OwnLoan()).base());
}

Scope LookUpScope() {
  Scope scope;
  for (const auto& block : CoveringBlocks()) {
    scope.allowed |= block->allowed;
    if (block->kind == ScopeBlock::kStrict &&
        (!scope.strict || block->begin_ns > scope.strict->begin_ns))
      scope.strict = block;
  }
  return scope;
}

}  // namespace devguard
