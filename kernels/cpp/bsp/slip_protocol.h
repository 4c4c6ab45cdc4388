// The device side of the serial protocol (docs/boards.md): SLIP frames that end in a CRC-16.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace bk {

enum Status : uint8_t { kOk = 0, kSaturated = 1, kBadFrame = 2, kInvalidInput = 3 };

struct ArenaSpan {
  size_t offset, bytes;  // the offset is relative to the arena
};

// Uart must provide the blocking functions `static uint8_t read_byte()` and `static void write_byte(uint8_t)`.
template <class Uart>
class SlipProtocol {
 public:
  // Reads one frame into the `inputs` spans of `arena`. Returns false if its CRC or its length is wrong.
  template <size_t N>
  bool receive_request(uint8_t* arena, const ArenaSpan (&inputs)[N]) {
    size_t input_index = 0, byte_index = 0, trailer_bytes = 0;
    bool is_escaped = false;
    crc_ = 0xFFFF;
    for (;;) {
      uint8_t byte = Uart::read_byte();
      if (byte == kEnd) {
        if (input_index + byte_index > 0) return input_index == N && trailer_bytes == 2 && crc_ == 0;
        is_escaped = false;  // an empty frame only resynchronizes the receiver
        continue;
      }
      if (is_escaped) {
        byte = byte == kEscapedEnd ? kEnd : kEscape;
        is_escaped = false;
      } else if (byte == kEscape) {
        is_escaped = true;
        continue;
      }
      update_crc(byte);
      if (input_index == N) {
        ++trailer_bytes;
      } else {
        arena[inputs[input_index].offset + byte_index] = byte;
        if (++byte_index == inputs[input_index].bytes) ++input_index, byte_index = 0;
      }
    }
  }

  // Sends one frame: the `outputs` spans of `arena`, unless `status` is an error, and then `status`.
  template <size_t N>
  void send_response(const uint8_t* arena, const ArenaSpan (&outputs)[N], Status status) {
    crc_ = 0xFFFF;
    for (size_t output_index = 0; output_index < N && status <= kSaturated; ++output_index) {
      for (size_t i = 0; i < outputs[output_index].bytes; ++i) send_byte(arena[outputs[output_index].offset + i]);
    }
    send_byte(status);
    const uint16_t crc = crc_;
    send_byte(crc >> 8);
    send_byte(crc & 0xFF);
    Uart::write_byte(kEnd);
  }

 private:
  static constexpr uint8_t kEnd = 0xC0, kEscape = 0xDB, kEscapedEnd = 0xDC, kEscapedEscape = 0xDD;

  void update_crc(uint8_t byte) {
    crc_ ^= byte << 8;
    for (int bit = 0; bit < 8; ++bit) crc_ = crc_ & 0x8000 ? crc_ << 1 ^ 0x1021 : crc_ << 1;
  }

  void send_byte(uint8_t byte) {
    update_crc(byte);
    if (byte == kEnd || byte == kEscape) {
      Uart::write_byte(kEscape);
      byte = byte == kEnd ? kEscapedEnd : kEscapedEscape;
    }
    Uart::write_byte(byte);
  }

  uint16_t crc_;
};

}  // namespace bk
