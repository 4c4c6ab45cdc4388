// The USART of the STM32 families that have separate receive and transmit data registers: L4, G0, F7 and later.
#pragma once

#include "registers.h"

namespace bk {

template <uintptr_t Address, uint32_t ClockHz, uint32_t Baud>
struct Uart {
  enum Register {
    kControl1 = 0x00,
    kControl3 = 0x08,
    kDivider = 0x0C,
    kStatus = 0x1C,
    kReceiveData = 0x24,
    kTransmitData = 0x28
  };
  static constexpr uint32_t kReceiveNotEmpty = 1 << 5, kTransmitEmpty = 1 << 7, kEnableUsartTxRx = 0xD,
                            kOverrunDisable = 1 << 12;

  static void initialize() {
    get_register(Address + kDivider) = (ClockHz + Baud / 2) / Baud;
    get_register(Address + kControl3) = kOverrunDisable;  // the frame's CRC detects a lost byte
    get_register(Address + kControl1) = kEnableUsartTxRx;
  }

  static uint8_t read_byte() {
    while (!(get_register(Address + kStatus) & kReceiveNotEmpty)) {
    }
    return get_register(Address + kReceiveData);
  }

  static void write_byte(uint8_t byte) {
    while (!(get_register(Address + kStatus) & kTransmitEmpty)) {
    }
    get_register(Address + kTransmitData) = byte;
  }
};

}  // namespace bk
