// Weights of kWeightBits bits, which stay packed in flash. A bit field f encodes kWeightMin + f * kWeightStride. If
// kWeightBits is 0, the weights are stored unpacked.
#pragma once

#include "vector.h"

namespace bk {

// Returns Count weights, unpacked into `scratch` if necessary. Each group of four consecutive weights occupies the same
// bit field in the four bytes of a word.
template <class L, int Count>
BK_INLINE const typename L::Weight* unpack_weights(const uint8_t* packed, [[maybe_unused]] uint8_t* scratch) {
  if constexpr (L::kWeightBits == 0) {
    return get_pointer<typename L::Weight>(packed, 0);
  } else {
    constexpr int kFieldsPerByte = 8 / L::kWeightBits;
    constexpr uint32_t kByteBroadcast = 0x01010101, kMask = ((1 << L::kWeightBits) - 1) * kByteBroadcast;
    auto* destination = reinterpret_cast<uint32_t*>(scratch + L::kUnpackedOffset);
    BK_UNROLL_BY(2) for (int i = 0; i < (Count + 4 * kFieldsPerByte - 1) / (4 * kFieldsPerByte); ++i) {
      const uint32_t word = get_pointer<uint32_t>(packed, 0)[i];
      BK_UNROLL for (int field = 0; field < kFieldsPerByte; ++field) {
        // The bias of 128 prevents borrows between the bytes.
        const uint32_t levels = (word >> field * L::kWeightBits & kMask) * L::kWeightStride;
        *destination++ = (levels + (128 + L::kWeightMin) * kByteBroadcast) ^ 128 * kByteBroadcast;
      }
    }
    return get_pointer<typename L::Weight>(scratch, L::kUnpackedOffset);
  }
}

// Returns the vector of weights that starts at `index`, for a layout with consecutive weights in consecutive bit
// fields.
template <class L>
BK_INLINE Vec<typename L::Accumulator> load_weight_vector(const uint8_t* packed, size_t index) {
  if constexpr (L::kWeightBits == 0) {
    return convert<typename L::Accumulator>(load(get_pointer<typename L::Weight>(packed, 0) + index));
  } else {
    Vec<int32_t> levels{};
    BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const size_t bit = (index + lane) * L::kWeightBits;
      levels[lane] = packed[bit / 8] >> bit % 8 & ((1 << L::kWeightBits) - 1);
    }
    return convert<typename L::Accumulator>(levels * L::kWeightStride + L::kWeightMin);
  }
}

}  // namespace bk
