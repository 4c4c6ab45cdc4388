// Simulates a board under Verilator: bytes from standard input go to the rx pin, and the tx pin to standard output.
#include <poll.h>
#include <unistd.h>

#include <cstdlib>

#include "Vtop.h"

int main(int, char** arguments) {
  const int cycles_per_bit = atoi(arguments[1]);
  Vtop top;
  int send_cycles_left = 0, frame = 0, receive_cycles_left = 0;
  unsigned char received = 0;
  top.rx = 1;
  for (long cycle = 0;; ++cycle) {
    pollfd input{0, POLLIN, 0};
    unsigned char byte;
    if (!send_cycles_left && cycle > 2000 && cycle % 64 == 0 && poll(&input, 1, 0)) {
      if (read(0, &byte, 1) != 1) return 0;
      frame = 1 << 9 | byte << 1, send_cycles_left = 10 * cycles_per_bit;
    }
    if (send_cycles_left) top.rx = frame >> (9 - --send_cycles_left / cycles_per_bit) & 1;
    top.clock = 0, top.eval();
    top.clock = 1, top.eval();
    if (!receive_cycles_left && !top.tx) receive_cycles_left = 9 * cycles_per_bit + cycles_per_bit / 2;
    if (receive_cycles_left && --receive_cycles_left % cycles_per_bit == 0) {
      if (receive_cycles_left) received = received >> 1 | top.tx << 7;
      else if (!top.tx || write(1, &received, 1) != 1) return 1;
    }
  }
}
