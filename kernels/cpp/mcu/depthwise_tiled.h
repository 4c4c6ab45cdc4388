// Depthwise convolution on microcontrollers: copies kLanes channels at a time into a padded plane, so that their
// outputs may overwrite their inputs. If kUsesSimd16, adjacent taps are multiplied as int16 pairs.
#pragma once

#include "dot.h"
#include "epilogue.h"
#include "packed_weights.h"
#include "simd16.h"

namespace bk {

// Accumulates Count adjacent outputs of a row into `sums`. The first window starts at x.
template <class L, int Count>
BK_INLINE void accumulate_taps(const typename L::PaddedInput* x, const uint8_t* weights, size_t first_weight,
                               Vec<typename L::Accumulator> (&sums)[Count]) {
  using Accumulator = typename L::Accumulator;
  BK_UNROLL_BY(5) for (int i = 0; i < L::kTapRows; ++i, x += L::kRowDilation * L::kRowPitch * kLanes) {
    BK_UNROLL_BY(8) for (int j = 0; j < L::kTapColumns; ++j) {
      const auto w = load_weight_vector<L>(weights, first_weight + (i * L::kTapColumns + j) * kLanes);
      BK_UNROLL for (int n = 0; n < Count; ++n) {
        const auto inputs = convert<Accumulator>(load(x + (n * L::kColumnStride + j * L::kColumnDilation) * kLanes));
        sums[n] = PortableDot<Accumulator, Accumulator, Accumulator>::multiply_add(sums[n], inputs, w);
      }
    }
  }
}

// Like accumulate_taps, on aligned words of two inputs. Pair j of a row of taps holds weights j and j + 1.
template <class L, int Count>
BK_INLINE void accumulate_tap_pairs(const int16_t* x, const int32_t* weight_pairs, Vec<int32_t> (&sums)[Count]) {
  constexpr int kLastTap = L::kTapColumns - 1;
  const auto* words = reinterpret_cast<const int32_t*>(x);
  BK_UNROLL_BY(5) for (int i = 0; i < L::kTapRows;
                       ++i, words += L::kRowDilation * L::kRowPitch / 2, weight_pairs += kLastTap) {
    BK_UNROLL_BY(8) for (int j = 0; j <= kLastTap; ++j) {
      BK_UNROLL for (int n = 0; n < Count; ++n) {
        const int column = n * L::kColumnStride + j;
        if (column % 2 == 0 && j < kLastTap) {
          sums[n][0] = add_products(sums[n][0], words[column / 2], weight_pairs[j]);
        } else if (column % 2 == 0) {
          sums[n][0] += get_low_half(words[column / 2]) * get_high_half(weight_pairs[j - 1]);
        } else if (j == 0) {
          sums[n][0] += get_high_half(words[column / 2]) * get_low_half(weight_pairs[0]);
        }
      }
    }
  }
}

template <class L>
BK_INLINE int run_depthwise_tiled(const void* const* inputs, void* output, const uint8_t* data, uint8_t* scratch, int) {
  using PaddedInput = typename L::PaddedInput;
  constexpr int kChannels = L::kChannels, kPlaneRowLength = L::kRowPitch * kLanes;
  const auto* image = static_cast<const typename L::Input0*>(inputs[0]);
  auto* plane = reinterpret_cast<PaddedInput*>(scratch);
  Epilogue<L> epilogue(output);
  const auto pad_value = splat(PaddedInput(*get_pointer<typename L::Input0>(data, L::kPadValueOffset)));
  constexpr int kPrefillLength = L::kHasPadding ? L::kPaddedRows * kPlaneRowLength : 0;
  BK_UNROLL_BY(8) for (int i = 0; i < kPrefillLength; i += kLanes) store<kLanes>(plane + i, pad_value);

  for (int channel = 0; channel < kChannels; channel += kLanes) {
    for (int row = 0; row < L::kImageRows; ++row) {
      const auto* source = image + row * L::kImageColumns * kChannels + channel;
      PaddedInput* destination = plane + (row + L::kPadTop) * kPlaneRowLength + L::kPadLeft * kLanes;
      BK_UNROLL_BY(12) for (int column = 0; column < L::kImageColumns; ++column) {
        store<kLanes>(destination + column * kLanes, convert<PaddedInput>(load(source + column * kChannels)));
      }
    }
    const size_t first_weight = channel * L::kTapRows * L::kTapColumns;
    [[maybe_unused]] auto* weight_pairs = reinterpret_cast<int32_t*>(scratch + L::kWeightPairsOffset);
    if constexpr (L::kUsesSimd16) {
      BK_UNROLL_BY(8) for (int pair = 0; pair < L::kTapRows * (L::kTapColumns - 1); ++pair) {
        const size_t tap = first_weight + pair + pair / (L::kTapColumns - 1);
        weight_pairs[pair] = pack_halves(load_weight_vector<L>(data + L::kWeightsOffset, tap)[0],
                                         load_weight_vector<L>(data + L::kWeightsOffset, tap + 1)[0]);
      }
    }
    for (int row = 0; row < L::kOutputRows; ++row) {
      const auto compute_tile = [&](int column, auto column_count) BK_INLINE_LAMBDA {
        constexpr int kColumnCount = column_count();
        Vec<typename L::Accumulator> sums[kColumnCount] = {};
        const PaddedInput* x = plane + row * L::kRowStride * kPlaneRowLength + column * L::kColumnStride * kLanes;
        if constexpr (L::kUsesSimd16) {
          accumulate_tap_pairs<L, kColumnCount>(x, weight_pairs, sums);
        } else {
          accumulate_taps<L, kColumnCount>(x, data + L::kWeightsOffset, first_weight, sums);
        }
        BK_UNROLL for (int n = 0; n < kColumnCount; ++n) {
          const size_t position = row * L::kOutputColumns + column + n;
          if (kChannels % kLanes == 0 || channel + kLanes <= kChannels) {
            epilogue.template write_at_position<kLanes, kChannels>(position, channel, sums[n], data);
          } else {
            epilogue.template write_at_position<kChannels % kLanes, kChannels>(position, channel, sums[n], data);
          }
        }
      };
      constexpr int kTiledColumns = L::kOutputColumns / L::kTileColumns * L::kTileColumns;
      for (int column = 0; column < kTiledColumns; column += L::kTileColumns) {
        compute_tile(column, IntConstant<L::kTileColumns>{});
      }
      if constexpr (kTiledColumns != L::kOutputColumns) {
        compute_tile(kTiledColumns, IntConstant<L::kOutputColumns - kTiledColumns>{});
      }
    }
  }
  return epilogue.has_saturated();
}

}  // namespace bk
