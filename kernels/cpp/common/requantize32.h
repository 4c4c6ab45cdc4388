// Requantization to int8 with TFLite's rounding, in 32-bit operations. bitkiln.ir.activations.Requantize32 defines the
// arithmetic.
#pragma once

#include "vector.h"

namespace bk {

// Returns (x * multiplier + 2^30) >> 31. With one lane, `stored_multiplier` is 2 * multiplier - 2^32.
BK_INLINE Vec<int32_t> multiply_high(Vec<int32_t> x, Vec<int32_t> stored_multiplier) {
#if BK_LANES == 1 && defined(__ARM_FEATURE_DSP)
  int32_t product;
  asm("smmlar %0, %1, %2, %1" : "=r"(product) : "r"(x[0]), "r"(stored_multiplier[0]));
  return splat(product);
#elif BK_LANES == 1
  return splat(int32_t((int64_t(x[0]) * stored_multiplier[0] + (int64_t(1) << 31)) >> 32) + x[0]);
#elif defined(__ARM_FEATURE_MVE)
  asm("vqrdmulh.s32 %q0, %q1, %q2" : "=w"(x) : "w"(x), "w"(stored_multiplier));
  return x;
#else
  return convert<int32_t>((convert<int64_t>(x) * convert<int64_t>(stored_multiplier) + (1 << 30)) >> 31);
#endif
}

// The rows at `parameters_offset` are the bias, the multiplier and the shift. With one lane they are interleaved by
// channel.
template <bool HasRelu, bool HasClamp, class Constants>
BK_INLINE Vec<int32_t> apply_requantize32(Vec<int32_t> x, Constants constants, size_t parameters_offset,
                                          size_t limits_offset) {
  const auto load_parameter = [&](int index) BK_INLINE_LAMBDA {
    if constexpr (kLanes == 1) {
      return load(get_pointer<int32_t>(constants.data, parameters_offset) + 3 * constants.first_channel + index);
    }
    return constants.template load_row<int32_t>(parameters_offset, index);
  };
  const auto load_limit = [&](int index) BK_INLINE_LAMBDA {
    return constants.template load_scalar<int32_t>(limits_offset + 4 * index);
  };
  Vec<int32_t> high = multiply_high(x + load_parameter(0), load_parameter(1));
  if constexpr (!HasRelu) high += high >> 31;
  const Vec<int32_t> doubled = (high >> load_parameter(2)) + load_limit(0);
#if BK_LANES == 1 && defined(__ARM_FEATURE_SAT)
  if constexpr (!HasClamp) {
    int32_t y;
    asm("ssat %0, #8, %1, asr #1" : "=r"(y) : "r"(doubled[0]));
    return splat(y);
  }
#endif
  return min(max(doubled >> 1, HasClamp ? load_limit(1) : splat<int32_t>(-128)),
             HasClamp ? load_limit(2) : splat<int32_t>(127));
}

}  // namespace bk
