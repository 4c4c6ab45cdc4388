"""Runs a firmware image in an emulator: its start-up code up to ``bitkiln_serve``, then the network on each sample."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from ..engine.files import Files
from ..errors import Error
from ..ir.arrays import Array
from ..ir.artifacts import NETWORK
from ..runtime.execute import create_saturation_error
from ..targets.cpus import CPUS
from ..tools.elf import ElfImage
from ..tools.machine import Machine, UnicornMachine
from ..tools.qemu import QemuMachine
from .artifacts import EMULATED_ELF, IMAGE_ELF, LAYOUT
from .program import MIN_STACK_BYTES, QEMU_MACHINE

STACK_FILL_BYTE = b"\xa5"  # the stack's high-water mark is the lowest byte that no longer has this value
MAX_MEASURED_STACK_BYTES = 8 * MIN_STACK_BYTES
STATUS_INVALID_INPUT = 3  # kInvalidInput in kernels/cpp/bsp/slip_protocol.h


class ExecutionTrace(NamedTuple):
    """The intermediate results and the cost of one sample."""

    layer_outputs: list[Array]
    layer_instructions: list[int]  # each count includes the call of the layer's kernel
    total_instructions: int
    stack_bytes: int


class Emulator:
    """Calls the network of the image in ``files`` directly, without the board's peripherals."""

    def __init__(self, files: Files, qemu_machine: str | None = None) -> None:
        """Load the image. If ``qemu_machine`` is set, run it on that Arm machine even if unicorn supports the CPU."""
        self._network, self._layout = NETWORK.read(files), LAYOUT.read(files)
        self._image = ElfImage(EMULATED_ELF.read_optional(files) or IMAGE_ELF.read(files))
        self._symbols, self._cpu = self._image.symbols, CPUS[self._layout.cpu]
        self._qemu_machine = qemu_machine

    def run_samples(self, inputs: Sequence[Array], saturate: bool) -> list[Array]:
        """Return the network's outputs for ``inputs``. Unless ``saturate``, raise an error if a sample saturates."""
        sample_count = len(inputs[0])
        tensors = [self._network.tensors[port.tensor] for port in self._network.outputs]
        outputs = [np.empty((sample_count, tensor.size), tensor.type.dtype) for tensor in tensors]
        with self._boot_machine() as machine:
            for index in range(sample_count):
                machine.run_until(*self._prepare_call(machine, [x[index] for x in inputs]))
                status = machine.read_register("argument")
                if status == STATUS_INVALID_INPUT:
                    raise Error(f"sample {index} contains NaN, infinity, or an integer outside its input's range.")
                if status and not saturate:
                    raise create_saturation_error(index)
                for y, port in zip(outputs, self._network.outputs, strict=True):
                    y[index] = self._read_tensor(machine, port.tensor)
        return outputs

    def trace_sample(self, sample: Sequence[Array]) -> ExecutionTrace:
        """Run ``sample``, which has one array per input, and record each layer's output and instruction count."""
        layer_outputs, layer_instructions = [], []
        with self._boot_machine() as machine:
            stack_top = machine.read_register("stack")
            stack_bottom = max(self._symbols["bitkiln_stack_end"], stack_top - MAX_MEASURED_STACK_BYTES)
            machine.write_memory(stack_bottom, STACK_FILL_BYTE * (stack_top - stack_bottom))
            address, return_address = self._prepare_call(machine, sample)
            initial_count = previous_count = machine.count_instructions()
            for node, call in zip(self._network.nodes, self._layout.calls, strict=True):
                kernel_address = self._symbols[call.symbol]
                machine.run_until(address, kernel_address)
                address = machine.read_register("link") & ~1  # without Arm's Thumb bit
                machine.run_until(kernel_address, address)
                layer_outputs.append(self._read_tensor(machine, node.output))
                count = machine.count_instructions()
                layer_instructions.append(count - previous_count)
                previous_count = count
            if address != return_address:
                machine.run_until(address, return_address)
            stack_bytes = len(machine.read_memory(stack_bottom, stack_top - stack_bottom).lstrip(STACK_FILL_BYTE))
            total_instructions = machine.count_instructions() - initial_count
        return ExecutionTrace(layer_outputs, layer_instructions, total_instructions, stack_bytes + -stack_bytes % 8)

    def _create_machine(self) -> Machine:
        if self._qemu_machine or self._cpu.unicorn_model is None:
            return QemuMachine(self._image, self._qemu_machine or QEMU_MACHINE)
        return UnicornMachine(self._image, self._cpu.unicorn_model, self._layout.ram.origin, self._layout.ram.bytes)

    @contextmanager
    def _boot_machine(self) -> Iterator[Machine]:
        """Yield a machine that has run the start-up code, and has not yet accessed a peripheral."""
        with closing(self._create_machine()) as machine:
            machine.write_register("stack", self._symbols["bitkiln_stack_top"])
            machine.run_until(self._symbols["bitkiln_reset"], self._symbols["bitkiln_serve"])
            yield machine

    def _prepare_call(self, machine: Machine, sample: Sequence[Array]) -> tuple[int, int]:
        """Write ``sample`` and the registers for a call of the network, and return its entry and return addresses."""
        arena_address, return_address = self._symbols["bitkiln_arena"], self._symbols["bitkiln_serve"]
        for x, port in zip(sample, self._network.inputs, strict=True):
            machine.write_memory(arena_address + self._layout.tensor_offsets[port.tensor], x.tobytes())
        machine.write_register("argument", arena_address)
        thumb_bit = 1 if self._cpu.is_arm else 0
        machine.write_register("link", return_address | thumb_bit)
        return self._symbols["bitkiln_network"], return_address

    def _read_tensor(self, machine: Machine, tensor_index: int) -> Array:
        tensor = self._network.tensors[tensor_index]
        address = self._symbols["bitkiln_arena"] + self._layout.tensor_offsets[tensor_index]
        return np.frombuffer(machine.read_memory(address, tensor.bytes), tensor.type.dtype)
