// Map: a layer that only applies its activation.
#pragma once

#include "epilogue.h"

namespace bk {

template <class L>
BK_INLINE int run_map(const void* const* inputs, void* output, const uint8_t* data, uint8_t*, int sample_count) {
  const auto* x = static_cast<const typename L::Input0*>(inputs[0]);
  Epilogue<L> epilogue(output);
  epilogue.write_all(data, sample_count, [&](size_t i, auto) { return convert<typename L::Accumulator>(load(x + i)); });
  return epilogue.has_saturated();
}

}  // namespace bk
