// ArgMax: the index of the maximum in each row of kAxisLength elements.
#pragma once

#include "vector.h"

namespace bk {

template <class L>
BK_INLINE int run_argmax(const void* const* inputs, void* output, const uint8_t*, uint8_t*, int sample_count) {
  const auto* x = static_cast<const typename L::Input0*>(inputs[0]);
  for (size_t row = 0; row < L::kOutputSize * size_t(sample_count); ++row, x += L::kAxisLength) {
    int max_index = 0;
    auto max_value = x[0];
    for (int i = 1; i < L::kAxisLength; ++i) {
      const bool is_new_max = L::kSelectsLast ? x[i] >= max_value : x[i] > max_value;
      max_index = is_new_max ? i : max_index;
      max_value = is_new_max ? x[i] : max_value;
    }
    static_cast<typename L::Output*>(output)[row] = max_index;
  }
  return 0;
}

}  // namespace bk
