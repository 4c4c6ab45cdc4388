"""Helpers for the tests of firmware images and libraries."""

import os
import subprocess
import tty
from contextlib import contextmanager

import numpy as np

from bitkiln.firmware.artifacts import IMAGE_ELF, LAYOUT
from bitkiln.firmware.emulator import Emulator
from bitkiln.ir.artifacts import DRIVER_PREFIX, NETWORK

WARNING_FLAGS = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]


def run_command(*command, **options):
    """Run ``command``, assert that it succeeds with an empty stderr, and return its stdout."""
    result = subprocess.run(command, capture_output=True, **options)
    assert not result.returncode and not result.stderr, result.stderr.decode()
    return result.stdout


def build_firmware(design):
    """Build the firmware stage of ``design``, and return its output directory."""
    return design.make("firmware")[0].parent


def build_library(design):
    """Build the firmware stage of ``design``, and return the library's directory."""
    return build_firmware(design) / "library"


def serialize_samples(arrays):
    """Return ``arrays``, one per port, in the format of the library's example: all ports of each sample in turn."""
    return b"".join(np.ascontiguousarray(x).tobytes() for sample in zip(*arrays, strict=True) for x in sample)


def load_emulator(firmware_directory, elf_path, qemu_machine=None):
    """Return an emulator for the image at ``elf_path``, with the network and layout in ``firmware_directory``."""
    files = {
        IMAGE_ELF.name: elf_path.read_bytes(),
        NETWORK.name: (firmware_directory / DRIVER_PREFIX / NETWORK.name).read_bytes(),
        LAYOUT.name: (firmware_directory / "program" / LAYOUT.name).read_bytes(),
    }
    return Emulator(files, qemu_machine)


@contextmanager
def start_qemu_board(find_executable, board, image_path):
    """Run the image at ``image_path`` on QEMU's model of ``board``, and yield the path of its serial port."""
    if board == "virt-rv32":
        command = [find_executable("qemu-system-riscv32"), "-M", "virt", "-bios", "none"]
    else:
        command = [find_executable("qemu-system-arm"), "-M", board]
    options = "-display none -monitor none -nic none -serial stdio -kernel"
    board_end, host_end = os.openpty()
    tty.setraw(host_end)
    with subprocess.Popen([*command, *options.split(), image_path], stdin=board_end, stdout=board_end) as qemu:
        try:
            yield os.ttyname(host_end)
        finally:
            qemu.kill()
            os.close(board_end)
            os.close(host_end)
