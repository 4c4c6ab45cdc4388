"""A mock of the part of PYNQ 3.1 that the driver uses. $FCLK0_MHZ is the clock that the overlay gets."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from simulated_kernel import exchange_words

Clocks = SimpleNamespace(fclk0_mhz=1000.0)


class Buffer(np.ndarray):
    def freebuffer(self):
        self[:] = 0xDEAD


class Channel:
    def transfer(self, buffer):
        assert isinstance(buffer, Buffer)
        self.buffer = buffer

    def wait(self):
        assert self.buffer.size


class Overlay:
    def __init__(self, path):
        assert path.endswith(".bit") and Path(path).with_suffix(".hwh").exists()
        Clocks.fclk0_mhz = float(os.environ.get("FCLK0_MHZ", 95.238))
        self.dma = SimpleNamespace(sendchannel=Channel(), recvchannel=Channel())
        self.dma.recvchannel.wait = self.receive_reply

    def receive_reply(self):
        self.dma.recvchannel.buffer[:] = np.array(exchange_words(self.dma.sendchannel.buffer), np.uint64)


def allocate(shape, dtype):
    return np.zeros(shape, dtype).view(Buffer)
