// Copies images into scratch memory with their padding, converted to the type that the inner loop reads.
#pragma once

#include "vector.h"

namespace bk {

// Returns the padded image, which is `input` itself unless L::kCopiesInput. A vector store may overrun its run; the
// next store overwrites the excess.
template <class L>
BK_INLINE const typename L::PaddedInput* pad_input(const void* input, const uint8_t* data, uint8_t* scratch,
                                                   int sample_count) {
  using PaddedInput = typename L::PaddedInput;
  if constexpr (!L::kCopiesInput) {
    return static_cast<const PaddedInput*>(input);
  } else {
    constexpr int kCopyLanes =
        kLanes == 1 || L::kInvertsChannels || sizeof(PaddedInput) > 4 ? kLanes : kLanes * 4 / sizeof(PaddedInput);
    const auto* source = static_cast<const typename L::Input0*>(input);
    auto* destination = reinterpret_cast<PaddedInput*>(scratch);
    const PaddedInput pad_value = *get_pointer<PaddedInput>(data, L::kPadValueOffset);
    const auto write_padding = [&](size_t length) {
      for (size_t i = 0; i < length; i += kCopyLanes) {
        store<kCopyLanes>(destination + i, splat<PaddedInput, kCopyLanes>(pad_value));
      }
      destination += length;
    };
    const auto copy_elements = [&](size_t length) {
      ChannelConstants<L::kPeriod> constants{data, 0};
      for (size_t i = 0; i < length; i += kCopyLanes) {
        auto v = convert<PaddedInput, kCopyLanes>(load<typename L::Input0, kCopyLanes>(source + i));
        if constexpr (L::kFlipsSign) v ^= PaddedInput(0x80);
        if constexpr (L::kInvertsChannels) {  // ~x reverses the order, so that a maximum selects the minimum
          v ^= convert<PaddedInput>(constants.template load_row<int8_t>(L::kInversionMasksOffset));
          constants.advance(kLanes);
        }
        store<kCopyLanes>(destination + i, v);
      }
      source += length, destination += length;
    };
    if constexpr (L::kLeadingPadding + L::kRowPadding + L::kTrailingPadding == 0) {
      copy_elements(size_t(sample_count) * L::kImageRows * L::kImageRowLength);
    } else {
      for (int sample = 0; sample < sample_count; ++sample) {
        write_padding(L::kLeadingPadding);
        for (int row = 0; row < L::kImageRows; ++row) {
          if (row > 0) write_padding(L::kRowPadding);
          copy_elements(L::kImageRowLength);
        }
        write_padding(L::kTrailingPadding);
      }
    }
    return reinterpret_cast<const PaddedInput*>(scratch);
  }
}

}  // namespace bk
