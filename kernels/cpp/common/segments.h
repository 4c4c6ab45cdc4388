// The Segments activation: a binary search selects one of a channel's 2^Depth linear segments.
// bitkiln.ir.activations.Segments defines the arithmetic.
#pragma once

#include "vector.h"

namespace bk {

template <class Y, class T, int Depth, int Shift, class Constants>
BK_INLINE Vec<Y> apply_segments(Vec<T> x, Constants constants, size_t thresholds_offset, size_t coefficients_offset) {
  Vec<Y> y{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const size_t row = constants.get_channel(lane);
    const T* thresholds = get_pointer<T>(constants.data, thresholds_offset) + row * ((1 << Depth) - 1);
    const uint64_t* coefficients = get_pointer<uint64_t>(constants.data, coefficients_offset) +
                                   2 * ((row << Depth) + count_reached_thresholds<Depth>(x[lane], thresholds));
    y[lane] = int64_t(coefficients[0] * uint64_t(x[lane]) + coefficients[1]) >> Shift;  // unsigned: terms may wrap
  }
  return y;
}

}  // namespace bk
