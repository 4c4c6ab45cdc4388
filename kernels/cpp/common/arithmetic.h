// Integer arithmetic that the CPU kernels and the Vitis HLS kernels share. It is C++14, over scalars or vectors.
#pragma once

#include <stdint.h>

#define BK_INLINE inline __attribute__((always_inline))
#define BK_PRAGMA(text) _Pragma(#text)
#if defined(__clang__) || __GNUC__ >= 8
#define BK_UNROLL_BY(count) BK_PRAGMA(GCC unroll count)
#else
#define BK_UNROLL_BY(count)
#endif
#define BK_UNROLL BK_UNROLL_BY(32)

namespace bk {

enum class Binary { add, sub, mul, div, max, min, mask };
enum class CorrectionCondition { never, odd, negative, not_negative };

// Both max and min propagate a NaN in x.
template <class V>
BK_INLINE V max(const V& x, const V& bound) {
  return x < bound ? bound : x;
}

template <class V>
BK_INLINE V min(const V& x, const V& bound) {
  return bound < x ? bound : x;
}

template <Binary Function, class V>
BK_INLINE V combine(const V& a, const V& b) {
  switch (Function) {
    case Binary::add: return a + b;
    case Binary::sub: return a - b;
    case Binary::mul: return a * b;
    case Binary::div: return a / b;
    case Binary::max: return max(a, b);
    case Binary::min: return min(a, b);
    case Binary::mask: break;
  }
  return a != 0 ? b : V{};
}

// Returns the unclamped result of bitkiln.ir.activations.Requantize, which defines the arithmetic. V has 64 bits.
template <CorrectionCondition Condition, int PreShift, class V>
BK_INLINE V multiply_and_shift(const V& x, const V& multiplier, const V& bias, const V& correction, const V& shift) {
  V t = (x >> PreShift) * multiplier + bias;
  if (PreShift > 0) t += ((x & ((int64_t(1) << PreShift) - 1)) * multiplier) >> PreShift;
  if (Condition == CorrectionCondition::odd) t = (t >> shift & 1) != 0 ? t + correction : t;
  if (Condition == CorrectionCondition::negative) t = t < 0 ? t + correction : t;
  if (Condition == CorrectionCondition::not_negative) t = t >= 0 ? t + correction : t;
  return t >> shift;
}

// Returns how many of the 2^Depth - 1 ascending `thresholds` are at most x, by binary search.
template <int Depth, class T, class Threshold>
BK_INLINE unsigned count_reached_thresholds(T x, const Threshold* thresholds) {
  unsigned reached_count = 0;
  BK_UNROLL for (int bit = Depth - 1; bit >= 0; --bit) {
    reached_count += unsigned(x >= thresholds[reached_count + (1 << bit) - 1]) << bit;
  }
  return reached_count;
}

// Interpolates linearly between entry[0] and entry[1] of a table that has one entry per 2^Shift values of `position`.
template <int Shift, class Entry>
BK_INLINE int64_t interpolate_table(const Entry* entry, uint64_t position) {
  if (Shift == 0) return entry[0];
  const int64_t fraction = position & ((int64_t(1) << Shift) - 1);
  return entry[0] + (((int64_t(entry[1]) - entry[0]) * fraction + (int64_t(1) << Shift >> 1)) >> Shift);
}

}  // namespace bk
