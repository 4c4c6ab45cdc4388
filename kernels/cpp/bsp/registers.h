// Memory-mapped registers.
#pragma once

#include <stdint.h>

namespace bk {

inline volatile uint32_t& get_register(uintptr_t address) { return *reinterpret_cast<volatile uint32_t*>(address); }

// Clears and sets bits of the register at `address`, then polls it until all bits of `ready_mask` read as set.
inline void modify_register(uintptr_t address, uint32_t clear_mask, uint32_t set_mask, uint32_t ready_mask) {
  get_register(address) = (get_register(address) & ~clear_mask) | set_mask;
  while ((get_register(address) & ready_mask) != ready_mask) {
  }
}

}  // namespace bk
