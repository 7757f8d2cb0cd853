#include "guard/asserts/checked_calls.h"

namespace devguard {
namespace {

// tests/python/assert_sweep.py holds each row against a real GPU.
constexpr CheckedCall kCheckedCalls[] = {
    {"embedding", CheckedCall::kEmbedding},
    {"embedding_renorm_", CheckedCall::kEmbedding, CheckedCall::kWrap},
    {"embedding_bag", CheckedCall::kEmbeddingBag},
    {"cross_entropy_loss", CheckedCall::kClassLoss, CheckedCall::kAssert, 4},
    {"nll_loss_nd", CheckedCall::kClassLoss, CheckedCall::kAssert, 4},
    {"multi_margin_loss", CheckedCall::kClassLoss},
    {"one_hot", CheckedCall::kOneHot},
    {"gather", CheckedCall::kElementwise},
    // With deterministic algorithms, these go through index_put_.
    {"scatter", CheckedCall::kElementwise, CheckedCall::kWrapIfDeterministic},
    {"scatter_", CheckedCall::kElementwise, CheckedCall::kWrapIfDeterministic},
    {"scatter_add", CheckedCall::kElementwise, CheckedCall::kWrapIfDeterministic},
    {"scatter_add_", CheckedCall::kElementwise, CheckedCall::kWrapIfDeterministic},
    {"scatter_reduce", CheckedCall::kElementwise, CheckedCall::kWrapIfDeterministic},
    {"scatter_reduce_", CheckedCall::kElementwise, CheckedCall::kWrapIfDeterministic},
    {"index_add", CheckedCall::kSlices, CheckedCall::kWrapIfDeterministic},
    {"index_add_", CheckedCall::kSlices, CheckedCall::kWrapIfDeterministic},
    {"index_copy", CheckedCall::kSlices, CheckedCall::kWrapIfDeterministic},
    {"index_copy_", CheckedCall::kSlices, CheckedCall::kWrapIfDeterministic},
    {"index_reduce", CheckedCall::kSlices},
    {"index_reduce_", CheckedCall::kSlices},
    {"index_select", CheckedCall::kSlices},
    {"index_fill", CheckedCall::kSlices, CheckedCall::kWrap},
    {"index_fill_", CheckedCall::kSlices, CheckedCall::kWrap},
    {"take", CheckedCall::kFlat, CheckedCall::kWrap},
    {"put", CheckedCall::kFlat, CheckedCall::kWrap},
    {"put_", CheckedCall::kFlat, CheckedCall::kWrap},
    {"max_unpool2d", CheckedCall::kUnpool},
    {"max_unpool3d", CheckedCall::kUnpool},
    {"__getitem__", CheckedCall::kSubscript, CheckedCall::kWrap},
    {"__setitem__", CheckedCall::kSubscript, CheckedCall::kWrap},
    {"index_put", CheckedCall::kSubscript, CheckedCall::kWrap},
    {"index_put_", CheckedCall::kSubscript, CheckedCall::kWrap},
    {"binary_cross_entropy", CheckedCall::kBinaryLoss},
    {"bernoulli", CheckedCall::kProbability},
    {"multinomial", CheckedCall::kWeights},
};

}  // namespace

[[gnu::hot]] Bounds CheckedCall::IndexBounds(int64_t size) const {
  return {static_cast<double>(negatives == kWrap ? -size : 0), static_cast<double>(size - 1)};
}

[[gnu::hot]] absl::Span<const CheckedCall> CheckedCalls() { return kCheckedCalls; }

}  // namespace devguard
