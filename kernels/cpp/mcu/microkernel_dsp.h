// The int8 microkernel of im2col_gemm.h for Cortex-M4 and M7. A tile is 3 windows by 2 outputs, or 1 by 4.
//
// A step consumes four inputs of each window, which are widened to int16 once for all outputs: first the even inputs of
// all windows, then the odd ones. A word of weights multiplies one pair of inputs, and each of its halves holds one
// byte for each of two outputs.
//
// If no weight is -128 (IsFused), a half encodes 256 * b + a. Multiplying by it without unpacking accumulates 256 * B +
// A, where A and B are the two outputs' sums, so only `a` must be unpacked. That leaves 24 bits for B, so a long window
// is accumulated in kChunkCount chunks.
#pragma once

#include "simd16.h"

namespace bk {

// Returns an unroll factor that amortizes the loop overhead, and minimizes the code size of the loop plus the peeled
// steps, so that it fits in a flash cache.
constexpr int choose_unroll_factor(int step_count) {
  int best = 10;
  for (int factor = 11; factor <= 16; ++factor) {
    best = factor + step_count % factor <= best + step_count % best ? factor : best;
  }
  return best;
}

// For each of TileCount tiles, stores in `sums` the sums of the low weight bytes, then those of the high bytes.
template <int Rows, int StepCount, bool IsFused, int TileCount>
static __attribute__((noinline)) void accumulate_dsp_tiles(const int32_t* x, const int32_t* w, int32_t* sums) {
#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__)
  // The loop needs 13 registers, more than a compiler allocates to inline assembly, so it saves them itself. It never
  // writes r9, which interrupt handlers may rely on under -ffixed-r9. The stack holds the address of the next sums, the
  // end of the sums, and the end of the inputs.
  constexpr int kUnrollFactor = choose_unroll_factor(StepCount - 1);
  constexpr int kIterations = StepCount > 16 ? (StepCount - 1) / kUnrollFactor : 0, kInputBytes = StepCount * Rows * 8;
  register const int32_t* r0 asm("r0") = x;
  register const int32_t* r1 asm("r1") = w;
  register int32_t* r2 asm("r2") = sums;
  register int32_t* r3 asm("r3") = sums + TileCount * (Rows == 3 ? 6 : 4);
  asm volatile(
      ".macro bk_mac first, sum, x, w\n"
      "  .if \\first\n smuad \\sum, \\x, \\w\n .else\n smlad \\sum, \\x, \\w, \\sum\n .endif\n"
      ".endm\n"
      ".macro bk_unpack w\n"
      "  sxtb16 lr, \\w\n"
      "  .if !%c[fused]\n sxtb16 \\w, \\w, ror #8\n .endif\n"
      ".endm\n"
      ".macro bk_mac_rows first, a, b, c, w\n"
      "  bk_mac \\first, \\a, r10, \\w\n bk_mac \\first, \\b, r11, \\w\n bk_mac \\first, \\c, r12, \\w\n"
      ".endm\n"
      // A fused word is unpacked in place after its first use, which leaves lr free for the step's second word.
      ".macro bk_step_3x2 first, w\n"
      "  ldm r0!, {r10, r11, r12}\n"
      "  .if %c[fused]\n"
      "    bk_mac_rows \\first, r5, r6, r7, \\w\n sxtb16 \\w, \\w\n bk_mac_rows \\first, r2, r3, r4, \\w\n"
      "  .else\n"
      "    ldr r8, [r1], #4\n bk_unpack r8\n bk_mac_rows \\first, r2, r3, r4, lr\n bk_mac_rows \\first, r5, r6, r7, "
      "r8\n"
      "  .endif\n"
      ".endm\n"
      ".macro bk_step_1x4 first, low, high, x, w\n"
      "  bk_unpack \\w\n bk_mac \\first, \\low, \\x, lr\n bk_mac \\first, \\high, \\x, \\w\n"
      ".endm\n"
      ".macro bk_step first\n"
      "  .if %c[rows] == 3\n"
      "    .if %c[fused]\n ldm r1!, {r8, lr}\n .endif\n"
      "    bk_step_3x2 \\first, r8\n bk_step_3x2 0, lr\n"
      "  .else\n"
      "    ldm r1!, {r6, r7, r8, r10}\n ldm r0!, {r11, r12}\n"
      "    bk_step_1x4 \\first, r2, r4, r11, r6\n bk_step_1x4 \\first, r3, r5, r11, r7\n"
      "    bk_step_1x4 0, r2, r4, r12, r8\n bk_step_1x4 0, r3, r5, r12, r10\n"
      "  .endif\n"
      ".endm\n"
      "  push {r4-r8, r10, r11, lr}\n"
      "  addw r4, r0, #%c[bytes]\n"
      "  push {r2, r3, r4}\n"
      "1:\n"
      "  bk_step 1\n"
      "  .rept %c[peeled_steps]\n bk_step 0\n .endr\n"
      "  .if %c[iterations]\n"
      "2:\n"
      "    .rept %c[unroll_factor]\n bk_step 0\n .endr\n"
      "    ldr lr, [sp, #8]\n cmp r0, lr\n bne 2b\n"
      "  .endif\n"
      "  ldrd r8, r10, [sp]\n"
      "  .if %c[rows] == 3\n stm r8!, {r2-r7}\n .else\n stm r8!, {r2-r5}\n .endif\n"
      "  str r8, [sp]\n"
      "  subw r0, r0, #%c[bytes]\n"
      "  cmp r8, r10\n"
      "  bne 1b\n"
      "  pop {r1-r8, r10, r11, lr}\n"
      ".purgem bk_mac\n .purgem bk_unpack\n .purgem bk_mac_rows\n .purgem bk_step_3x2\n .purgem bk_step_1x4\n .purgem "
      "bk_step\n"
      : "+r"(r0), "+r"(r1), "+r"(r2), "+r"(r3)
      : [rows] "i"(Rows), [fused] "i"(int(IsFused)), [bytes] "i"(kInputBytes),
        [peeled_steps] "i"(StepCount - 1 - kIterations * kUnrollFactor), [iterations] "i"(kIterations),
        [unroll_factor] "i"(kUnrollFactor)
      : "r12", "cc", "memory");
#else
  constexpr int kWordsPerPair = Rows == 3 ? 1 : 2, kSumsPerByte = Rows * kWordsPerPair;
  for (int tile = 0; tile < TileCount; ++tile, sums += 2 * kSumsPerByte) {
    for (int i = 0; i < 2 * kSumsPerByte; ++i) sums[i] = 0;
    for (int pair = 0; pair < 2 * StepCount; ++pair, w += kWordsPerPair) {
      for (int i = 0; i < kSumsPerByte; ++i) {
        const int32_t inputs = x[pair * Rows + i % Rows], word = w[i / Rows];
        sums[i] = add_products(sums[i], inputs, widen_alternate_bytes<0>(word));
        sums[kSumsPerByte + i] =
            add_products(sums[kSumsPerByte + i], inputs, IsFused ? word : widen_alternate_bytes<1>(word));
      }
    }
  }
#endif
}

// Widens one step's inputs from each window to int16, and advances the `source` and `destination` pointers.
template <int Rows, class Input>
BK_INLINE void widen_inputs(const Input* (&source)[Rows], int32_t*& destination) {
#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__)
  if constexpr (Rows == 3) {  // a single stm, which needs its registers in ascending order
    asm volatile(
        "ldr r4, [%1], #4\n ldr r5, [%2], #4\n ldr r6, [%3], #4\n"
        "sxtb16 r1, r4\n sxtb16 r2, r5\n sxtb16 r3, r6\n"
        "sxtb16 r4, r4, ror #8\n sxtb16 r5, r5, ror #8\n sxtb16 r6, r6, ror #8\n"
        "stm %0!, {r1-r6}"
        : "+r"(destination), "+r"(source[0]), "+r"(source[1]), "+r"(source[2])
        :
        : "r1", "r2", "r3", "r4", "r5", "r6", "memory");
    return;
  }
#endif
  BK_UNROLL for (int r = 0; r < Rows; source[r++] += 4) {
    int32_t word;
    __builtin_memcpy(&word, source[r], 4);
    destination[r] = widen_alternate_bytes<0>(word), destination[Rows + r] = widen_alternate_bytes<1>(word);
  }
  destination += 2 * Rows;
}

template <class L>
class DspMicrokernel {
  static constexpr int kRows = L::kTileRows, kTileSums = kRows * L::kTileOutputs, kChunkSums = kRows * L::kBlockOutputs;

