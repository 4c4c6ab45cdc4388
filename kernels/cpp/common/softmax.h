// Softmax over each row of kAxisLength elements. One loop computes the exponentials of all rows, so that short rows
// still fill the lanes.
#pragma once

#include "functions.h"

namespace bk {

template <class L>
BK_INLINE int run_softmax(const void* const* inputs, void* output, const uint8_t*, uint8_t* scratch, int sample_count) {
  constexpr size_t kAxisLength = L::kAxisLength, kVectorizedLength = kAxisLength / kLanes * kLanes;
  const size_t size = L::kOutputSize * size_t(sample_count);
  const float* x = static_cast<const float*>(inputs[0]);
  float* exponentials = reinterpret_cast<float*>(scratch);
  float* y = static_cast<float*>(output);

  for (size_t start = 0; start < size; start += kAxisLength) {
    float max_value = x[start];
    if constexpr (kVectorizedLength > 0) {
      Vec<float> lane_maxima = load(x + start);
      for (size_t i = kLanes; i < kVectorizedLength; i += kLanes) lane_maxima = max(load(x + start + i), lane_maxima);
      for (int lane = 0; lane < kLanes; ++lane) max_value = max(lane_maxima[lane], max_value);
    }
    BK_UNROLL for (size_t i = kVectorizedLength; i < kAxisLength; ++i) max_value = max(x[start + i], max_value);
    for (size_t i = 0; i < kAxisLength; i += kLanes) {
      store<kLanes>(exponentials + start + i, load(x + start + i) - max_value);
    }
  }
  for (size_t i = 0; i < size; i += kLanes) store<kLanes>(exponentials + i, fn::exp(load(exponentials + i)));
  for (size_t start = 0; start < size; start += kAxisLength) {
    float sum = 0;
    for (size_t i = 0; i < kAxisLength; ++i) sum += exponentials[start + i];
    for (size_t i = 0; i < kVectorizedLength; i += kLanes) {
      store<kLanes>(y + start + i, load(exponentials + start + i) / sum);
    }
    if constexpr (kVectorizedLength != kAxisLength) {
      store<kAxisLength - kVectorizedLength>(y + start + kVectorizedLength,
                                             load(exponentials + start + kVectorizedLength) / sum);
    }
  }
  return 0;
}

}  // namespace bk
