// Binary: an elementwise function of two tensors. Integer operands may first be multiplied to a common scale, or mapped
// through a lookup table.
#pragma once

#include "epilogue.h"

namespace bk {

template <class L, class Input>
BK_INLINE Vec<typename L::Accumulator> load_operand(const Input* x, [[maybe_unused]] const uint8_t* data,
                                                    [[maybe_unused]] int operand_index) {
  if constexpr (L::kHasTables) {
    return gather(get_pointer<int32_t>(data, L::kTablesOffset) + 256 * operand_index,
                  convert<int32_t>(load(reinterpret_cast<const uint8_t*>(x))));
  } else {
    return convert<typename L::Accumulator>(load(x));
  }
}

template <class L>
BK_INLINE int run_binary(const void* const* inputs, void* output, const uint8_t* data, uint8_t*, int sample_count) {
  using Accumulator = typename L::Accumulator;
  const auto* left = static_cast<const typename L::Input0*>(inputs[0]);
  const auto* right = static_cast<const typename L::Input1*>(inputs[1]);
  Epilogue<L> epilogue(output);
  epilogue.write_all(data, sample_count, [&](size_t i, auto constants) {
    Vec<Accumulator> a = load_operand<L>(left + i, data, 0), b = load_operand<L>(right + i, data, 1);
    if constexpr (L::kHasMultipliers) {
      a *= convert<Accumulator>(constants.template load_row<int32_t>(L::kMultipliersOffset, 0));
      b *= convert<Accumulator>(constants.template load_row<int32_t>(L::kMultipliersOffset, 1));
    }
    return combine<L::kFunction>(a, b);
  });
  return epilogue.has_saturated();
}

}  // namespace bk
