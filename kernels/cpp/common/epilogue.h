// The epilogue of a layer: the activation, the saturation check of a calibrated range, and the store.
#pragma once

#include "vector.h"

namespace bk {

template <class L>
class Epilogue {
 public:
  using Constants = ChannelConstants<L::kPeriod>;

  BK_INLINE explicit Epilogue(void* elements) : elements_(static_cast<typename L::Output*>(elements)) {}

  // Applies the activation to the first Count lanes of `accumulator`, and stores them starting at element `index`.
  template <int Count, class V>
  BK_INLINE void write_vector(size_t index, V accumulator, Constants constants) {
    store<Count>(elements_ + index, apply_activation(accumulator, constants, Count));
  }

  // Like write_vector, starting at `channel` of pixel `position` in an output of ChannelCount channels.
  template <int Count, size_t ChannelCount, class V>
  BK_INLINE void write_at_position(size_t position, size_t channel, V accumulator, const uint8_t* data) {
    const size_t index = position * ChannelCount + channel;
    const size_t row =
        L::kPeriod == ChannelCount ? channel : (ChannelCount % L::kPeriod ? index : channel) % L::kPeriod;
    write_vector<Count>(index, accumulator, Constants{data, int(row)});
  }

  // Writes Length elements starting at `index`. `compute(i, constants)` returns the accumulators at index + i.
  template <size_t Length, class F>
  BK_INLINE void write_run(size_t index, Constants constants, F compute) {
    constexpr size_t kVectorizedLength = Length / kLanes * kLanes;
    for (size_t i = 0; i != kVectorizedLength; i += kLanes, constants.advance(kLanes)) {
      write_vector<kLanes>(index + i, compute(i, constants), constants);
    }
    if constexpr (kVectorizedLength != Length) {
      write_vector<Length - kVectorizedLength>(index + kVectorizedLength, compute(kVectorizedLength, constants),
                                               constants);
    }
  }

  // Like write_run, for all elements of `sample_count` samples as one run, so that small samples still fill the lanes.
  template <class F>
  BK_INLINE void write_all(const uint8_t* data, int sample_count, F compute) {
    const size_t length = L::kOutputSize * size_t(sample_count);
    Constants constants{data, 0};
#if BK_LANES == 1
    BK_UNROLL_BY(4)
#endif
    for (size_t i = 0; i < length; i += kLanes, constants.advance(kLanes)) {
      const int valid_lanes = L::kOutputSize % kLanes == 0 || length - i >= kLanes ? kLanes : length - i;
      const auto y = apply_activation(compute(i, constants), constants, valid_lanes);
      if (__builtin_expect(valid_lanes == kLanes, true)) {
        store<kLanes>(elements_ + i, y);
      } else {
        for (int lane = 0; lane < valid_lanes; ++lane) elements_[i + lane] = y[lane];
      }
    }
  }

  // Returns 1 if any written element was clamped to the calibrated range, else 0.
  BK_INLINE int has_saturated() const {
    int saturation_mask = 0;
    if constexpr (L::kChecksSaturation) {
      for (int lane = 0; lane < kLanes; ++lane) saturation_mask |= saturated_lanes_[lane];
    }
    return saturation_mask != 0;
  }

 private:
  template <class V>
  BK_INLINE Vec<typename L::Output> apply_activation(V accumulator, Constants constants, int valid_lanes) {
    auto y = L::activate(accumulator, constants);
    if constexpr (L::kChecksSaturation) {
      using Y = decltype(y);
      const Y clamped = min(max(y, L::kOutputMin - Y{}), L::kOutputMax - Y{});
      Vec<int32_t> lane_indices;
      BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) lane_indices[lane] = lane;
      saturated_lanes_ |= convert<int32_t>(clamped != y) & (lane_indices < valid_lanes);
      y = clamped;
    }
    return convert<typename L::Output>(y);
  }

  typename L::Output* elements_;
  Vec<int32_t> saturated_lanes_{};
};

}  // namespace bk
