// The sliding window buffer, which outputs a sample's beats in the order in which a layer reads them.
// bitkiln.hardware.compute_units.SlidingWindowBuffer defines its parameters.
#pragma once

#include "bk_stream.h"

namespace bk {

// A read position. `oldest` is the oldest address that is still live.
struct Cursor {
  int address, oldest, row, column;
};

template <class B>
struct Tap {
  B beat;
  bool is_padding;
};

// The body of the innermost loop.
struct LoopBody {
  static constexpr int kIterations = 1;
  bool advance_cursor(Cursor&) { return true; }
};

// A loop around Inner. Each iteration adds Address, Oldest, Row and Column to the cursor.
template <int TripCount, int Address, int Oldest, int Row, int Column, class Inner = LoopBody>
struct Loop {
  static constexpr int kIterations = TripCount * Inner::kIterations;
  Inner inner;
  int index = 0;

  // Returns whether this loop has wrapped around.
  bool advance_cursor(Cursor& cursor) {
    if (!inner.advance_cursor(cursor)) return false;
    const bool is_last = index == TripCount - 1;
    index = is_last ? 0 : index + 1;
    const auto get_delta = [is_last](int stride) { return is_last ? (1 - TripCount) * stride : stride; };
    cursor = {cursor.address + get_delta(Address), cursor.oldest + get_delta(Oldest), cursor.row + get_delta(Row),
              cursor.column + get_delta(Column)};
    return is_last;
  }
};

// W::kRows is 0 for a window without padding.
template <class W>
bool is_out_of_bounds(const Cursor& cursor) {
  return W::kRows && (cursor.row < 0 || cursor.row >= W::kRows || cursor.column < 0 || cursor.column >= W::kColumns);
}

// Accepts an input beat whenever the circular buffer has a free entry, and never blocks on one that is not yet needed.
template <class W, class B>
void read_windows(hls::stream<B>& in, hls::stream<Tap<B>>& out) {
  BK_KERNEL
  constexpr int kIterations = W::Loops::kIterations;
  B buffer[W::kDepth];
  typename W::Loops loops;
  Cursor cursor = W::get_start_cursor();
  for (int issued = 0, received = 0; issued < kIterations || received < W::kSampleBeats;) {
    BK_PIPELINE
#pragma HLS loop_tripcount min=kIterations max=kIterations
    const bool has_space = issued == kIterations || received < cursor.oldest + W::kDepth;
    const bool is_padding = is_out_of_bounds<W>(cursor);
    if (issued < kIterations && (is_padding || cursor.address < received)) {
      out.write({buffer[cursor.address & (W::kDepth - 1)], is_padding});
      loops.advance_cursor(cursor);
      ++issued;
    }
    B beat;
    if (has_space && received < W::kSampleBeats && in.read_nb(beat)) buffer[received++ & (W::kDepth - 1)] = beat;
  }
}

// With BK_PARALLEL the complete sample is available, so no buffer is needed.
template <class W, class B, int Beats, class Out>
void read_windows(Wires<B, Beats>& in, Out& out) {
  BK_KERNEL
  typename W::Loops loops;
  Cursor cursor = W::get_start_cursor();
  for (int issued = 0; issued < W::Loops::kIterations; ++issued, loops.advance_cursor(cursor)) {
    BK_PIPELINE
    const bool is_padding = is_out_of_bounds<W>(cursor);
    out.write({in.beats[is_padding ? 0 : cursor.address], is_padding});
  }
}

}  // namespace bk
