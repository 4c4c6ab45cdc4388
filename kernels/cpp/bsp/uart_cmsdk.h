// The APB UART of Arm's Cortex-M System Design Kit.
#pragma once

#include <stdint.h>

namespace bk {

template <uintptr_t Address, uint32_t ClockHz, uint32_t Baud>
struct Uart {
  enum Register { kData, kStatus, kControl, kInterrupts, kDivider };
  static constexpr uint32_t kTransmitFull = 1, kReceiveFull = 2, kEnableTxRx = 3;

  static volatile uint32_t& get_register(Register index) {
    return reinterpret_cast<volatile uint32_t*>(Address)[index];
  }

  static void initialize() {
    get_register(kDivider) = (ClockHz + Baud / 2) / Baud;
    get_register(kControl) = kEnableTxRx;
    [[maybe_unused]] const uint32_t discarded =
        get_register(kData);  // QEMU delivers pending input only after this read
  }

  static uint8_t read_byte() {
    while (!(get_register(kStatus) & kReceiveFull)) {
    }
    return get_register(kData);
  }

  static void write_byte(uint8_t byte) {
    while (get_register(kStatus) & kTransmitFull) {
    }
    get_register(kData) = byte;
  }
};

}  // namespace bk
