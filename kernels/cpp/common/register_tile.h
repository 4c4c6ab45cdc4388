// The register tile of a matrix-vector product: the accumulators of Rows windows by kTileVectors vectors of outputs.
//
// A window consists of kRowRuns x kColumnRuns runs of contiguous inputs, each of kStepsPerRun multiply-add steps. The
// weights are packed in read order.
#pragma once

#include "dot.h"

namespace bk {

template <class L, int Rows, class Windows>
BK_INLINE void accumulate_tile(Windows& windows, const typename L::Weight* w,
                               [[maybe_unused]] const typename L::Accumulator* initial_sums,
                               Vec<typename L::Accumulator> (&results)[Rows][L::kTileVectors]) {
  using Dot = typename L::Dot;
  const typename Dot::Operand* x[Rows];
  Vec<typename L::Accumulator> sums[Rows][L::kTileVectors];
  BK_UNROLL for (int r = 0; r < Rows; ++r) {
    x[r] = windows.next_window();
    BK_UNROLL for (int v = 0; v < L::kTileVectors; ++v) {
      sums[r][v] = Vec<typename L::Accumulator>{};
      if constexpr (L::kHasInitialSums) sums[r][v] = load(initial_sums + v * kLanes);
    }
  }
  for (size_t row_run = 0; row_run < L::kRowRuns; ++row_run) {
    for (size_t column_run = 0; column_run < L::kColumnRuns; ++column_run) {
      const size_t start = row_run * L::kRowRunStep + column_run * L::kColumnRunStep;
      for (size_t step = 0; step < L::kStepsPerRun; step += L::kStepUnroll) {
        BK_UNROLL for (int s = 0; s < L::kStepUnroll; ++s) {
          decltype(Dot::load_weights(w)) weights[L::kTileVectors];
          BK_UNROLL for (int v = 0; v < L::kTileVectors; ++v, w += kLanes * Dot::kWeightsPerStep) {
            weights[v] = Dot::load_weights(w);
          }
          BK_UNROLL for (int r = 0; r < Rows; ++r) {
            const auto inputs = Dot::load_inputs(x[r] + start + (step + s) * Dot::kInputsPerStep);
            BK_UNROLL for (int v = 0; v < L::kTileVectors; ++v) {
              sums[r][v] = Dot::multiply_add(sums[r][v], inputs, weights[v]);
            }
          }
        }
      }
    }
  }
  // The results pass through memory, so that the activation is compiled once and not once per register.
  BK_UNROLL for (int r = 0; r < Rows; ++r) {
    BK_UNROLL for (int v = 0; v < L::kTileVectors; ++v) results[r][v] = Dot::finalize_sum(sums[r][v]);
  }
}

}  // namespace bk
