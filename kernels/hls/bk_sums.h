// The primitives that reduce kCyclesPerResult beats to kPe results: MatVec, Product, Pool, ArgMax and Binary.
#pragma once

#include "bk_reader.h"

namespace bk {

// Each cycle calls `fetch_operands()`, then `update_result(result, operands, lane, cycle, row)` for each lane.
// `cycle` counts the beats of one result, and `row` counts all beats modulo Rows.
template <class L, int Rows, class Out, class Fetch, class Update>
void accumulate_results(Out& out, Fetch fetch_operands, Update update_result) {
#pragma HLS inline
  Beat<typename L::Result, L::kPe> results;
  for (int i = 0, cycle = 0, row = 0; i < L::kSize / L::kPe * L::kCyclesPerResult; ++i) {
    BK_PIPELINE
    const auto operands = fetch_operands();
    for (int lane = 0; lane < L::kPe; ++lane) update_result(results.lanes[lane], operands, lane, cycle, row);
    if (cycle == L::kCyclesPerResult - 1) out.write(results);
    cycle = cycle == L::kCyclesPerResult - 1 ? 0 : cycle + 1;
    row = row == Rows - 1 ? 0 : row + 1;
  }
}

template <class L, class In, class Out>
void compute_matvec(In& in, Out& out) {
  BK_KERNEL
  using Result = typename L::Result;
  using Operand = typename L::Operand;
  const auto update_result = [](Result& sum, const auto& tap, int lane, int cycle, int row) {
    Result partial_sum = 0;
    for (int i = 0; i < L::kSimd; ++i) {
      const int index = L::kIsDepthwise ? lane : i;
      const Operand x = tap.is_padding ? Operand(L::get_pad_value()) : Operand(to_value(tap.beat.lanes[index]));
      partial_sum += x * to_value(L::get_weight(row, lane, i));
    }
    sum = cycle ? Result(sum + partial_sum) : partial_sum;
  };
  accumulate_results<L, L::kRows>(out, [&] { return in.read(); }, update_result);
}

template <class First, class Second>
struct Pair {
  First first;
  Second second;
};

template <class L, class Left, class Right, class Out>
void compute_product(Left& left, Right& right, Out& out) {
  BK_KERNEL
  using Result = typename L::Result;
  const auto fetch_operands = [&] {
    return Pair<decltype(left.read()), decltype(right.read())>{left.read(), right.read()};
  };
  const auto update_result = [](Result& sum, const auto& taps, int lane, int cycle, int) {
    const Result term = to_value(taps.first.beat.lanes[0]) * to_value(taps.second.beat.lanes[lane]);
    sum = cycle ? Result(sum + term) : term;
  };
  accumulate_results<L, 1>(out, fetch_operands, update_result);
}

template <class L, class In, class Out>
void compute_pool(In& in, Out& out) {
  BK_KERNEL
  using Result = typename L::Result;
  const auto update_result = [](Result& result, const auto& tap, int lane, int cycle, int row) {
    const bool is_minimum = L::is_minimum(row / L::kCyclesPerResult * L::kPe + lane);
    const Result pad_value = L::kIsSum ? L::get_pad_value() : is_minimum ? +L::kMaxResult : +L::kMinResult;
    const Result x = tap.is_padding ? pad_value : Result(to_value(tap.beat.lanes[lane]));
    result = !cycle ? x : L::kIsSum ? Result(result + x) : is_minimum ? min(result, x) : max(result, x);
  };
  accumulate_results<L, L::kRows>(out, [&] { return in.read(); }, update_result);
}

template <class L, class In, class Out>
void compute_argmax(In& in, Out& out) {
  BK_KERNEL
  typename L::Operand max_value = 0;
  const auto update_result = [&](typename L::Result& max_index, const auto& beat, int, int cycle, int) {
    const typename L::Operand x = to_value(beat.lanes[0]);
    if (!cycle || (L::kSelectLastIndex ? x >= max_value : x > max_value)) max_value = x, max_index = cycle;
  };
  accumulate_results<L, 1>(out, [&] { return in.read(); }, update_result);
}

// L::convert_operand applies an operand's lookup table, or rescales it to the common scale.
template <class L, class Left, class Right, class Out>
void compute_binary(Left& left, Right& right, Out& out) {
  BK_KERNEL
  const auto fetch_operands = [&] {
    return Pair<decltype(left.read()), decltype(right.read())>{left.read(), right.read()};
  };
  const auto update_result = [](typename L::Result& result, const auto& beats, int lane, int, int row) {
    const int channel = row * L::kPe + lane;
    result = combine<L::kFunction>(L::convert_operand(0, to_value(beats.first.lanes[lane]), channel),
                                   L::convert_operand(1, to_value(beats.second.lanes[lane]), channel));
  };
  accumulate_results<L, L::kRows>(out, fetch_operands, update_result);
}

}  // namespace bk
