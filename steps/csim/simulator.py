"""Loads a design's library and runs it. No Python code runs per sample or per layer."""

import ctypes
import itertools
import threading
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from ..engine.files import Files, compute_digest
from ..engine.processes import count_cores
from ..engine.temporary import create_temporary_directory
from ..errors import Error
from ..ir.arrays import Array
from ..ir.artifacts import KERNEL_DATA, KERNEL_INFO, NETWORK
from ..ir.memory_planner import KernelMemoryRequirements, plan_memory
from ..ir.types import Float
from ..runtime.execute import SaturationError
from ..runtime.ports import from_tensors, require_finite, to_tensors
from .artifacts import LIBRARY, get_kernel_prefix

ALIGNMENT = 64
OVERRUN_BYTES = 256  # kernels access this far past the end of a buffer; see kernels/cpp/common/vector.h
TILE_BYTES = 96 * 1024
TILE_SIZES = (48, 24, 12, 6, 4, 2, 1)  # in samples; 48 is a multiple of every register tile's row count
MIN_BYTES_PER_THREAD = 2**22  # of memory accesses; less work takes less time than starting a thread
CHUNKS_PER_THREAD = 64
MAX_SAMPLES = 2**31 - 1
STATUS_NOT_FINITE = -1  # the runner's other statuses are 0, or 1 + the index of the first layer that saturated

_libraries: dict[str, ctypes.CDLL] = {}


def _load_library(content: bytes) -> ctypes.CDLL:
    """Load the library under the name of its digest, since the dynamic loader caches libraries by path."""
    digest = compute_digest(content)
    if digest not in _libraries:
        with create_temporary_directory() as directory:
            (path := directory / f"{digest}.so").write_bytes(content)
            try:
                _libraries[digest] = ctypes.CDLL(str(path))
            except OSError as error:
                raise Error(
                    f"cannot load the C simulation library ({error}). Set TMPDIR to a directory that allows execution."
                ) from None
    return _libraries[digest]


def _allocate_buffer(size: int, content: bytes = b"") -> Array:
    """Return an aligned, zero-filled buffer of at least ``size + OVERRUN_BYTES`` bytes that starts with ``content``."""
    allocation = np.zeros(size + ALIGNMENT + OVERRUN_BYTES, np.uint8)
    buffer = allocation[-allocation.ctypes.data % ALIGNMENT :]
    buffer[: len(content)] = np.frombuffer(content, np.uint8)
    return buffer


class _Kernel(NamedTuple):
    function: Any
    data: Array
    scratch_bytes: int  # per sample


class _Program(NamedTuple):
    """A ``Program`` of kernels/cpp/host/runner.cpp with its own arena. Only one thread at a time may use it."""

    address: c_void_p
    buffers: list[Array]  # keeps the memory that the program points to allocated


