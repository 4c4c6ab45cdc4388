// Pairs of int16 values in a 32-bit word, the operand format of the DSP instructions of Cortex-M4 and M7.
#pragma once

#include "vector.h"

namespace bk {

BK_INLINE int32_t get_low_half(int32_t word) { return int16_t(word); }
BK_INLINE int32_t get_high_half(int32_t word) { return word >> 16; }
BK_INLINE int32_t pack_halves(int32_t low, int32_t high) { return int32_t(uint32_t(high) << 16 | uint16_t(low)); }

// Returns bytes First and First + 2 of `word`, sign-extended to a pair of int16.
template <int First>
BK_INLINE int32_t widen_alternate_bytes(int32_t word) {
#ifdef __ARM_FEATURE_DSP
  int32_t pair;
  asm("sxtb16 %0, %1, ror %2" : "=r"(pair) : "r"(word), "i"(8 * First));
  return pair;
#else
  return pack_halves(int8_t(word >> 8 * First), int8_t(word >> (8 * First + 16)));
#endif
}

// Returns `sum` plus the dot product of the int16 pairs x and w, modulo 2^32.
BK_INLINE int32_t add_products(int32_t sum, int32_t x, int32_t w) {
#ifdef __ARM_FEATURE_DSP
  asm("smlad %0, %1, %2, %3" : "=r"(sum) : "r"(x), "r"(w), "r"(sum));
  return sum;
#else
  return int32_t(uint32_t(sum) + uint32_t(get_low_half(x) * get_low_half(w)) +
                 uint32_t(get_high_half(x) * get_high_half(w)));
#endif
}

}  // namespace bk
