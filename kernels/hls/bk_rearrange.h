// Pad, slice, concat, transpose and resize: a sample of each input is stored, and a table addresses each output beat.
#pragma once

#include "bk_stream.h"

namespace bk {

template <class In, class B, int Beats>
void store_sample(In& in, B (&sample)[Beats]) {
  BK_KERNEL
  for (int i = 0; i < Beats; ++i) {
    BK_PIPELINE
    sample[i] = in.read();
  }
}

template <class Result>
void select_input(Result&, int, int) {}

// Copies the beat at `address` of the sample `input_index` to `result`. A negative index leaves `result` unchanged.
template <class Result, class B, class... Others>
void select_input(Result& result, int input_index, int address, const B* sample, const Others*... others) {
#pragma HLS inline
  if (input_index == 0) {
    const B beat = sample[address];
    for (int lane = 0; lane < Result::kLanes; ++lane) result.lanes[lane] = to_value(beat.lanes[lane]);
  }
  select_input(result, input_index - 1, address, others...);
}

template <class L, class Out, class... Beats>
void gather_beats(Out& out, const Beats*... samples) {
  BK_KERNEL
  for (int i = 0; i < L::kSize / L::kPe; ++i) {
    BK_PIPELINE
    Beat<typename L::Result, L::kPe> beat;
    for (int lane = 0; lane < L::kPe; ++lane) beat.lanes[lane] = L::get_pad_value(i * L::kPe + lane);
    select_input(beat, L::get_input_index(i), L::get_address(i), samples...);
    out.write(beat);
  }
}

}  // namespace bk
