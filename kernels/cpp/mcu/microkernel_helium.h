// The int8 microkernel of im2col_gemm.h for Cortex-M55. A pass computes 3 windows by 2 outputs, or 1 by 4. A step
// consumes 16 inputs of each window, and 16 weights of each output.
#pragma once

#include "vector.h"

namespace bk {

template <bool IsFirst>
BK_INLINE int32_t accumulate_dot16(int32_t sum, Vec<int8_t, 16> x, Vec<int8_t, 16> w) {
#ifdef __ARM_FEATURE_MVE
  if constexpr (IsFirst) {
    asm volatile("vmlav.s8 %0, %q1, %q2" : "=Te"(sum) : "w"(x), "w"(w));
  } else {
    asm volatile("vmlava.s8 %0, %q1, %q2" : "+Te"(sum) : "w"(x), "w"(w));
  }
#else
  for (int i = 0; i < 16; ++i) sum += x[i] * w[i];
#endif
  return sum;
}

template <int Rows, int StepCount, int OutputCount, int Pitch>
static __attribute__((noinline)) void accumulate_helium_tiles(const int8_t* x0, const int8_t* x1, const int8_t* x2,
                                                              const int8_t* w, int32_t* destination) {
  constexpr int kOutputsPerPass = Rows == 3 ? 2 : 4;
  for (const int32_t* end = destination + OutputCount; destination != end; destination += kOutputsPerPass) {
    const int8_t* x[3] = {x0, x1, x2};
    int32_t sums[Rows][kOutputsPerPass] = {};
    const auto accumulate_step = [&](int offset, auto is_first) BK_INLINE_LAMBDA {
      Vec<int8_t, 16> weights[kOutputsPerPass];
      BK_UNROLL for (int i = 0; i < kOutputsPerPass; ++i, w += 16) weights[i] = load<int8_t, 16>(w);
      BK_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto inputs = load<int8_t, 16>(x[r] + offset);
        BK_UNROLL for (int i = 0; i < kOutputsPerPass; ++i) {
          sums[r][i] = accumulate_dot16<is_first() != 0>(sums[r][i], inputs, weights[i]);
        }
      }
      // Without this barrier the compiler hoists all input loads out of the loop, and spills them to the stack.
      asm volatile("" : "+r"(w) : : "memory");
    };
    accumulate_step(0, IntConstant<1>{});
    BK_UNROLL_BY(8) for (int offset = 16; offset < 16 * StepCount; offset += 16) {
      accumulate_step(offset, IntConstant<0>{});
    }
    BK_UNROLL for (int r = 0; r < Rows; ++r) {
      BK_UNROLL for (int i = 0; i < kOutputsPerPass; ++i) destination[r * Pitch + i] = sums[r][i];
    }
  }
}

template <class L>
class HeliumMicrokernel {
 public:
  BK_INLINE HeliumMicrokernel(const typename L::Input0* const* windows, uint8_t* scratch)
      : windows_(windows), sums_(reinterpret_cast<int32_t*>(scratch + L::kSumsOffset)) {}

  template <int TileCount>
  BK_INLINE void accumulate_tiles(const int8_t* weights) {
    const auto get_window = [&](int r) { return reinterpret_cast<const int8_t*>(windows_[r % L::kTileRows]); };
    accumulate_helium_tiles<L::kTileRows, L::kStepCount, TileCount * L::kTileOutputs, L::kBlockOutputs>(
        get_window(0), get_window(1), get_window(2), weights, sums_);
  }

  BK_INLINE Vec<int32_t> get_result(int tile, int row, int) const {
    return load(sums_ + row * L::kBlockOutputs + tile * L::kTileOutputs);
  }

 private:
  const typename L::Input0* const* windows_;
  int32_t* sums_;
};

}  // namespace bk
