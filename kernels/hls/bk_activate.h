// The last stage of every layer: its activation, and the saturation check of a calibrated range.
#pragma once

#include "bk_stream.h"

namespace bk {

// Applies L's activation to one sample. Returns whether any value was clamped to the output range.
template <class L, class In, class Out>
bool activate_and_clamp(In& in, Out& out) {
#pragma HLS inline
  using Output = typename L::Output;
  bool saturated = false;
  for (int i = 0, row = 0; i < L::kSize / Output::kLanes; ++i, row = row == L::kActivationRows - 1 ? 0 : row + 1) {
    BK_PIPELINE
    const auto results = in.read();
    Output beat;
    for (int lane = 0; lane < Output::kLanes; ++lane) {
      const int64_t y = L::apply_activation(to_value(results.lanes[lane]), row, lane);
      const int64_t clamped = min<int64_t>(max<int64_t>(y, +L::kMinOutput), +L::kMaxOutput);
      saturated |= clamped != y;
      beat.lanes[lane] = Element<typename Output::Lane>::from_value(clamped);
    }
    out.write(beat);
  }
  return saturated;
}

template <class L, class In, class Out>
void compute_activation(In& in, Out& out) {
  BK_KERNEL
  activate_and_clamp<L>(in, out);
}

// For a calibrated layer, which also writes one saturation flag per sample.
template <class L, class In, class Out, class Flag>
void compute_activation(In& in, Out& out, Flag& saturated) {
  BK_KERNEL
  saturated.write(activate_and_clamp<L>(in, out));
}

}  // namespace bk