 public:
  BK_INLINE DspMicrokernel(const typename L::Input0* const* windows, uint8_t* scratch)
      : inputs_(reinterpret_cast<int32_t*>(scratch + L::kWidenedInputsOffset)),
        sums_(reinterpret_cast<int32_t*>(scratch + L::kSumsOffset)) {
    int32_t* destination = inputs_;
    const typename L::Input0* source[kRows];
    BK_UNROLL for (int r = 0; r < kRows; ++r) source[r] = windows[r];
    BK_UNROLL_BY(4) for (int step = 0; step < (L::kReductionSize + 3) / 4; ++step) widen_inputs(source, destination);
  }

  template <int TileCount>
  BK_INLINE void accumulate_tiles(const int8_t* weights) {
    const auto* words = reinterpret_cast<const int32_t*>(weights);
    for (int chunk = 0; chunk < L::kChunkCount; ++chunk, words += TileCount * L::kStepCount * L::kTileOutputs) {
      accumulate_dsp_tiles<kRows, L::kStepCount, L::kIsFused, TileCount>(inputs_ + chunk * L::kStepCount * 2 * kRows,
                                                                         words, sums_ + chunk * kChunkSums);
    }
  }

  // Output i of a tile corresponds to the low (even i) or high (odd i) bytes of weight word i / 2.
  BK_INLINE Vec<int32_t> get_result(int tile, int row, int i) const {
    int32_t total = 0;
    BK_UNROLL_BY(4) for (int chunk = 0; chunk < L::kChunkCount; ++chunk) {
      const int32_t* low = sums_ + chunk * kChunkSums + tile * kTileSums + i / 2 * kRows + row;
      total += i % 2 == 0    ? *low
               : L::kIsFused ? int32_t(uint32_t(low[kTileSums / 2]) - uint32_t(*low)) >> 8
                             : low[kTileSums / 2];
    }
    return splat(total);
  }

 private:
  int32_t* inputs_;
  int32_t* sums_;
};

}  // namespace bk
