// Validation of a caller's inputs. Kernels assume finite floats, and integers within the range of their declared type.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace bk {

// Tests the exponent bits, because -ffinite-math-only removes floating-point comparisons that detect NaN or infinity.
inline bool are_finite(const uint8_t* floats, size_t count) {
  constexpr uint32_t kExponentMask = 0x7F800000;
  const auto* words = reinterpret_cast<const uint32_t*>(floats);
  for (size_t i = 0; i < count; ++i) {
    if ((words[i] & kExponentMask) == kExponentMask) return false;
  }
  return true;
}

template <class T>
inline bool are_in_range(const uint8_t* integers, size_t count, T min_value, T max_value, bool is_bipolar) {
  const auto* values = reinterpret_cast<const T*>(integers);
  for (size_t i = 0; i < count; ++i) {
    if (values[i] < min_value || values[i] > max_value || (is_bipolar && values[i] == 0)) return false;
  }
  return true;
}

}  // namespace bk
