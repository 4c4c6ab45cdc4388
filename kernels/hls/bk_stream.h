// Beats, and the channels that carry them. Every kernel processes one sample per call, one beat per cycle.
//
// With BK_PARALLEL a channel is an array of wires and loops are unrolled, so the kernels process a sample per cycle.
#pragma once

#include <ap_int.h>
#include <hls_stream.h>

#include "arithmetic.h"

#if BK_PARALLEL
#define BK_KERNEL _Pragma("HLS inline")
#define BK_PIPELINE _Pragma("HLS unroll")
#else
#define BK_KERNEL _Pragma("HLS inline off")
// The pipeline must be flushable: if it stalled for its next input, reconvergent paths could deadlock.
#define BK_PIPELINE _Pragma("HLS pipeline II=1 style=flp")
#endif

namespace bk {

// An element that is -1 or +1. All other elements are ap_int or ap_uint.
struct Bipolar {
  static constexpr int width = 1;
  ap_uint<1> bit;
};

// Converts between an element, its numeric value and its bits.
template <class T>
struct Element {
  static T to_value(T element) { return element; }
  template <class V>
  static T from_value(V value) { return T(value); }
  static ap_uint<T::width> to_bits(T element) { return element; }
  static T from_bits(ap_uint<T::width> bits) { return bits; }
};

template <>
struct Element<Bipolar> {
  static ap_int<2> to_value(Bipolar element) { return element.bit ? 1 : -1; }
  template <class V>
  static Bipolar from_value(V value) { return {value > 0}; }
  static ap_uint<1> to_bits(Bipolar element) { return element.bit; }
  static Bipolar from_bits(ap_uint<1> bits) { return {bits}; }
};

template <class T>
auto to_value(T element) {
  return Element<T>::to_value(element);
}

template <class T, int Lanes>
struct Beat {
  using Lane = T;
  static constexpr int kLanes = Lanes;
  T lanes[Lanes];
};

// The channel type with BK_PARALLEL: one sample, with the interface of hls::stream.
template <class B, int Beats>
struct Wires {
  B beats[Beats];
  int write_index = 0, read_index = 0;

  void write(const B& beat) { beats[write_index++] = beat; }
  B read() { return beats[read_index++]; }
};

// Converts Size elements from beats of From to beats of To. CommonLanes is a multiple of both lane counts.
template <class From, class To, int CommonLanes, int Size, class In, class Out>
void convert_width(In& in, Out& out) {
  BK_KERNEL
  constexpr int kReads = CommonLanes / From::kLanes, kWrites = CommonLanes / To::kLanes;
  constexpr int kCycles = kReads + kWrites - 1;
  typename From::Lane buffer[CommonLanes];
#pragma HLS array_partition variable=buffer complete
  for (int i = 0, cycle = 0; i < Size / CommonLanes * kCycles; ++i, cycle = cycle == kCycles - 1 ? 0 : cycle + 1) {
    BK_PIPELINE
    if (cycle < kReads) {
      const From beat = in.read();
      for (int lane = 0; lane < From::kLanes; ++lane) buffer[cycle * From::kLanes + lane] = beat.lanes[lane];
    }
    if (cycle >= kReads - 1) {
      To beat;
      const int start = (cycle - kReads + 1) * To::kLanes;
      for (int lane = 0; lane < To::kLanes; ++lane) beat.lanes[lane] = buffer[start + lane];
      out.write(beat);
    }
  }
}

template <int Beats, class In, class... Outs>
void fork_stream(In& in, Outs&... outs) {
  BK_KERNEL
  for (int i = 0; i < Beats; ++i) {
    BK_PIPELINE
    const auto beat = in.read();
    const int pack_expansion[] = {0, (outs.write(beat), 0)...};  // with no outs, the beat is discarded
    (void)pack_expansion;
  }
}

// Splits each word of `port` into BeatsPerWord beats. The first lane is in the lowest bits.
template <class B, int Words, int BeatsPerWord, class Word, class Out>
void read_port(hls::stream<Word>& port, Out& out) {
  BK_KERNEL
  using T = typename B::Lane;
  for (int i = 0; i < Words; ++i) {
    BK_PIPELINE
    const Word word = port.read();
    for (int beat_index = 0; beat_index < BeatsPerWord; ++beat_index) {
      B beat;
      for (int lane = 0; lane < B::kLanes; ++lane) {
        const int low_bit = (beat_index * B::kLanes + lane) * T::width;
        beat.lanes[lane] = Element<T>::from_bits(word.range(low_bit + T::width - 1, low_bit));
      }
      out.write(beat);
    }
  }
}

// The inverse of read_port.
template <class B, int Words, int BeatsPerWord, class Word, class In>
void write_port(In& in, hls::stream<Word>& port) {
  BK_KERNEL
  using T = typename B::Lane;
  for (int i = 0; i < Words; ++i) {
    BK_PIPELINE
    Word word = 0;
    for (int beat_index = 0; beat_index < BeatsPerWord; ++beat_index) {
      const B beat = in.read();
      for (int lane = 0; lane < B::kLanes; ++lane) {
        const int low_bit = (beat_index * B::kLanes + lane) * T::width;
        word.range(low_bit + T::width - 1, low_bit) = Element<T>::to_bits(beat.lanes[lane]);
      }
    }
    port.write(word);
  }
}

// Writes to `port` whether any layer saturated in this sample.
template <class... Flags>
void report_saturation(hls::stream<ap_uint<8>>& port, Flags&... flags) {
  BK_KERNEL
  bool saturated = false;
  const bool pack_expansion[] = {false, (saturated |= flags.read())...};
  (void)pack_expansion;
  port.write(saturated);
}

}  // namespace bk
