// MatVec on the host: multiplies a weight matrix by each window of an image, for dense layers and convolutions.
#pragma once

#include "epilogue.h"
#include "pad_input.h"
#include "register_tile.h"

namespace bk {

template <class L>
struct WindowIterator {
  const typename L::Dot::Operand* start;
  int row = 0, column = 0;

  BK_INLINE auto next_window() {
    const auto* current = start;
    start += L::kColumnStep;
    if (L::kOutputColumns == 1 || ++column == L::kOutputColumns) {
      column = 0, start += L::kRowStep - L::kOutputColumns * L::kColumnStep;
      if (L::kOutputRows == 1 || ++row == L::kOutputRows) {
        row = 0, start += L::kSampleStep - L::kOutputRows * L::kRowStep;
      }
    }
    return current;
  }
};

template <class L>
BK_INLINE int run_matvec(const void* const* inputs, void* output, const uint8_t* data, uint8_t* scratch,
                         int sample_count) {
  using Accumulator = typename L::Accumulator;
  constexpr int kBlockOutputs = L::kTileVectors * kLanes;
  constexpr int kBlockCount = (L::kGroupOutputs + kBlockOutputs - 1) / kBlockOutputs;
  constexpr size_t kOutputCount = L::kGroupCount * L::kGroupOutputs;
  constexpr size_t kBlockWeights =
      size_t(L::kRowRuns) * L::kColumnRuns * L::kStepsPerRun * L::Dot::kWeightsPerStep * kBlockOutputs;
  constexpr int kLastBlockOutputs = L::kGroupOutputs - (kBlockCount - 1) * kBlockOutputs;
  const auto* image =
      L::Dot::prepare_operands(pad_input<L>(inputs[0], data, scratch + sample_count * L::kBitPlaneBytes, sample_count),
                               size_t(sample_count) * L::kBitPlaneInputs, scratch);
  const size_t position_count = size_t(sample_count) * L::kOutputRows * L::kOutputColumns;
  Epilogue<L> epilogue(output);
  Vec<Accumulator> results[L::kTileRows][L::kTileVectors];

  for (size_t block = 0; block < L::kGroupCount * kBlockCount; ++block) {
    const size_t group = block / kBlockCount;
    const size_t first_output = group * L::kGroupOutputs + block % kBlockCount * kBlockOutputs;
    const auto* weights = get_pointer<typename L::Weight>(data, L::kWeightsOffset) + block * kBlockWeights;
    const auto* initial_sums = get_pointer<Accumulator>(data, L::kInitialSumsOffset) + block * kBlockOutputs;
    const bool is_last_block = block % kBlockCount == kBlockCount - 1;
    WindowIterator<L> windows{image + group * L::kGroupStep};
    typename Epilogue<L>::Constants constants{data, int(first_output % L::kPeriod)};
    for (size_t position = 0; position < position_count;) {
      const int row_count = position_count - position >= L::kTileRows ? L::kTileRows : 1;
      if (row_count == L::kTileRows) {
        accumulate_tile<L, L::kTileRows>(windows, weights, initial_sums, results);
      } else {
        accumulate_tile<L, 1>(windows, weights, initial_sums,
                              reinterpret_cast<Vec<Accumulator>(&)[1][L::kTileVectors]>(results));
      }
      for (int r = 0; r < row_count; ++r, ++position, constants.advance(kOutputCount)) {
        const auto get_result = [&](size_t i, auto) { return results[r][i / kLanes]; };
        if (kLastBlockOutputs != kBlockOutputs && is_last_block) {
          epilogue.template write_run<kLastBlockOutputs>(position * kOutputCount + first_output, constants, get_result);
        } else {
          epilogue.template write_run<kBlockOutputs>(position * kOutputCount + first_output, constants, get_result);
        }
      }
    }
  }
  return epilogue.has_saturated();
}

}  // namespace bk
