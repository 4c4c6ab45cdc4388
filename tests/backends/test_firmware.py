"""Tests firmware images in unicorn, in QEMU, and through their serial ports."""

import os
import subprocess
from collections import defaultdict
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest

import bitkiln
from bitkiln.config.board import load_board
from bitkiln.runtime.serial_driver import BAD_FRAME, OK, decode_frame, encode_frame
from bitkiln.targets.cpus import CPUS
from bitkiln.tools.elf import ElfImage
from bitkiln.tools.machine import UnicornMachine
from support.firmware import build_firmware, load_emulator, start_qemu_board
from support.models import ModelBuilder, create_mlp, create_mlp_model, to_list
from support.random_graphs import RandomGraph, get_seeds
from support.tflite_models import TfliteModelBuilder, build_small_network

BOARDS = ["mps2-an386", "mps3-an547", "nucleo-g0b1re", "virt-rv32"]


@pytest.fixture
def board(request, find_executable):
    """Return the parametrized board's name, or skip the test if its emulator is not installed."""
    if request.param == "mps3-an547":
        find_executable("qemu-system-arm")
    return request.param


def assert_firmware_matches_csim(design, x):
    """Assert that the firmware and the C simulation of ``design`` predict identical outputs for ``x``."""
    for actual, expected in zip(to_list(design.predict(x, "firmware")), to_list(design.predict(x)), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("board", BOARDS, indirect=True)
@pytest.mark.parametrize("seed", get_seeds(4))
def test_firmware_matches_c_simulation(seed, board):
    graph = RandomGraph(200 + 1000 * BOARDS.index(board) + seed, quantized=seed % 4 != 3, row_count=10)
    bits = 8 if seed % 8 < 4 else 16
    settings = {} if graph.quantized else {"bits": bits, "tolerance": 1, "data": graph.save_data()}
    assert_firmware_matches_csim(
        bitkiln.build(graph.to_model(*graph.outputs), board=board, **settings), graph.input_values
    )


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m7", "cortex-m55"])
def test_custom_board_with_relocated_memories(cpu, project, find_executable):
    if cpu == "cortex-m55":
        find_executable("qemu-system-arm")
    project.write_board(
        "custom", like="disco-l476vg", cpu=cpu, flash={"origin": 0x08004000}, ram={"origin": 0x24000100}
    )
    for dtype in ("int8", "float32"):
        model = TfliteModelBuilder(dtype=dtype)
        model.assert_predictions_match(
            bitkiln.build(model.save_model(build_small_network(model)), board="custom"), ["firmware"]
        )


@pytest.mark.parametrize("board", BOARDS[:3], indirect=True)
@pytest.mark.parametrize(("bits", "stored_bits"), [(1, 1), (2, 2), (3, 4), (4, 4)])
def test_narrow_weights_stay_packed(bits, stored_bits, board):
    net = ModelBuilder(bits)
    x = net.add_quant(net.add_input(net.draw_normal(3, 128, 2, 2)), 0.25, 8, signed=bits % 2 == 1)
    y = net.add_node(
        "Conv", x, net.add_quant(net.draw_normal(128, 1, 3, 3), 0.5, bits), group=128, pads=[1] * 4, name="depthwise"
    )
    y = net.add_node("Flatten", net.add_quant(y, 1, 8, signed=bits % 2 == 1))
    y = net.add_node("MatMul", y, net.add_quant(net.draw_normal(512, 64), 0.5, bits), name="dense")
    design = net.build_and_compare(y, engines=["firmware"], board=board)
    size = Path("artifacts/model/codegen/firmware/dense/data.bin").stat().st_size
    assert 0 <= size - 512 * 64 * stored_bits // 8 < 1024
    assert design.report()["firmware"]["flash_bytes"] < size + 20_000


@pytest.mark.parametrize("board", BOARDS[:2], indirect=True)
def test_extreme_sums_do_not_overflow(board):
    """The DSP microkernel keeps only 24 bits of every second sum within a chunk."""
    model = TfliteModelBuilder()
    outputs = [
        model.add_dense(model.add_input(rows, 1016, sample_count=2, zero_point=127), 6, gain=0.004) for rows in (1, 3)
    ]
    for x in model.samples:
        x[0], x[1] = -128, 127
    for buffer in model.buffers[1::2]:
        buffer.data = np.repeat(np.int8([127, -127, -127, 127, 127, 127]), 1016).view(np.uint8)
    model.assert_predictions_match(bitkiln.build(model.save_model(*outputs), board=board), ["csim", "firmware"])


def test_outputs_overlap_inputs_in_the_arena():
    model = TfliteModelBuilder()
    y = x = model.add_input(24, 24, 8, sample_count=2)
    for outputs, kernel, groups in ((8, 3, 1), (8, 3, 0), (16, 1, 1), (16, 3, 0), (8, 1, 1)):
        y = model.add_conv(y, outputs, (kernel, kernel), groups=groups)
    design = bitkiln.build(model.save_model(y), board="mps2-an386")
    model.assert_predictions_match(design, ["firmware"])
    assert design.report()["firmware"]["ram_bytes"] < 2.5 * np.prod(x.shape)  # the factor is 4 without overlap


def test_ram_and_flash_overflows_are_reported(project):
    project.write_board("tiny", like="mps2-an386", ram={"bytes": 1200})
    with pytest.raises(
        bitkiln.Error, match=r"needs \d+ bytes of RAM .* has 1,200 bytes. RAM usage peaks at layer 'fc1'"
    ):
        bitkiln.build(create_mlp_model(sizes=(80, 8, 6, 4)), board="tiny").make("firmware")
    for size, description in ((300, "the weights"), (1200, "code and weights")):
        project.write_board("tiny", like="mps2-an386", flash={"bytes": size})
        with pytest.raises(
            bitkiln.Error, match=rf"{description} take [\d,]+ bytes, .* {size:,} bytes of flash. Layer 'fc1' has"
        ):
            bitkiln.build(create_mlp_model(sizes=(80, 8, 6, 4)), board="tiny").make("firmware")


def test_unicorn_instruction_counts_match_qemu(find_executable):
    find_executable("qemu-system-arm")
    model = TfliteModelBuilder()
    design = bitkiln.build(model.save_model(build_small_network(model)), board="mps2-an386")
    directory, sample = build_firmware(design), [model.samples[0][0]]
    actual = load_emulator(directory, directory / "net.elf").trace_sample(sample)
    expected = load_emulator(directory, directory / "net.elf", qemu_machine="mps2-an386").trace_sample(sample)
    assert actual.layer_instructions == expected.layer_instructions
    assert actual.total_instructions == expected.total_instructions
    assert actual.stack_bytes == expected.stack_bytes
    report = design.report()["firmware"]
    assert list(report["layers"]) == [node.name for node in design.network.nodes]
    assert 0 <= report["instructions"] - sum(report["layers"].values()) < 20
    assert report["stack_bytes"] == actual.stack_bytes


@pytest.mark.slow
def test_qemu_version_change_reruns_image_step(project, find_executable, tmp_path):
    qemu = find_executable("qemu-system-arm")
    project.write_design("net", create_mlp_model([0], (4, 2)), board="mps3-an547")
    project.run_doit("firmware:net")
    wrapper = tmp_path / "qemu-system-arm"
    wrapper.write_text(f'#!/bin/sh\n[ $1 = --version ] && echo QEMU emulator version 99.1 || exec "{qemu}" "$@"\n')
    wrapper.chmod(0o755)
    project.run_doit("firmware:net", env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert project.read_step_names("ran") == {"firmware:result"}
    assert '"qemu-system-arm": "99.1"' in Path("artifacts/net/firmware/manifest.json").read_text()
    without_qemu = os.environ | {"PATH": ""}
    project.run_doit("csim:net", env=without_qemu)
    assert "apt install qemu-system-arm" in project.run_doit("firmware:net", env=without_qemu, expect_failure=True)


class MockStm32:
    """The clock, GPIO and USART2 registers of an STM32L476 or STM32G0B1, as their reference manuals specify them.

    The USART receives the next of ``requests`` once the firmware has answered the previous one.
    """

    RCC_CR, RCC_CFGR, RCC_PLLCFGR, FLASH_ACR = 0x40021000, 0x40021008, 0x4002100C, 0x40022000
    USART_CR1, USART_BRR, USART_ISR, USART_RDR, USART_TDR = 0x40004400, 0x4000440C, 0x4000441C, 0x40004424, 0x40004428
    TRANSMIT_EMPTY, RECEIVE_NOT_EMPTY = 0x80, 0x20

    def __init__(self, is_l4, requests):
        self.is_l4, self.pending_requests, self.delivered_count = is_l4, requests, 0
        self.receive_buffer, self.transmitted = bytearray(), bytearray()
        self.gpio_base, self.pins = (0x48000C00, (5, 6)) if is_l4 else (0x50000000, (2, 3))
        reset_values = {self.RCC_CR: 0x63 if is_l4 else 0x500, self.RCC_PLLCFGR: 0x1000, self.gpio_base: 0xFFFFFFFF}
        self.registers = defaultdict(int, reset_values)

    def get_bits(self, address, first_bit, width=1):
        """Return ``width`` bits, starting at ``first_bit``, of the register at ``address``."""
        return self.registers[address] >> first_bit & (1 << width) - 1

    def compute_clock_hz(self):
        """Return the system clock's frequency. If the PLL drives it, assert that the PLL is configured."""
        pll_selector = 3 if self.is_l4 else 2
        if self.get_bits(self.RCC_CFGR, 0, 2) != pll_selector:
            return 4e6 if self.is_l4 else 16e6
        pll = self.RCC_PLLCFGR
        assert self.get_bits(pll, 0, 2) == 2 and self.get_bits(self.RCC_CR, 8) and self.get_bits(self.RCC_CR, 24)
        assert self.get_bits(pll, 24 if self.is_l4 else 28)
        divisor = 2 * self.get_bits(pll, 25, 2) + 2 if self.is_l4 else self.get_bits(pll, 29, 3) + 1
        return 16e6 / (self.get_bits(pll, 4, 3) + 1) * self.get_bits(pll, 8, 7) / divisor

    def assert_usart_is_configured(self):
        """Assert that the USART is enabled at 115200 baud, and that its pins select their alternate function."""
        assert self.get_bits(self.USART_CR1, 0, 4) == 0xD
        assert abs(self.compute_clock_hz() / self.registers[self.USART_BRR] / 115200 - 1) < 0.01
        for pin in self.pins:
            assert self.get_bits(self.gpio_base, 2 * pin, 2) == 2
            assert self.get_bits(self.gpio_base + 0x20, 4 * pin, 4) == (7 if self.is_l4 else 1)

    def read_register(self, engine, offset, size, page):
        """Handle unicorn's MMIO read at ``page + offset``. Stop ``engine`` once all requests are answered."""
        address = page + offset
        if address == self.RCC_CR:  # an oscillator is ready as soon as it is enabled
            return self.registers[address] | self.get_bits(address, 8) << 10 | self.get_bits(address, 24) << 25
        if address == self.RCC_CFGR:
            return self.registers[address] | self.get_bits(address, 0, 2) << (2 if self.is_l4 else 3)
        if address == self.USART_ISR:
            if not self.receive_buffer and self.transmitted.count(0xC0) == self.delivered_count:
                if self.pending_requests:
                    self.receive_buffer += self.pending_requests.pop(0)
                    self.delivered_count += 1
                else:
                    engine.emu_stop()
            return self.TRANSMIT_EMPTY | (self.RECEIVE_NOT_EMPTY if self.receive_buffer else 0)
        if address == self.USART_RDR:
            self.assert_usart_is_configured()
            return self.receive_buffer.pop(0)
        return self.registers[address]

    def write_register(self, engine, offset, size, value, page):
        """Handle unicorn's MMIO write, and assert that the peripheral's clock and the flash latency allow it."""
        address = page + offset
        if page == self.USART_CR1 & ~0xFFF:
            assert self.get_bits(self.RCC_CR + (0x58 if self.is_l4 else 0x3C), 17)
        if page == self.gpio_base & ~0xFFF:
            assert self.get_bits(self.RCC_CR + 0x4C, 3) if self.is_l4 else self.get_bits(self.RCC_CR + 0x34, 0)
        self.registers[address] = value
        assert self.compute_clock_hz() <= (self.get_bits(self.FLASH_ACR, 0, 3) + 1) * (16e6 if self.is_l4 else 24e6)
        if address == self.USART_TDR:
            self.transmitted.append(value)


@pytest.mark.parametrize("name", ["disco-l476vg", "nucleo-g0b1re"])
def test_stm32_serves_repeated_requests(name):
    net = ModelBuilder()
    product = net.add_node("MatMul", net.add_input(np.float32([[10], [40], [10]])), np.float32([[2.5]]))
    paths = bitkiln.build(net.to_model(net.add_node("Add", product, np.float32([3]))), board=name).make("firmware")
    image = ElfImage(next(path for path in paths if path.suffix == ".elf").read_bytes())
    board = load_board(name, Path())
    machine = UnicornMachine(image, CPUS[board.cpu].unicorn_model, board.ram.origin, board.ram.bytes)
    requests = [encode_frame(b"?"), *(encode_frame(x.tobytes()) for x in net.input_values[0])]
    chip = MockStm32(name == "disco-l476vg", requests)
    for page in {address & ~0xFFF for address in (chip.RCC_CR, chip.FLASH_ACR, chip.USART_CR1, chip.gpio_base)}:
        machine.engine.mmio_map(page, 0x1000, chip.read_register, page, chip.write_register, page)
    stack_top, reset_handler = np.frombuffer(image.flash[:8], "<u4").tolist()
    machine.write_register("stack", stack_top)
    machine.engine.emu_start(reset_handler, 0, count=10**6)
    replies = [decode_frame(reply + b"\xc0") for reply in bytes(chip.transmitted).split(b"\xc0")[:-1]]
    assert replies == [bytes([BAD_FRAME]), *(np.float32(value).tobytes() + bytes([OK]) for value in (28, 103, 28))]
    assert chip.compute_clock_hz() == board.clock_mhz * 1e6


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    ("board", "suffix"),
    [*(("mps2-an386", suffix) for suffix in (".elf", ".hex", ".bin")), ("mps3-an547", ".elf"), ("virt-rv32", ".elf")],
)
def test_serial_driver_predicts_with_image_in_qemu(board, suffix, find_executable):
    net, output = create_mlp(sizes=(12, 2100, 60, 4))  # over 64 KiB, so Intel HEX needs extended addresses
    paths = bitkiln.build(net.to_model(output), board=board).make("firmware")
    image = next(path for path in paths if path.suffix == suffix)
    connect = run_path(str(image.with_name("driver.py")))["connect"]
    if suffix == ".hex":
        subprocess.run([find_executable("objcopy"), "-I", "ihex", "-O", "binary", image, "from hex.bin"], check=True)
        image = "from hex.bin"
    with start_qemu_board(find_executable, board, image) as port, connect(port) as driver:
        np.testing.assert_array_equal(driver.predict(net.input_values[0]), output.value)
        assert driver.predict(net.input_values[0][:0]).shape == (0, 4)
