"""Translates FINN's dataflow_build_config.json and folding_config.json."""

import math
import re
from typing import Any

from ...hardware.compute_units import ComputeUnit
from ...ir.layers import MatVec
from .translation import LoweredLayer, Translation

# The part of each of FINN's boards, and the board's name in bitkiln if it is built in.
BOARDS = {
    "Pynq-Z2": ("xc7z020clg400-1", "pynq-z2"),
    "Ultra96": ("xczu3eg-sbva484-1-e", "ultra96"),
    "ZCU104": ("xczu7ev-ffvc1156-2-e", "zcu104"),
    "U250": ("xcu250-figd2104-2L-e", "alveo-u250"),
    "Pynq-Z1": ("xc7z020clg400-1", "Pynq-Z1"),
    "Ultra96-V2": ("xczu3eg-sbva484-1-i", "Ultra96-V2"),
    "ZCU102": ("xczu9eg-ffvb1156-2-e", "ZCU102"),
    "KV260_SOM": ("xck26-sfvc784-2LV-c", "KV260_SOM"),
}
DEFAULT_PERIOD_NS = 10
TRANSLATED_KEYS = {"board", "fpga_part", "synth_clk_period_ns", "target_fps", "folding_config_file"}
# The names of FINN's nodes with weights, in all of its versions, by whether the nodes are depthwise.
MATVEC_NODE_PATTERNS = {
    False: re.compile(r"(MVAU?|MatrixVectorActivation|StreamingFCLayer_Batch)(_hls|_rtl)?_\d+"),
    True: re.compile(r"(VVAU?|VectorVectorActivation|Vector_Vector_Activate_Batch)(_hls|_rtl)?_\d+"),
}


def is_build_config(document: dict[str, Any]) -> bool:
    """Return whether ``document`` has the keys of a dataflow_build_config.json."""
    return not document.keys().isdisjoint(("synth_clk_period_ns", "generate_outputs"))


def is_folding_config(document: dict[str, Any]) -> bool:
    """Return whether ``document`` has the keys of a folding_config.json."""
    return "Defaults" in document or any(isinstance(node, dict) and "PE" in node for node in document.values())


def translate_configs(build_config: dict[str, Any], folding_config: dict[str, Any], translation: Translation) -> None:
    """Add the board, clock, folding and throughput of the two configurations to ``translation``."""
    if build_config.get("board") in BOARDS:
        translation.set_part(*BOARDS[build_config["board"]])
    elif build_config.get("fpga_part"):
        translation.set_part(str(build_config["fpga_part"]))
    elif build_config.get("board"):
        translation.notes.append(f"board {build_config['board']}: its part is unknown. Set `board`.")
    else:
        translation.notes.append("board: the configuration specifies none. Set `board`.")
    clock_mhz = translation.set_clock_period(float(build_config.get("synth_clk_period_ns") or DEFAULT_PERIOD_NS))

    layers, units, handled_nodes = translation.lower_for_preview(), list[ComputeUnit](), {"Defaults"}
    for is_depthwise, pattern in MATVEC_NODE_PATTERNS.items():
        node_names = _sort_node_names([name for name in folding_config if pattern.fullmatch(name)])
        handled_nodes.update(node_names)
        matvecs = [
            lowered
            for lowered in layers
            if isinstance(primitive := lowered.layer.primitive, MatVec) and primitive.is_depthwise == is_depthwise
        ]
        if len(node_names) != len(matvecs):  # nodes are matched to layers by position only
            translation.add_note(node_names, f"the model has {len(matvecs)} such layers, not {len(node_names)}")
            continue
        for name, lowered in zip(node_names, matvecs, strict=True):
            units.append(_translate_folding(name, folding_config[name], lowered, translation))
    target_fps = build_config.get("target_fps")
    if units or target_fps:
        fps = translation.set_target_fps(layers, units, clock_mhz, target_fps or math.inf)
        if target_fps and fps < target_fps:
            translation.notes.append(f"target_fps {target_fps}: this folding reaches {fps:,} samples/s.")

    other_nodes = [name for name in folding_config if name not in handled_nodes]
    translation.add_note(other_nodes, "bitkiln fuses or folds these nodes automatically")
    attributes = {key for name in handled_nodes & folding_config.keys() for key in folding_config[name]}
    reason = "weights are always in block RAM, and FIFO depths are computed"
    translation.add_note(sorted(attributes - {"PE", "SIMD"}), reason)
    translation.add_note([key for key in build_config if key not in TRANSLATED_KEYS], "there is no equivalent setting")


def _translate_folding(
    node_name: str, attributes: dict[str, Any], lowered: LoweredLayer, translation: Translation
) -> ComputeUnit:
    pe, simd = int(attributes.get("PE", 1)), int(attributes.get("SIMD", 1))
    unit = translation.set_folding(lowered, pe * simd, pe)
    if (unit.pe, unit.simd) != (pe, simd):
        actual = f"layer {lowered.node.name} has pe {unit.pe} and simd {unit.simd}"
        translation.notes.append(f"PE {pe}, SIMD {simd} of {node_name}: {actual}.")
    return unit


def _sort_node_names(names: list[str]) -> list[str]:
    """Return ``names`` in graph order: by their numbers if those are unique, else unchanged.

    FINN numbers its HLS and RTL nodes separately, and writes all nodes in graph order.
    """
    numbers = [int(name.rpartition("_")[2]) for name in names]
    return [name for _, name in sorted(zip(numbers, names, strict=True))] if len(set(numbers)) == len(names) else names
