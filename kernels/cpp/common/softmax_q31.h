// TFLite's softmax from int8 to int8, over each row of kAxisLength elements. bitkiln.ir.q31 defines the arithmetic.
#pragma once

#include "vector.h"

namespace bk {

BK_INLINE int32_t multiply_q31(int32_t a, int32_t b) { return int32_t((int64_t(a) * b + (1 << 30)) >> 31); }

// Returns x / 2^bits, rounded half up, for `bits` from 1 to 63.
BK_INLINE uint32_t shift_right_rounded(uint32_t x, int bits) { return bits > 32 ? 0 : ((x >> (bits - 1)) + 1) >> 1; }

template <class L>
BK_INLINE int run_softmax_q31(const void* const* inputs, void* output, const uint8_t* data, uint8_t*,
                              int sample_count) {
  constexpr int kSumIntegerBits = 12;
  const int32_t* exp_table = get_pointer<int32_t>(data, L::kExpTableOffset);
  const auto* x = static_cast<const int8_t*>(inputs[0]);
  auto* y = static_cast<int8_t*>(output);
  for (size_t row = 0; row < L::kOutputSize / L::kAxisLength * size_t(sample_count);
       ++row, x += L::kAxisLength, y += L::kAxisLength) {
    int max_value = x[0];
    for (int i = 1; i < L::kAxisLength; ++i) max_value = max<int>(x[i], max_value);
    uint32_t sum = 0;
    for (int i = 0; i < L::kAxisLength; ++i) sum += shift_right_rounded(exp_table[max_value - x[i]], kSumIntegerBits);
    const int sum_bit_length = 32 - __builtin_clz(sum);
    const int32_t denominator = sum << (31 - sum_bit_length);
    int32_t reciprocal = 1515870810 + multiply_q31(denominator, -1010580540);
    for (int iteration = 0; iteration < 3; ++iteration) {
      reciprocal += 4 * multiply_q31(reciprocal, (1 << 29) - multiply_q31(denominator, reciprocal));
    }
    const int32_t factor = reciprocal < 1 << 30 ? 2 * reciprocal : INT32_MAX;
    for (int i = 0; i < L::kAxisLength; ++i) {
      y[i] = int8_t(min<int>(shift_right_rounded(multiply_q31(factor, exp_table[max_value - x[i]]),
                                                 sum_bit_length + kSumIntegerBits - 9),
                             255) -
                    128);
    }
  }
  return 0;
}

}  // namespace bk
