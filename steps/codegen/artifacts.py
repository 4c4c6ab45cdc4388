"""The FPGA files that no other stage reads by name, and the templates that both planning and the actions name."""

from ..artifact import Artifact

SHELL_SOURCE = Artifact("shell.v", bytes)
CORE_STUB_SOURCE = Artifact("core_stub.v", bytes)  # the core as a black box, for synthesizing the shell alone
TESTBENCH_SOURCE = Artifact("testbench.v", bytes)
HLS_LAYER_HEADER = Artifact("layer.h", bytes)


def declare_test_vectors(port: str) -> Artifact[bytes]:
    """Return the artifact with the testbench's beats at ``port``, such as ``s0``, one per line."""
    return Artifact(f"{port}.hex", bytes)


# In templates/verilog.
LAYER_TEMPLATE = "layer.v.j2"
EDGE_TEMPLATE = "edge.v.j2"
UNROLLED_TEMPLATE = "parallel.v.j2"
CORE_TEMPLATE = "core.v.j2"
UART_SHELL_TEMPLATE = "shell.v.j2"
TOP_TEMPLATE = "top.v.j2"
DMA_SHELL_TEMPLATE = "kernel.v.j2"
TESTBENCH_TEMPLATE = "testbench.v.j2"
# The template that LAYER_TEMPLATE includes, by primitive name. A core has no Softmax.
PRIMITIVE_TEMPLATES = {
    "MatVec": "dot.v.j2",
    "Product": "dot.v.j2",
    "Pool": "pool.v.j2",
    "Binary": "binary.v.j2",
    "Rearrange": "rearrange.v.j2",
    "ArgMax": "argmax.v.j2",
    "Map": "map.v.j2",
}

# In templates/hls. Each of the project's templates generates the file of its name without ".j2".
HLS_LAYER_TEMPLATE = "layer.h.j2"
HLS_PROJECT_TEMPLATES = ("core.h.j2", "core.cpp.j2", "testbench.cpp.j2", "build.tcl.j2", "wrapper.v.j2")
