"""A mock of the part of XRT's Python binding that the driver uses. $RUN_STATE is how each run ends.

A buffer has separate host and device copies, so a missing synchronization gives a wrong result.
"""

import os
from enum import Enum
from pathlib import Path

import numpy as np
from simulated_kernel import exchange_words

xclBOSyncDirection = Enum("xclBOSyncDirection", "XCL_BO_SYNC_BO_TO_DEVICE XCL_BO_SYNC_BO_FROM_DEVICE")
ert_cmd_state = Enum("ert_cmd_state", "ERT_CMD_STATE_COMPLETED ERT_CMD_STATE_ABORT")


class device:
    def __init__(self, index):
        assert index == 0
        self.arguments = {}  # of each kernel's last start

    def load_xclbin(self, path):
        assert path.endswith(".xclbin") and Path(path).exists()
        return "uuid"


class bo:
    normal = object()

    def __init__(self, card, size, flags, group):
        assert isinstance(card, device) and flags is self.normal and group == 0
        self.on_host, self.on_device = np.zeros(size, np.int8), np.zeros(size, np.int8)

    def write(self, array, offset):
        self.on_host[offset : offset + array.nbytes] = array.view(np.int8)

    def read(self, size, offset):
        return self.on_host[offset : offset + size].copy()

    def sync(self, direction, size, offset):
        copies = self.on_host[offset : offset + size], self.on_device[offset : offset + size]
        source, target = copies if direction is xclBOSyncDirection.XCL_BO_SYNC_BO_TO_DEVICE else copies[::-1]
        target[:] = source


class kernel:
    def __init__(self, card, uuid, name):
        assert uuid == "uuid" and name in ("feed", "drain")
        self.card, self.name = card, name

    def group_id(self, argument_index):
        return {0: 0}[argument_index]

    def __call__(self, buffer, word_count):
        assert type(word_count) is int
        self.card.arguments[self.name] = buffer.on_device.view(np.uint64)[:word_count]
        return self

    def wait(self):
        if self.name == "feed":  # it blocks unless `drain` is running
            request, reply = self.card.arguments.pop("feed"), self.card.arguments.pop("drain")
            reply[:] = np.array(exchange_words(request), np.uint64)
        return ert_cmd_state[os.environ.get("RUN_STATE", "ERT_CMD_STATE_COMPLETED")]
