// Elementwise functions in float32. Each has the name of its Python counterpart in bitkiln.ir.functions, and performs
// the same operations in the same order, so that all engines give identical bits. Compile without floating-point
// contraction.
#pragma once

#include "vector.h"

namespace bk::fn {

using Floats = Vec<float>;
using Ints = Vec<int32_t>;

BK_INLINE Floats splat_float(float value) { return splat(value); }
BK_INLINE Floats abs(Floats x) { return Floats(Ints(x) & INT32_MAX); }
BK_INLINE Floats copy_sign(Floats magnitude, Floats sign_source) {
  return Floats(Ints(abs(magnitude)) | (Ints(sign_source) & INT32_MIN));
}

#if defined(__clang__) && (defined(__AVX2__) || defined(__aarch64__))
BK_INLINE Floats round_even(Floats x) { return __builtin_elementwise_roundeven(x); }
BK_INLINE Floats round_floor(Floats x) { return __builtin_elementwise_floor(x); }
#else
BK_INLINE Floats round_even(Floats x) {
  constexpr float kIntegralBound = 0x1p23f;  // floats of at least this magnitude are integers
  return abs(x) < kIntegralBound ? copy_sign(abs(x) + kIntegralBound - kIntegralBound, x) : x;
}
BK_INLINE Floats round_floor(Floats x) {
  const Floats nearest = round_even(x);
  return nearest > x ? nearest - 1.0f : nearest;
}
#endif
BK_INLINE Floats round_ceil(Floats x) { return -round_floor(-x); }
BK_INLINE Floats round_down(Floats x) { return copy_sign(round_floor(abs(x)), x); }
BK_INLINE Floats round_up(Floats x) { return copy_sign(round_ceil(abs(x)), x); }
BK_INLINE Floats round_half_up(Floats x) { return copy_sign(round_floor(abs(x) + 0.5f), x); }
BK_INLINE Floats round_nearest_up(Floats x) {
  const Floats integral = round_down(x);
  return abs(x - integral) >= 0.5f ? integral + copy_sign(splat_float(1), x) : integral;
}
BK_INLINE Floats round_half_down(Floats x) { return copy_sign(round_ceil(abs(x) - 0.5f), x); }

BK_INLINE Floats add(Floats x, Floats y) { return x + y; }
BK_INLINE Floats mul(Floats x, Floats y) { return x * y; }
BK_INLINE Floats div(Floats x, Floats y) { return x / y; }
using bk::max;
using bk::min;
BK_INLINE Floats step(Floats x) { return x >= 0.0f ? splat_float(1) : splat_float(0); }
BK_INLINE Floats sign(Floats x) { return x > 0.0f ? splat_float(1) : x < 0.0f ? splat_float(-1) : x; }
BK_INLINE Floats square(Floats x) { return x * x; }
BK_INLINE Floats cube(Floats x) { return x * x * x; }
BK_INLINE Floats reciprocal(Floats x) { return 1.0f / x; }
BK_INLINE Floats leaky_relu(Floats x, Floats slope) { return x < 0.0f ? x * slope : x; }
BK_INLINE Floats prelu(Floats x, Floats slope) { return leaky_relu(x, slope); }
BK_INLINE Floats thresholded_relu(Floats x, Floats alpha) { return x > alpha ? x : splat_float(0); }
BK_INLINE Floats hard_swish(Floats x) { return x * min(max(x / 6.0f + 0.5f, splat_float(0)), splat_float(1)); }
BK_INLINE Floats softsign(Floats x) { return x / (1.0f + abs(x)); }

BK_INLINE Floats sqrt(Floats x) {
#ifdef __clang__
  return __builtin_elementwise_sqrt(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// Returns how many of the channel's Count thresholds are at most x.
template <int Count, class Constants>
BK_INLINE Floats count(Floats x, Constants constants, size_t thresholds_offset) {
  Floats reached_count{};
  for (int k = 0; k < Count; ++k) {
    reached_count =
        x >= constants.template load_row<float>(thresholds_offset, k) ? reached_count + 1.0f : reached_count;
  }
  return reached_count;
}

// Horner's method. The coefficients are in order of descending degree.
template <class... Rest>
BK_INLINE Floats evaluate_polynomial(Floats x, double leading, Rest... rest) {
  Floats total = splat_float(float(leading));
  ((total = total * x + float(rest)), ...);
  return total;
}

constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

BK_INLINE Floats exp(Floats x) {
  x = min(max(x, splat_float(-104)), splat_float(89));
  const Floats n = round_even(x * 1.44269504f);
  const Floats reduced = x - n * kLn2High - n * kLn2Low;
  const Floats series = evaluate_polynomial(reduced, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1, 1);
  // 2^n is applied as two factors, because it may overflow float32 even if the result does not.
  const Ints integral = convert<int32_t>(n == n ? n : splat_float(0)), half = integral >> 1;
  return series * Floats((half + 127) << 23) * Floats((integral - half + 127) << 23);
}

BK_INLINE Floats log(Floats x) {
  const auto is_subnormal = x < 0x1p-126f;
  const Ints bits = Ints(abs(is_subnormal ? x * 0x1p24f : x));
  const Ints exponent = (bits - 0x3F3504F3) >> 23;
  const Floats mantissa = Floats(bits - exponent * (1 << 23));
  const Floats n = convert<float>(is_subnormal ? exponent - 24 : exponent);
  const Floats s = (mantissa - 1.0f) / (mantissa + 1.0f);
  const Floats result =
      n * kLn2High + (s * evaluate_polynomial(s * s, 2. / 9, 2. / 7, 2. / 5, 2. / 3, 2) + n * kLn2Low);
  const Floats special_case = x == 0.0f  ? splat_float(-__builtin_inff())
                              : x < 0.0f ? splat_float(__builtin_nanf(""))
                                         : x;
  return ((x > 0.0f) & (x < __builtin_inff())) ? result : special_case;
}

BK_INLINE Floats tanh(Floats x) {
  const Floats series = x * evaluate_polynomial(x * x, 62. / 2835, -17. / 315, 2. / 15, -1. / 3, 1);
  return abs(x) < 0.3f ? series : copy_sign(1.0f - 2.0f / (exp(2.0f * abs(x)) + 1.0f), x);
}

BK_INLINE Floats erf(Floats x) {
  const Floats series =
      x * evaluate_polynomial(x * x, 1. / 9360, -1. / 1320, 1. / 216, -1. / 42, 1. / 10, -1. / 3, 1) * 1.12837917f;
  const Floats t = 1.0f / (1.0f + 0.3275911f * abs(x));
  const Floats tail =
      t * evaluate_polynomial(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592) * exp(-(x * x));
  return abs(x) < 0.5f ? series : copy_sign(1.0f - tail, x);
}

BK_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
BK_INLINE Floats softplus(Floats x) { return max(x, splat_float(0)) + log(1.0f + exp(-abs(x))); }
BK_INLINE Floats elu(Floats x, Floats alpha) { return x < 0.0f ? alpha * (exp(x) - 1.0f) : x; }
BK_INLINE Floats swish(Floats x) { return x * sigmoid(x); }
BK_INLINE Floats mish(Floats x) { return x * tanh(softplus(x)); }
BK_INLINE Floats gelu(Floats x) { return 0.5f * x * (1.0f + erf(x * 0.7071067811865476f)); }
BK_INLINE Floats gelu_tanh(Floats x) {
  return 0.5f * x * (1.0f + tanh(0.7978845608028654f * (x + 0.044715f * (x * x * x))));
}

// Converts integral floats to integers, clamped to [Min, Max]. NaN becomes Min.
template <class T, int64_t Min, int64_t Max>
BK_INLINE Vec<T> to_integers(Floats x) {
  constexpr bool kHasExactBounds = -Min <= 1 << 24 && Max <= 1 << 24;
  // A bound that float32 rounds inward would hide a saturation, so such bounds are applied after the conversion.
  const Floats lower_bound = splat_float(float(kHasExactBounds ? Min : -(int64_t(1) << 62)));
  const Floats upper_bound = splat_float(float(kHasExactBounds ? Max : int64_t(1) << 62));
  const Floats clamped = min(x > lower_bound ? x : lower_bound, upper_bound);
  if constexpr (kHasExactBounds) {
    return convert<T>(convert<int32_t>(clamped));
  } else {
    const Vec<int64_t> y = convert<int64_t>(clamped);
    return convert<T>(min(max(y, splat<int64_t>(Min)), splat<int64_t>(Max)));
  }
}

}  // namespace bk::fn
