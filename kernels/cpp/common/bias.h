// The Bias activation: appends Shift fractional bits to an accumulator, and adds a per-channel bias.
// bitkiln.ir.activations.Bias defines the arithmetic.
#pragma once

#include "vector.h"

namespace bk {

template <class Y, int Shift, class V, class Constants>
BK_INLINE Vec<Y> apply_bias(V x, Constants constants, size_t biases_offset) {
  return convert<Y>(x) * (Y(1) << Shift) + constants.template load_row<Y>(biases_offset);
}

}  // namespace bk
