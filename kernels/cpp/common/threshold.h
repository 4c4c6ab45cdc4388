// The Threshold activation: counts the thresholds that an accumulator reaches, and moves that many levels from the
// channel's base value.
#pragma once

#include "vector.h"

namespace bk {

// Returns each lane's median of the Span thresholds starting at First, after narrowing that range by the masks of the
// earlier comparisons.
template <class T, int Count, int First, int Span, class Constants>
BK_INLINE Vec<T> select_pivot(Constants constants, size_t thresholds_offset) {
  return constants.template load_row<T>(thresholds_offset, First + Span / 2 < Count ? First + Span / 2 : Count - 1);
}

template <class T, int Count, int First, int Span, class Constants, class Mask, class... Masks>
BK_INLINE Vec<T> select_pivot(Constants constants, size_t thresholds_offset, Mask is_upper_half, Masks... later_masks) {
  return is_upper_half
             ? select_pivot<T, Count, First + Span / 2 + 1, Span / 2>(constants, thresholds_offset, later_masks...)
             : select_pivot<T, Count, First, Span / 2>(constants, thresholds_offset, later_masks...);
}

// Returns how many thresholds x reaches, by binary search among Span = 2^n - 1. Indices from Count on repeat the last
// threshold.
template <class T, int Count, int Span, class Constants, class... Masks>
BK_INLINE Vec<T> search_thresholds(Vec<T> x, Constants constants, size_t thresholds_offset, Masks... earlier_masks) {
  constexpr int kStep = (Span + 1) >> (sizeof...(Masks) + 1);
  const auto reached = x >= select_pivot<T, Count, 0, Span>(constants, thresholds_offset, earlier_masks...);
  Vec<T> low_bits{};
  if constexpr (kStep > 1) {
    low_bits = search_thresholds<T, Count, Span>(x, constants, thresholds_offset, earlier_masks..., reached);
  }
  return reached ? low_bits + kStep : low_bits;
}

// A descending channel counts down from its maximum: its direction mask is all ones, and ~n is -n - 1.
template <class T, int Count, int Stride, class Constants>
BK_INLINE Vec<int32_t> apply_threshold(Vec<T> x, Constants constants, size_t thresholds_offset,
                                       size_t direction_masks_offset, size_t base_values_offset) {
  constexpr int kSpan = (2 << (31 - __builtin_clz(Count))) - 1;
  Vec<int32_t> reached = convert<int32_t>(search_thresholds<T, Count, kSpan>(x, constants, thresholds_offset));
  if constexpr (kSpan > Count) reached = min(reached, splat<int32_t>(Count));
  return (reached * Stride ^ constants.template load_row<int32_t>(direction_masks_offset)) +
         constants.template load_row<int32_t>(base_values_offset);
}

}  // namespace bk