class Simulator:
    """Runs a compiled network on the host, from the files of ``collect_simulator_inputs``. It is thread-safe."""

    def __init__(self, files: Files, saturate: bool = False) -> None:
        self.network = network = NETWORK.read(files)
        self._saturate = saturate
        library = _load_library(LIBRARY.read(files))
        self._runner = library.bitkiln_run
        self._kernels = []
        for node in network.nodes:
            prefix = get_kernel_prefix(node.identifier)
            info, data = KERNEL_INFO.read(files, prefix), KERNEL_DATA.read(files, prefix)
            self._kernels.append(_Kernel(library[info.symbol], _allocate_buffer(len(data), data), info.scratch_bytes))
        tensors = [*(port.tensor for port in network.inputs), *(node.output for node in network.nodes)]
        tensor_bytes = [network.tensors[tensor].bytes for tensor in tensors]
        weight_bytes = [len(kernel.data) for kernel in self._kernels]
        # A tile's activations should stay in the cache, unless reading the weights again would cost more.
        max_tile_size = max(TILE_BYTES, max(weight_bytes, default=0) // 4) // max(tensor_bytes)
        self._tile_size = next((size for size in TILE_SIZES if size <= max_tile_size), 1)
        self._bytes_per_sample = sum(tensor_bytes) + sum(weight_bytes) // 8
        self._idle_programs: list[_Program] = []
        self._output_specs = [
            (port.shape, np.dtype(network.tensors[port.tensor].type.dtype)) for port in network.outputs
        ]
        self._converts_outputs = any(
            dtype != port.dtype for (_, dtype), port in zip(self._output_specs, network.outputs, strict=True)
        )
        # The runner itself validates float32 inputs. Integer inputs, marked None, always need a range check.
        self._input_specs = [
            (port.shape, np.dtype(np.float32) if isinstance(network.tensors[port.tensor].type, Float) else None)
            for port in network.inputs
        ]

    def predict(self, x: Any, threads: int | None = None) -> Array | list[Array]:
        """Implement ``Design.predict`` for the csim engine: return the outputs for the samples ``x``."""
        inputs = x if type(x) is list else [x]
        if not self._matches_input_specs(inputs):
            inputs = to_tensors(self.network, x)
        outputs = self.run_network(inputs, threads, self._saturate)
        if self._converts_outputs:
            return from_tensors(self.network, outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def _matches_input_specs(self, inputs: list[Any]) -> bool:
        """Return whether the runner can read ``inputs`` without conversion."""
        if len(inputs) != len(self._input_specs):
            return False
        for x, (shape, dtype) in zip(inputs, self._input_specs):  # noqa: B905 - strict= makes zip several times slower
            if type(x) is not np.ndarray or x.dtype is not dtype or x.shape[1:] != shape or not x.ndim:
                return False
            if not x.flags.c_contiguous or len(x) != len(inputs[0]):
                return False
        return True

    def run_network(self, inputs: Sequence[Array], threads: int | None = None, saturate: bool = True) -> list[Array]:
        """Return the output tensors for ``inputs``, which must be contiguous and have the input tensors' dtypes."""
        sample_count = len(inputs[0])
        if sample_count > MAX_SAMPLES:
            raise Error(f"the input has {sample_count:,} samples; the limit for one call is {MAX_SAMPLES:,}.")
        outputs = [np.empty((sample_count, *shape), dtype) for shape, dtype in self._output_specs]
        arrays = ctypes.py_object((*inputs, *outputs))
        if sample_count * self._bytes_per_sample < 2 * MIN_BYTES_PER_THREAD:
            status = self._run_range(arrays, 0, sample_count)
        else:
            status = self._run_in_threads(arrays, sample_count, threads or count_cores())
        if status == STATUS_NOT_FINITE:
            require_finite(self.network, [x.reshape(sample_count, -1) for x in inputs])
            raise Error(
                "the input arrays were modified during the simulation. Pass a copy that no other thread writes."
            )
        if status and not saturate:
            raise self._find_saturation(arrays, sample_count)
        return outputs

    def _find_saturation(self, arrays: object, sample_count: int) -> SaturationError:
        """Return the error for the first row that saturates, which is found by bisection."""
        begin, end = 0, sample_count
        while end - begin > 1:
            middle = (begin + end) // 2
            begin, end = (begin, middle) if self._run_range(arrays, begin, middle) else (middle, end)
        node = self.network.nodes[self._run_range(arrays, begin, end) - 1]
        return SaturationError(f"layer {node.name!r} saturated on row {begin}.", begin)

    def _run_range(self, arrays: object, begin: int, end: int) -> int:
        """Run the samples [begin, end) of ``arrays``, and return the runner's status."""
        try:
            program = self._idle_programs.pop()
        except IndexError:
            program = self._create_program()
        status: int = self._runner(program.address, arrays, begin, end)
        self._idle_programs.append(program)
        return status

    def _run_in_threads(self, arrays: object, sample_count: int, thread_count: int) -> int:
        """Run all samples in dynamically scheduled chunks, and return the lowest nonzero status, or 0.

        Returning to Python between chunks also lets it raise KeyboardInterrupt.
        """
        min_chunk_size = max(MIN_BYTES_PER_THREAD // self._bytes_per_sample, self._tile_size)
        chunk_size = max(min_chunk_size, sample_count // (thread_count * CHUNKS_PER_THREAD))
        chunk_size -= chunk_size % self._tile_size
        starts, statuses, exceptions = itertools.count(0, chunk_size), {0}, list[BaseException]()

        def run_chunks() -> None:
            try:
                while not exceptions and (start := next(starts)) < sample_count:
                    statuses.add(self._run_range(arrays, start, min(start + chunk_size, sample_count)))
            except BaseException as error:
                exceptions.append(error)

        chunk_count = -(-sample_count // chunk_size)
        workers = [threading.Thread(target=run_chunks) for _ in range(min(thread_count, chunk_count) - 1)]
        for worker in workers:
            worker.start()
        run_chunks()
        for worker in workers:
            worker.join()
        if exceptions:
            raise exceptions[0]
        return min(statuses - {0}, default=0)

    def _create_program(self) -> _Program:
        """Allocate an arena for one tile, and the tables of the runner's ``Call``, ``Port`` and ``Program`` structs."""
        network = self.network
        port_tensors = [port.tensor for port in (*network.inputs, *network.outputs)]
        arena_tensors = {tensor for node in network.nodes for tensor in node.inputs}
        arena_tensors |= {port.tensor for port in network.inputs}
        # An output that nothing else reads is written straight to the caller's array. The values are port indices.
        direct_outputs = {
            tensor: index
            for index, tensor in enumerate(port_tensors)
            if tensor not in arena_tensors and port_tensors.count(tensor) == 1
        }
        requirements = [
            KernelMemoryRequirements(
                kernel.scratch_bytes * self._tile_size + OVERRUN_BYTES if kernel.scratch_bytes else 0
            )
            for kernel in self._kernels
        ]
        memory = plan_memory(network, requirements, self._tile_size, ALIGNMENT, external_tensors=direct_outputs)
        arena = _allocate_buffer(memory.size)
        base_address = arena.ctypes.data
        addresses = {tensor: base_address + offset for tensor, offset in memory.tensor_offsets.items()}
        buffers = [arena]

        def allocate_table(rows: Sequence[object]) -> int:
            buffers.append(np.array(rows, np.int64))
            return buffers[-1].ctypes.data

        calls = [
            (
                ctypes.cast(kernel.function, c_void_p).value,
                kernel.data.ctypes.data,
                allocate_table([addresses[tensor] for tensor in node.inputs]),
                addresses.get(node.output, 0),
                base_address + scratch_offset,
                direct_outputs.get(node.output, 0),
            )
            for node, kernel, scratch_offset in zip(network.nodes, self._kernels, memory.scratch_offsets, strict=True)
        ]
        ports = [
            (addresses.get(tensor, 0), network.tensors[tensor].bytes, isinstance(network.tensors[tensor].type, Float))
            for tensor in port_tensors
        ]
        counts = len(calls), len(network.inputs), len(ports), self._tile_size
        # The offsets of a tuple's items and of a numpy array's data pointer, which the runner reads directly.
        object_offsets = tuple.__basicsize__, object.__basicsize__
        address = allocate_table([allocate_table(calls), allocate_table(ports), *counts, *object_offsets])
        return _Program(c_void_p(address), buffers)

    def run_layers(self, inputs: Sequence[Array]) -> dict[int, Array]:
        """Return every tensor of the network for ``inputs``, by index, as [samples, elements]."""
        tensors = {port.tensor: x for port, x in zip(self.network.inputs, inputs, strict=True)}
        for index, node in enumerate(self.network.nodes):
            tensors[node.output] = self.run_layer(index, [tensors[tensor] for tensor in node.inputs])
        return tensors

    def run_layer(self, index: int, inputs: Sequence[Array]) -> Array:
        """Return the output of the layer ``index`` for ``inputs``. All arrays are [samples, elements]."""
        kernel, sample_count = self._kernels[index], len(inputs[0])
        tensor = self.network.tensors[self.network.nodes[index].output]
        output = np.empty((sample_count, tensor.size), tensor.type.dtype)
        buffers = [_allocate_buffer(x.nbytes, x.tobytes()) for x in inputs]
        scratch = _allocate_buffer(kernel.scratch_bytes * sample_count)
        input_addresses = (c_int64 * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
        pointers = (c_void_p(array.ctypes.data) for array in (output, kernel.data, scratch))
        kernel.function(input_addresses, *pointers, sample_count)
        return output
