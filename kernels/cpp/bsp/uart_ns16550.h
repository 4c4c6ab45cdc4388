// A 16550 UART with a register stride of one byte.
#pragma once

#include <stdint.h>

namespace bk {

template <uintptr_t Address, uint32_t ClockHz, uint32_t Baud>
struct Uart {
  enum Register { kData = 0, kDividerHigh = 1, kLineControl = 3, kLineStatus = 5 };
  static constexpr uint8_t kDataReady = 1, kTransmitEmpty = 1 << 5, kEightBits = 3, kDivisorLatchAccess = 1 << 7;

  static volatile uint8_t& get_register(Register index) { return reinterpret_cast<volatile uint8_t*>(Address)[index]; }

  static void initialize() {
    constexpr uint32_t kDivider = (ClockHz + 8 * Baud) / (16 * Baud);
    get_register(kLineControl) = kDivisorLatchAccess;
    get_register(kData) = kDivider & 0xFF;
    get_register(kDividerHigh) = kDivider >> 8;
    get_register(kLineControl) = kEightBits;
  }

  static uint8_t read_byte() {
    while (!(get_register(kLineStatus) & kDataReady)) {
    }
    return get_register(kData);
  }

  static void write_byte(uint8_t byte) {
    while (!(get_register(kLineStatus) & kTransmitEmpty)) {
    }
    get_register(kData) = byte;
  }
};

}  // namespace bk
