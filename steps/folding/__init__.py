"""Chooses each layer's parallelism and each FIFO's depth for an FPGA, from shapes and types alone."""

from collections.abc import Mapping

from ..config.board import AnyFpga
from ..config.settings import Settings
from ..engine.step import Step
from ..errors import Error
from ..ir.artifacts import LAYER, NETWORK, PORT_FORMATS
from ..ir.network import Network


def plan_folding(
    streamlined: Step,
    network: Network,
    layers: Mapping[str, Step],
    settings: Settings,
    board: AnyFpga,
    clock_mhz: float,
) -> Step:
    """Return the step that outputs the dataflow graph and the ports. ``layers`` has each layer's thresholds step."""
    inputs = streamlined.select(NETWORK)
    params: dict[str, object] = {"family": board.family}
    fps, overrides = settings.target.fps, settings.select_layer_settings("pe", "simd")
    tools: tuple[str, ...] = ()
    if settings.io == "parallel":
        if overrides:
            raise Error(
                f"layers: {overrides[0][0]!r} sets `pe` or `simd`, but `io: parallel` unrolls every layer. "
                "Remove the setting, or use `io: stream`."
            )
        if fps and fps > clock_mhz * 1e6:
            raise Error(
                f"target: fps={fps:,.0f} exceeds the clock frequency of {clock_mhz:g} MHz, and `io: parallel` accepts "
                "one sample per cycle. Lower `fps`, or raise `clock_mhz`."
            )
        action = "folding.parallel:connect_unrolled_core"
    else:
        for node in network.get_nodes("core"):
            # The arrays of a Rearrange are offsets, which retraining does not change.
            artifact = LAYER if node.primitive_name == "Rearrange" else LAYER.structure
            inputs |= layers[node.identifier].select(artifact, prefix=f"{node.identifier}/")
        params |= {
            "resources": board.resources,
            "max_cycles": int(clock_mhz * 1e6 / fps) if fps else None,
            "use_dsps": board.uses_dsps(settings.dsps),
            "overrides": overrides,
        }
        action, tools = "folding.stage:fold_network", ("numpy",)
    graph = Step(streamlined.design, "codegen", "circuit", action, inputs, params, tools)
    inputs = {"": graph, **streamlined.select(PORT_FORMATS)}
    return Step(streamlined.design, "codegen", "folding", "folding.ports:add_port_formats", inputs)
