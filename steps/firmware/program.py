"""Plans a microcontroller's memory, and generates the main program and the linker script."""

from collections.abc import Sequence

from ..config.board import Microcontroller, Region
from ..engine.files import Files
from ..errors import Error
from ..ir.artifacts import KERNEL_DATA, KERNEL_INFO, NETWORK, KernelInfo
from ..ir.memory_planner import KernelMemoryRequirements, plan_memory
from ..ir.network import Network, Port
from ..ir.types import Integer, Tensor
from ..targets.cpus import CPUS
from ..tools.jinja import render_template
from .artifacts import (
    EMULATED_LINKER_SCRIPT,
    LAYOUT,
    LINKER_SCRIPT,
    LINKER_SCRIPT_TEMPLATE,
    MAIN_SOURCE,
    MAIN_TEMPLATE,
    KernelCall,
    MemoryLayout,
)

ALIGNMENT = 8
MIN_STACK_BYTES = 1024  # no kernel recurses or keeps more than a register tile on the stack
# QEMU's only machine with Helium. An image that does not fit its TCM's addresses is linked a second time, for its DDR.
QEMU_MACHINE = "mps3-an547"
QEMU_ITCM, QEMU_DTCM = Region(origin=0, bytes=0x80000), Region(origin=0x20000000, bytes=0x80000)
QEMU_DDR_CODE, QEMU_DDR_DATA = Region(origin=0x60000000, bytes=0x10000000), Region(origin=0x70000000, bytes=0x10000000)


def generate_program(files: Files, board: Microcontroller) -> Files:
    """Return the memory layout, the main program and the linker scripts that run the network on ``board``."""
    network, cpu = NETWORK.read(files), CPUS[board.cpu]
    layout = _plan_layout(network, [KERNEL_INFO.read(files, f"{node.identifier}/") for node in network.nodes], board)
    check_flash_capacity(layout, layout.weight_bytes, "the weights")

    def list_spans(ports: Sequence[Port]) -> list[tuple[int, int]]:
        return [(layout.tensor_offsets[port.tensor], network.tensors[port.tensor].bytes) for port in ports]

    def render_linker_script(flash: Region, ram: Region) -> bytes:
        return render_template(files[LINKER_SCRIPT_TEMPLATE], flash=flash, ram=ram, arena_bytes=layout.arena_bytes)

    spans = {"kInputs": list_spans(network.inputs), "kOutputs": list_spans(network.outputs)}
    main_source = render_template(files[MAIN_TEMPLATE], files, board=board, cpu=cpu, layout=layout, port_spans=spans)
    outputs = MAIN_SOURCE.write(main_source) | LAYOUT.write(layout)
    outputs |= LINKER_SCRIPT.write(render_linker_script(board.flash, board.ram))
    if cpu.unicorn_model is None and not (QEMU_ITCM.contains(board.flash) and QEMU_DTCM.contains(board.ram)):
        outputs |= EMULATED_LINKER_SCRIPT.write(render_linker_script(QEMU_DDR_CODE, QEMU_DDR_DATA))
    return outputs


def concatenate_weights(layout: MemoryLayout, files: Files) -> bytes:
    """Return the data of all layers in ``files``, each at its offset in ``layout``."""
    weights = bytearray()
    for call in layout.calls:
        weights += bytes(call.data_offset - len(weights)) + KERNEL_DATA.read(files, f"{call.identifier}/")
    return bytes(weights.ljust(layout.weight_bytes, b"\0"))


def check_flash_capacity(layout: MemoryLayout, required_bytes: int, description: str) -> None:
    """Raise Error if ``required_bytes``, the size of what ``description`` names, exceeds the board's flash."""
    if required_bytes <= layout.flash.bytes:
        return
    message = f"{description} take {required_bytes:,} bytes, but the board has {layout.flash.bytes:,} bytes of flash."
    if layout.largest_layer:
        data_bytes, name = layout.largest_layer
        message += f" Layer {name!r} has the most weights, {data_bytes:,} bytes."
    raise Error(message)


def _plan_layout(network: Network, kernels: Sequence[KernelInfo], board: Microcontroller) -> MemoryLayout:
    """Assign the offsets of all tensors, scratch buffers and layer data. Raise Error if they exceed the board's RAM."""
    lanes = CPUS[board.cpu].isa.lanes
    overrun_bytes = 16 * lanes if lanes > 1 else 0  # see kernels/cpp/common/vector.h
    requirements = [
        KernelMemoryRequirements(
            kernel.scratch_bytes + overrun_bytes if kernel.scratch_bytes else 0,
            kernel.overlap_offsets,
            kernel.is_pinned,
        )
        for kernel in kernels
    ]
    memory = plan_memory(network, requirements, 1, ALIGNMENT)
    arena_bytes, offsets = memory.size + overrun_bytes, memory.tensor_offsets
    if arena_bytes + MIN_STACK_BYTES > board.ram.bytes:
        message = (
            f"the model needs {arena_bytes:,} bytes of RAM plus {MIN_STACK_BYTES:,} bytes of stack, "
            f"but the board has {board.ram.bytes:,} bytes."
        )
        if network.nodes:
            message += f" RAM usage peaks at layer {network.nodes[memory.peak_node_index].name!r}."
        raise Error(message)

    calls, data_offset = [], 0
    for node, kernel, scratch_offset in zip(network.nodes, kernels, memory.scratch_offsets, strict=True):
        input_offsets = [offsets[tensor] for tensor in node.inputs]
        calls.append(
            KernelCall(node.identifier, kernel.symbol, input_offsets, offsets[node.output], scratch_offset, data_offset)
        )
        data_offset += kernel.data_bytes + -kernel.data_bytes % ALIGNMENT
    inputs = [(offsets[port.tensor], network.tensors[port.tensor]) for port in network.inputs]
    layer_sizes = [(kernel.data_bytes, node.name) for kernel, node in zip(kernels, network.nodes, strict=True)]
    return MemoryLayout(
        cpu=board.cpu,
        flash=board.flash,
        ram=board.ram,
        arena_bytes=arena_bytes,
        weight_bytes=max(data_offset + overrun_bytes, ALIGNMENT),
        tensor_offsets=offsets,
        checked_inputs=[(offset, tensor) for offset, tensor in inputs if _can_hold_invalid_values(tensor)],
        calls=calls,
        largest_layer=max(layer_sizes, default=None),
    )


def _can_hold_invalid_values(tensor: Tensor) -> bool:
    """Return whether some bit pattern of the tensor's dtype is not finite, or is outside its integer type."""
    return not isinstance(tensor.type, Integer) or tensor.type.level_count < 256**tensor.type.bytes
