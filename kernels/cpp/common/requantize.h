// The Requantize activation: a multiply and a shift. bitkiln.ir.activations.Requantize defines the arithmetic.
#pragma once

#include "vector.h"

namespace bk {

// The int64 rows at `parameters_offset` are the bias, the rounding correction, the shift, and the lower and upper
// bounds. The bounds exclude the output's zero point, so that it can be added after narrowing.
template <class Y, CorrectionCondition Condition, int PreShift, class V, class Constants>
BK_INLINE Vec<Y> apply_requantize(V accumulator, Constants constants, size_t multipliers_offset,
                                  size_t parameters_offset, size_t zero_points_offset) {
  const auto load_parameter = [&](int index) { return constants.template load_row<int64_t>(parameters_offset, index); };
  const auto multiplier = convert<int64_t>(constants.template load_row<int32_t>(multipliers_offset));
  const auto y = multiply_and_shift<Condition, PreShift>(convert<int64_t>(accumulator), multiplier, load_parameter(0),
                                                         load_parameter(1), load_parameter(2));
  return convert<Y>(min(max(y, load_parameter(3)), load_parameter(4))) +
         constants.template load_row<Y>(zero_points_offset);
}

}  // namespace bk
