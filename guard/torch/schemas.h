// Which arguments an operator reads and writes, by its schema.
#ifndef DEVGUARD_GUARD_TORCH_SCHEMAS_H_
#define DEVGUARD_GUARD_TORCH_SCHEMAS_H_

#include <ATen/record_function.h>

namespace devguard {

struct DataUse {
  struct Argument {
    uint32_t position;
    bool writes;
    bool is_partial;
  };

  const char* name = "";
  // Empty if it touches no data itself, as with a view or an operator that only calls others.
  c10::SmallVector<Argument, 3> arguments;
  bool has_kernel = false;  // A factory may have one without such arguments.
  bool is_copy = false;
  bool draws = false;
  bool is_collective = false;
  int async_position = -1;  // Of `non_blocking` or `async_op`.
};

// Null unless it is an operator of aten or c10d. Another library's may choose its own streams, so
// it counts by the operators that it calls and the kernels that it launches. Thread-safe.
const DataUse* DataUseOf(const at::RecordFunction& call);

}  // namespace devguard

#endif  // DEVGUARD_GUARD_TORCH_SCHEMAS_H_
