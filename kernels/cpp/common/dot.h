// The multiply-add step of a matrix-vector product: the only code that differs between instruction sets.
//
// Each lane computes one output. A step multiplies kInputsPerStep consecutive inputs, which are broadcast to all lanes,
// by as many weights per lane.
#pragma once

#include "vector.h"

namespace bk {

// The base of the dot products that read the padded image without repacking it.
template <class Input, int InputsPerStep>
struct DirectOperands {
  using Operand = Input;
  static constexpr int kInputsPerStep = InputsPerStep, kWeightsPerStep = InputsPerStep;
  static BK_INLINE const Input* prepare_operands(const Input* image, size_t, uint8_t*) { return image; }
  template <class V>
  static BK_INLINE V finalize_sum(V sum) { return sum; }
};

template <class Input, class Weight, class Sum>
struct PortableDot : DirectOperands<Input, 1> {
  static BK_INLINE Vec<Sum> load_inputs(const Input* x) { return splat(Sum(*x)); }
  static BK_INLINE Vec<Sum> load_weights(const Weight* w) { return convert<Sum>(load(w)); }
  static BK_INLINE Vec<Sum> multiply_add(Vec<Sum> sum, Vec<Sum> x, Vec<Sum> w) {
#ifdef __clang__
#pragma clang fp contract(fast)
#endif
    return sum + x * w;
  }
};

// The base of the dot products that pack several inputs, or weights, into each 32-bit lane.
template <class Input, class Weight>
struct PackedOperands : DirectOperands<Input, 4 / sizeof(Input)> {
  static BK_INLINE Vec<int32_t> load_inputs(const Input* x) {
    int32_t packed;
    __builtin_memcpy(&packed, x, 4);
    return splat(packed);
  }
  static BK_INLINE Vec<int32_t> load_weights(const Weight* w) {
    return Vec<int32_t>(load<Weight, kLanes * 4 / sizeof(Input)>(w));
  }
};

template <class Input, class Weight, class Sum>
struct PackedDot;

// These use inline assembly, because the intrinsics header takes longer to compile than an entire layer.
#define BK_PACKED_DOT(Input, Weight, ...)                                                  \
  template <>                                                                              \
  struct PackedDot<Input, Weight, int32_t> : PackedOperands<Input, Weight> {               \
    static BK_INLINE Vec<int32_t> multiply_add(Vec<int32_t> sum, Vec<int32_t> x, Vec<int32_t> w) { \
      __VA_ARGS__;                                                                         \
      return sum;                                                                          \
    }                                                                                      \
  }

#if defined(__AVX512VNNI__)
BK_PACKED_DOT(uint8_t, int8_t, asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w)));
BK_PACKED_DOT(int16_t, int16_t, asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w)));
#elif defined(__AVX2__)
BK_INLINE Vec<int32_t> multiply_add_pairs(Vec<int32_t> x, Vec<int32_t> w) {
  asm("vpmaddwd %2, %1, %0" : "=x"(x) : "x"(x), "x"(w));
  return x;
}
// vpmaddubsw saturates at 16 bits, so the code generator selects this only if a sum of two products fits in int16.
BK_PACKED_DOT(uint8_t, int8_t, asm("vpmaddubsw %2, %1, %0" : "=x"(x) : "x"(x), "x"(w));
              sum += multiply_add_pairs(x, splat<int32_t>(0x00010001)));
BK_PACKED_DOT(int16_t, int16_t, sum += multiply_add_pairs(x, w));

// For final sums that fit in int16: one multiply instruction per step instead of two. Each 16-bit half of a lane
// accumulates separately, and may wrap around.
template <class Input, class Weight, class Sum>
struct Int16SumDot : PackedOperands<Input, Weight> {
  static BK_INLINE Vec<int32_t> multiply_add(Vec<int32_t> sum, Vec<int32_t> x, Vec<int32_t> w) {
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=x"(x) : "x"(x), "x"(w));
    return sum;
  }
  static BK_INLINE Vec<int32_t> finalize_sum(Vec<int32_t> sum) {
    return Vec<int32_t>(Vec<uint32_t>(sum) + (Vec<uint32_t>(sum) << 16)) >> 16;
  }
};
#elif defined(__ARM_FEATURE_DOTPROD)
BK_PACKED_DOT(int8_t, int8_t, asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(w)));
#endif

}  // namespace bk
