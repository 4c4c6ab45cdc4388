// MatVec on microcontrollers, by partial im2col: gathers kTileRows windows at a time, and multiplies them by all
// weights. Outputs are written in order, so they may overwrite inputs that no later window reads.
//
// L::Microkernel implements the inner loops, and is constructed from the gathered windows.
// `accumulate_tiles<TileCount>(weights)` computes that many tiles of kTileOutputs outputs. `get_result(tile, row, i)`
// then returns the vector that starts at output i of a tile.
#pragma once

#include "epilogue.h"
#include "packed_weights.h"

namespace bk {

template <size_t Bytes, size_t Alignment>
BK_INLINE void copy_run(void* destination, const void* source) {
#ifdef __ARM_FEATURE_UNALIGNED
  constexpr size_t kUnalignedBytes = 4;
#else
  constexpr size_t kUnalignedBytes = Alignment;
#endif
  // Compilers inline a memcpy of up to kChunkBytes, and call the library for a longer one.
  constexpr size_t kChunkBytes = kLanes > 1 ? 16 : Alignment == 4 ? 32 : kUnalignedBytes;
  constexpr size_t kChunkedBytes = Bytes / kChunkBytes * kChunkBytes;
  auto* destination_bytes = static_cast<uint8_t*>(__builtin_assume_aligned(destination, Alignment));
  const auto* source_bytes = static_cast<const uint8_t*>(__builtin_assume_aligned(source, Alignment));
  BK_UNROLL_BY(8) for (size_t i = 0; i != kChunkedBytes; i += kChunkBytes) {
    __builtin_memcpy(destination_bytes + i, source_bytes + i, kChunkBytes);
  }
  if constexpr (kChunkedBytes != Bytes) {
    __builtin_memcpy(destination_bytes + kChunkedBytes, source_bytes + kChunkedBytes, Bytes - kChunkedBytes);
  }
}

// Returns the window's kReductionSize inputs as a contiguous array: in `image` if possible, else copied to `buffer`.
template <class L, class Input>
BK_INLINE const Input* gather_window(const Input* image, unsigned position, [[maybe_unused]] Input* buffer,
                                     const uint8_t* data) {
  constexpr int kTapChannels = L::kGroupChannels, kWindowRowLength = L::kTapColumns * kTapChannels;
  constexpr int kImageRowLength = L::kImageColumns * L::kChannels;
  constexpr size_t kBytes = (kTapChannels | L::kChannels) * sizeof(Input);
  constexpr size_t kAlignment = kBytes % 4 == 0 ? 4 : sizeof(Input);
  if constexpr (L::kIsPointwise && L::kReadsInPlace) return image + position * L::kChannels;
  const int top = position / L::kOutputColumns * L::kRowStride - L::kPadTop;
  const int left = position % L::kOutputColumns * L::kColumnStride - L::kPadLeft;
  const auto is_valid_row = [](int row) { return !L::kHasPadding || unsigned(row) < unsigned(L::kImageRows); };
  const auto is_valid_column = [](int column) {
    return !L::kHasPadding || unsigned(column) < unsigned(L::kImageColumns);
  };
  const bool are_columns_valid =
      is_valid_column(left) && is_valid_column(left + (L::kTapColumns - 1) * L::kColumnDilation);
  if (L::kReadsInPlace && are_columns_valid && is_valid_row(top)) {
    return image + top * kImageRowLength + left * L::kChannels;
  }

  const auto write_padding = [&](Input* destination, int length) {
    const Input pad_value = *get_pointer<Input>(data, L::kPadValueOffset);
    if constexpr (kAlignment > sizeof(Input)) {
      const uint32_t word = sizeof(Input) == 1 ? uint8_t(pad_value) * 0x01010101u : uint16_t(pad_value) * 0x00010001u;
      BK_UNROLL_BY(8) for (int i = 0; i < length; i += 4 / sizeof(Input)) copy_run<4, 4>(destination + i, &word);
    } else {
      BK_UNROLL_BY(4) for (int i = 0; i < length; ++i) destination[i] = pad_value;
    }
  };
  Input* destination = buffer;
  if (L::kHasContiguousRows && are_columns_valid && is_valid_row(top) &&
      is_valid_row(top + (L::kTapRows - 1) * L::kRowDilation)) {
    const Input* source = image + top * kImageRowLength + left * L::kChannels;
    BK_UNROLL_BY(5) for (int i = 0; i < L::kTapRows; ++i) {
      copy_run<kWindowRowLength * sizeof(Input), kAlignment>(destination + i * kWindowRowLength,
                                                             source + i * L::kRowDilation * kImageRowLength);
    }
  } else {
    for (int i = 0, row = top; i < L::kTapRows; ++i, row += L::kRowDilation, destination += kWindowRowLength) {
      if (!is_valid_row(row)) {
        write_padding(destination, kWindowRowLength);
        continue;
      }
      BK_UNROLL_BY(4) for (int j = 0; j < L::kTapColumns; ++j) {
        if (const int column = left + j * L::kColumnDilation; is_valid_column(column)) {
          copy_run<kTapChannels * sizeof(Input), kAlignment>(destination + j * kTapChannels,
                                                             image + row * kImageRowLength + column * L::kChannels);
        } else {
          write_padding(destination + j * kTapChannels, kTapChannels);
        }
      }
    }
  }
  if constexpr (L::kFlipsSign) {
    auto* words = reinterpret_cast<uint32_t*>(buffer);
    BK_UNROLL_BY(8) for (int i = 0; i < (L::kReductionSize + 3) / 4; ++i) words[i] ^= 0x80808080;
  }
  return buffer;
}

// Computes and writes Count outputs, starting at `first_output`, for each of the kTileRows windows.
template <class L, int Count, class Microkernel>
BK_INLINE void compute_block(Microkernel& microkernel, const uint8_t* weights, Epilogue<L>& epilogue, size_t position,
                             size_t first_output, const uint8_t* data, uint8_t* scratch) {
  constexpr int kTileCount = (Count + L::kTileOutputs - 1) / L::kTileOutputs;
  constexpr int kOutputCount = L::kGroupCount * L::kGroupOutputs;
  microkernel.template accumulate_tiles<kTileCount>(unpack_weights<L, kTileCount * L::kTileWeights>(weights, scratch));
  const auto write_tile = [&](int tile, auto output_count) BK_INLINE_LAMBDA {
    for_each_vector<output_count()>([&](int i, auto lane_count) BK_INLINE_LAMBDA {
      const size_t output = first_output + tile * L::kTileOutputs + i;
      Vec<typename L::Accumulator> results[L::kTileRows];  // all are loaded first, since a store could alias them
      BK_UNROLL for (int r = 0; r < L::kTileRows; ++r) {
        results[r] = microkernel.get_result(tile, r, i);
        if constexpr (L::kFlipsSign) results[r] += load(get_pointer<int32_t>(data, L::kSignCorrectionsOffset) + output);
      }
      BK_UNROLL for (int r = 0; r < L::kTileRows; ++r) {
        epilogue.template write_at_position<lane_count(), kOutputCount>(position + r, output, results[r], data);
      }
    });
  };
  for (int tile = 0; tile < Count / L::kTileOutputs; ++tile) write_tile(tile, IntConstant<L::kTileOutputs>{});
  if constexpr (Count % L::kTileOutputs != 0) write_tile(kTileCount - 1, IntConstant<Count % L::kTileOutputs>{});
}

template <class L>
BK_INLINE int run_im2col_gemm(const void* const* inputs, void* output, const uint8_t* data, uint8_t* scratch, int) {
  using Input = typename L::Input0;
  constexpr unsigned kPositionCount = L::kOutputRows * L::kOutputColumns;
  constexpr unsigned kBlockCount = L::kGroupOutputs / L::kBlockOutputs;
  const auto* image = static_cast<const Input*>(inputs[0]);
  Epilogue<L> epilogue(output);
  for (unsigned next_position = 0; next_position < kPositionCount; next_position += L::kTileRows) {
    const unsigned position = min(next_position, kPositionCount - L::kTileRows);  // the last tile may overlap
    const uint8_t* weights = data + L::kWeightsOffset;
    for (int group = 0; group < L::kGroupCount; ++group) {
      const Input* windows[L::kTileRows];
      const auto gather_row = [&](int r) BK_INLINE_LAMBDA {
        auto* buffer = reinterpret_cast<Input*>(scratch + L::kWindowBuffersOffset + r * L::kWindowBufferBytes);
        windows[r] = gather_window<L>(image + group * L::kGroupChannels, position + r, buffer, data);
      };
      if constexpr (L::kWindowBufferBytes == 0) {
        BK_UNROLL for (int r = 0; r < L::kTileRows; ++r) gather_row(r);
      } else {
        for (int r = 0; r < L::kTileRows; ++r) gather_row(r);
      }
      typename L::template Microkernel<L> microkernel(windows, scratch);
      size_t first_output = group * L::kGroupOutputs;
      for (unsigned block = 0; block != kBlockCount;
           ++block, first_output += L::kBlockOutputs, weights += L::kBlockBytes) {
        compute_block<L, L::kBlockOutputs>(microkernel, weights, epilogue, position, first_output, data, scratch);
      }
      if constexpr (L::kGroupOutputs % L::kBlockOutputs != 0) {
        compute_block<L, L::kGroupOutputs % L::kBlockOutputs>(microkernel, weights, epilogue, position, first_output,
                                                              data, scratch);
        weights += L::kLastBlockBytes;
      }
    }
  }
  return epilogue.has_saturated();
}

}  // namespace bk
