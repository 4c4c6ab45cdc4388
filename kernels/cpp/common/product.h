// Product: a batched matrix product of [kBatchCount, kRows, kReductionSize] and [kBatchCount, kReductionSize,
// kColumns].
#pragma once

#include "epilogue.h"

namespace bk {

template <class L>
BK_INLINE int run_product(const void* const* inputs, void* output, const uint8_t* data, uint8_t*, int sample_count) {
  using Accumulator = typename L::Accumulator;
  Epilogue<L> epilogue(output);
  typename Epilogue<L>::Constants constants{data, 0};
  for (size_t row = 0; row < size_t(sample_count) * L::kBatchCount * L::kRows; ++row, constants.advance(L::kColumns)) {
    const auto* left = static_cast<const typename L::Input0*>(inputs[0]) + row * L::kReductionSize;
    const auto* right =
        static_cast<const typename L::Input1*>(inputs[1]) + row / L::kRows * L::kReductionSize * L::kColumns;
    epilogue.template write_run<L::kColumns>(row * L::kColumns, constants, [&](size_t column, auto) {
      constexpr int kSumCount = L::kReductionSize % 4 ? 1 : 4;  // independent sums hide add latency
      Vec<Accumulator> sums[4] = {};
      for (size_t k = 0; k < L::kReductionSize; k += kSumCount) {
        BK_UNROLL for (int s = 0; s < kSumCount; ++s) {
          sums[s] += Accumulator(left[k + s]) * convert<Accumulator>(load(right + (k + s) * L::kColumns + column));
        }
      }
      return kSumCount == 1 ? sums[0] : (sums[0] + sums[1]) + (sums[2] + sums[3]);
    });
  }
  return epilogue.has_saturated();
}

}  // namespace bk
