"""Runs samples through a compiled core."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..engine.files import Files
from ..engine.sandbox import create_sandbox
from ..errors import Error
from ..hardware.artifacts import DATAFLOW_GRAPH
from ..ir.arrays import Array
from ..runtime.bit_packing import pack_stream, unpack_stream
from .artifacts import GATE_LIST, ROM_PATHS, SIMULATOR, VERILOG_PREFIX


class SimulationResult(NamedTuple):
    """What a core produced for a sequence of samples."""

    outputs: list[Array]
    saturated: bool
    completion_cycles: list[int]  # the cycle of each sample's last output beat


class CoreSimulator:
    """Runs a compiled core. A call returns the outputs, and whether a layer saturated."""

    def __init__(self, files: Files) -> None:
        self.circuit = DATAFLOW_GRAPH.read(files)
        rom_paths = enumerate(ROM_PATHS.read(files), 1)
        self._files = {f"rom{number}.hex": files[VERILOG_PREFIX + path] for number, path in rom_paths}
        self._files |= {name: files[name] for name in (SIMULATOR.name, GATE_LIST.name) if name in files}

    def __call__(self, inputs: list[Array]) -> tuple[list[Array], bool]:
        return self.run_samples(inputs)[:2]

    def run_samples(self, inputs: Sequence[Array], stall_seed: int = 0) -> SimulationResult:
        """Stream ``inputs`` back to back. With a nonzero ``stall_seed``, all ports stall at random."""
        ports, sample_count = self.circuit.ports, len(inputs[0])
        if not sample_count:
            return SimulationResult(
                [np.empty((0, stream.size), stream.type.dtype) for stream in ports.outputs], False, []
            )
        beats = {
            f"s{index}.bin": pack_stream(stream, x)
            for index, (stream, x) in enumerate(zip(ports.inputs, inputs, strict=True))
        }
        timeout_cycles = (
            2 * (self.circuit.max_latency + self.circuit.initiation_interval) + 4096
        )  # without any transfer
        arguments = sample_count, stall_seed, timeout_cycles, len(self.circuit.saturating_layers) + 1
        with create_sandbox(self._files | beats) as sandbox:
            (sandbox.directory / SIMULATOR.name).chmod(0o700)
            report = json.loads(sandbox.run_tool("the RTL simulator", [f"./{SIMULATOR.name}", *map(str, arguments)]))
            if len(cycles := report["completion_cycles"]) < sample_count:
                raise Error(f"internal error: the core deadlocked after {len(cycles)} of {sample_count} samples.")
            outputs = [
                unpack_stream(stream, sandbox.read_file(f"m{index}.bin")) for index, stream in enumerate(ports.outputs)
            ]
        return SimulationResult(outputs, report["saturated"], cycles)
