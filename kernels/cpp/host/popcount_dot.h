// Dot products of inputs with two or three levels and ternary weights, by population count over 32 inputs per word.
//
// Bit plane p has a 1 for each input above level p. A weight of 1 counts an input's bits, and a weight of -1 counts
// their complements. That equals the product up to a constant, which the initial sums cancel.
#pragma once

#include "vector.h"

namespace bk {

template <class Input, int InputMin, int PlaneCount>
struct PopcountDot {
  using Operand = uint32_t;
  static constexpr int kInputsPerStep = PlaneCount, kWeightsPerStep = 2;
  struct Inputs {
    Vec<uint32_t> planes[PlaneCount];
  };
  struct Weights {
    Vec<uint32_t> negative, nonzero;
  };

  static BK_INLINE const uint32_t* prepare_operands(const Input* image, size_t length, uint8_t* scratch) {
    uint32_t* words = reinterpret_cast<uint32_t*>(scratch);
    for (size_t i = 0; i < length; i += 32) {
      const auto x = load<Input, 32>(image + i);
      BK_UNROLL for (int p = 0; p < PlaneCount; ++p) {
        typedef bool Bits __attribute__((ext_vector_type(32)));
        *words++ = __builtin_bit_cast(uint32_t, __builtin_convertvector(x > Input(InputMin + p), Bits));
      }
    }
    return reinterpret_cast<const uint32_t*>(scratch);
  }

  static BK_INLINE Inputs load_inputs(const uint32_t* x) {
    Inputs operands;
    BK_UNROLL for (int p = 0; p < PlaneCount; ++p) operands.planes[p] = splat(x[p]);
    return operands;
  }

  static BK_INLINE Weights load_weights(const uint32_t* w) { return {load(w), load(w + kLanes)}; }

  static BK_INLINE Vec<int32_t> multiply_add(Vec<int32_t> sum, Inputs x, Weights w) {
    BK_UNROLL for (int p = 0; p < PlaneCount; ++p) {
      sum += Vec<int32_t>(__builtin_elementwise_popcount((x.planes[p] ^ w.negative) & w.nonzero));
    }
    return sum;
  }

  static BK_INLINE Vec<int32_t> finalize_sum(Vec<int32_t> sum) { return sum; }
};

}  // namespace bk
