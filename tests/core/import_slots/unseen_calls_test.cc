#include "guard/import_slots/unseen_calls.h"

#include <gtest/gtest.h>

namespace devguard {
namespace {

TEST(MattersToLedger, CallsThatCopyWaitOrOrderWorkDo) {
  for (const char* function :
       {"cudaMemcpyAsync", "cudaMemset", "cuMemsetD2D8_v2_ptds", "cuMemFree_v2", "cuArrayDestroy",
        "cudaEventRecordWithFlags", "cuGreenCtxWaitEvent", "cuStreamBatchMemOp_v2",
        "cuStreamCreate", "cudaStreamEndCapture", "cuMemAllocManaged"})
    EXPECT_TRUE(MattersToLedger(function)) << function;
}

TEST(MattersToLedger, CallsThatOnlyQueueOrAskDoNot) {
  for (const char* function : {"cudaMemsetAsync_ptsz", "cuMemsetD32Async", "cudaFreeAsync",
                               "cuLaunchKernel", "cudaGetDevice", "Memset"})
    EXPECT_FALSE(MattersToLedger(function)) << function;
}

}  // namespace
}  // namespace devguard
