// Windowed operations that process each channel separately: pools, reductions and depthwise convolutions.
//
// The lanes span a segment of kSegmentLength outputs: an entire output row if the column stride is 1, else one pixel.
#pragma once

#include "dot.h"
#include "epilogue.h"
#include "pad_input.h"

namespace bk {

enum class Reduction { sum, max, weighted_sum };

template <class L, class V, class Constants>
BK_INLINE V reduce_tap(V accumulator, V x, Constants constants, int tap) {
  if constexpr (L::kReduction == Reduction::sum) return accumulator + x;
  if constexpr (L::kReduction == Reduction::max) return max(x, accumulator);
  if constexpr (L::kReduction == Reduction::weighted_sum) {
    return L::Dot::multiply_add(
        accumulator, x,
        convert<typename L::Accumulator>(constants.template load_row<typename L::Weight>(L::kWeightsOffset, tap)));
  }
}

template <class L, class Constants>
BK_INLINE auto reduce_window(const typename L::PaddedInput* x, Constants constants) {
  using Accumulator = typename L::Accumulator;
  const auto load_tap = [&](size_t index) {
    return convert<Accumulator>(
        load(x + index / L::kTapColumns * L::kTapRowStep + index % L::kTapColumns * L::kTapColumnStep));
  };
  Vec<Accumulator> accumulator = L::kReduction == Reduction::max ? load_tap(0) : Vec<Accumulator>{};
  constexpr int kFirstTap = L::kReduction == Reduction::max ? 1 : 0, kTapCount = L::kTapRows * L::kTapColumns;
  if constexpr (kTapCount <= 32 || (kLanes == 1 && Accumulator(0.5) == 0)) {
    BK_UNROLL for (int index = kFirstTap; index < kTapCount; ++index) {
      accumulator = reduce_tap<L>(accumulator, load_tap(index), constants, index);
    }
  } else {
    // Blocked summation limits the rounding error of a long float sum, and lets the additions be pipelined.
    constexpr int kBlockTaps = L::kReduction == Reduction::max ? 8 : kTapCount > 1024 ? 256 : 16;
    for (int start = 0; start < kTapCount; start += kBlockTaps) {
      Vec<Accumulator> partial = L::kReduction == Reduction::max ? load_tap(start) : Vec<Accumulator>{};
      for (int index = start; index < min(start + kBlockTaps, kTapCount); ++index) {
        partial = reduce_tap<L>(partial, load_tap(index), constants, index);
      }
      accumulator = L::kReduction == Reduction::max ? max(partial, accumulator) : accumulator + partial;
    }
  }
  return accumulator;
}

template <class L>
BK_INLINE int run_channelwise(const void* const* inputs, void* output, const uint8_t* data, uint8_t* scratch,
                              int sample_count) {
  const auto* image = pad_input<L>(inputs[0], data, scratch, sample_count);
  Epilogue<L> epilogue(output);
  typename Epilogue<L>::Constants constants{data, 0};
  size_t index = 0;
  for (int sample = 0; sample < sample_count; ++sample, image += L::kSampleStep) {
    for (size_t row = 0; row < L::kOutputRows; ++row) {
      for (size_t segment = 0; segment < L::kSegmentCount;
           ++segment, index += L::kSegmentLength, constants.advance(L::kSegmentLength)) {
        const auto* x = image + row * L::kRowStep + segment * L::kColumnStep;
        epilogue.template write_run<L::kSegmentLength>(index, constants, [&](size_t i, auto lane_constants) {
          auto accumulator = reduce_window<L>(x + i, lane_constants);
          if constexpr (L::kInvertsChannels) {
            accumulator ^=
                convert<typename L::Accumulator>(lane_constants.template load_row<int8_t>(L::kInversionMasksOffset));
          }
          return accumulator;
        });
      }
    }
  }
  return epilogue.has_saturated();
}

}  // namespace bk
