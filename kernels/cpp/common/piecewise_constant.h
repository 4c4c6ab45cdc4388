// The PiecewiseConstant activation: a binary search among a channel's 2^Depth - 1 thresholds selects one of its values.
#pragma once

#include "vector.h"

namespace bk {

template <class T, class Value, int Depth, class Constants>
BK_INLINE Vec<int32_t> apply_piecewise_constant(Vec<T> x, Constants constants, size_t thresholds_offset,
                                                size_t values_offset) {
  Vec<int32_t> y;
  for (int lane = 0; lane < kLanes; ++lane) {
    const size_t row = constants.get_channel(lane);
    const T* thresholds = get_pointer<T>(constants.data, thresholds_offset) + row * ((1 << Depth) - 1);
    y[lane] = get_pointer<Value>(constants.data,
                                 values_offset)[(row << Depth) + count_reached_thresholds<Depth>(x[lane], thresholds)];
  }
  return y;
}

}  // namespace bk
