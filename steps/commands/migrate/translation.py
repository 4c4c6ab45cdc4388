"""The state and operations that the translators share: settings, boards, and a preview of the lowered layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx

from ...config.applicability import split_by_applicability
from ...config.board import AmdFpga, Board, load_board
from ...engine.files import Files
from ...errors import Error
from ...folding.stage import MAX_LANES
from ...hardware.compute_units import ComputeUnit, get_parallelism_limits
from ...ir.arrays import list_divisors, write_arrays
from ...ir.artifacts import DATASET, MODEL, MODEL_INPUTS, NETWORK
from ...ir.dataset import Dataset
from ...ir.layers import Layer, read_streamlined_layer
from ...ir.network import Node, Port
from ...ir.source_map import read_source_map
from ...streamline import DEFAULT_FPGA_BITS
from ...streamline.stage import streamline_model

BUILT_IN_AMD_BOARDS = ("pynq-z2", "ultra96", "zcu104", "alveo-u250")
# LUTs, 18-kbit block RAMs and DSPs of other devices that hls4ml and FINN are often used with.
DEVICE_RESOURCES = {
    "xc7z020": (53_200, 280, 220),
    "xczu3eg": (70_560, 432, 360),
    "xck26": (117_120, 288, 1_248),
    "xczu9eg": (274_080, 1_824, 2_520),
    "xcku115": (663_360, 4_320, 5_520),
    "xcu50": (872_000, 2_688, 5_952),
    "xcvu9p": (1_182_240, 4_320, 6_840),
    "xcu200": (1_182_240, 4_320, 6_840),
    "xcu280": (1_303_680, 4_032, 9_024),
    "xcvu13p": (1_728_000, 5_376, 12_288),
}
LARGEST_DEVICE = "xcvu13p"


class LoweredLayer(NamedTuple):
    """A layer that the model is lowered to."""

    node: Node
    layer: Layer
    source_tensor: str | None  # the model's tensor that corresponds to the layer's output


def _infer_family(part: str) -> str:
    """Return the family of the lower-case AMD ``part``: 7 series, UltraScale or UltraScale+."""
    if part.startswith("xc7"):
        return "xc7"
    return "xcu" if part.split("-")[0].rstrip("0123456789") in ("xcku", "xcvu") else "xcup"


@dataclass
class Translation:
    """The design settings that a translator has produced so far."""

    imported_model: Files  # the outputs of the import stage
    has_data: bool
    settings: dict[str, Any] = field(default_factory=dict)
    board_document: dict[str, Any] | None = None  # a board file for a part that no built-in board has
    notes: list[str] = field(default_factory=list)  # what was not translated, and why

    @cached_property
    def graph(self) -> onnx.GraphProto:
        return onnx.load_model_from_string(MODEL.read(self.imported_model)).graph

    @cached_property
    def input_ports(self) -> list[Port]:
        return MODEL_INPUTS.read(self.imported_model)

    def lower_for_preview(self, with_formats: bool = False) -> list[LoweredLayer]:
        """Return the model's layers on an FPGA. ``with_formats`` lowers it as if every layer had a `format`."""
        # The layers' structure does not depend on the calibration samples.
        samples = [np.ones((1, *port.shape), port.dtype) for port in self.input_ports]
        inputs = {**self.imported_model, **write_arrays(DATASET, Dataset(samples, None))}
        layer_settings = [("*", {"format": "ap_fixed<16,6>"})] if with_formats else []
        files = streamline_model(inputs, DEFAULT_FPGA_BITS, layer_settings, self.settings.get("inputs", {}))
        source_tensors = {mapping.tensor: mapping.source_name for mapping in read_source_map(files).mappings}
        return [
            LoweredLayer(node, read_streamlined_layer(files, node.identifier), source_tensors.get(node.output))
            for node in NETWORK.read(files).nodes
        ]

    def add_note(self, names: Sequence[str], reason: str) -> None:
        """Note that ``names`` were not translated for ``reason``. Do nothing if ``names`` is empty."""
        if names:
            self.notes.append(f"{', '.join(names)}: {reason}.")

    def restrict_to_board(self, board: Board | None) -> None:
        """Move the settings without effect into the notes. ``board`` is the user's choice, if there is one."""
        if board is None and "board" in self.settings:  # a translated board is an AMD FPGA
            return
        self.settings, inapplicable = split_by_applicability(self.settings, [board])
        if layers := {name: layer for name, layer in self.settings.pop("layers", {}).items() if layer}:
            self.settings["layers"] = layers
        entries = [f"{path}: {msgspec.json.encode(value).decode()}" for path, value in inapplicable.items()]
        self.add_note(entries, "these need an FPGA as `board`")

    def update_layer_settings(self, pattern: str, **values: Any) -> None:
        """Add ``values`` to the entry ``pattern`` of the `layers` setting."""
        self.settings.setdefault("layers", {}).setdefault(pattern, {}).update(values)

    def set_clock_period(self, period_ns: float) -> float:
        """Set `target.clock_mhz` from ``period_ns``, and return it."""
        if not period_ns > 0:
            raise Error(f"the clock period is {period_ns} ns, but it must be positive.")
        clock_mhz = round(1000 / period_ns, 3)
        self.settings["target"] = {"clock_mhz": clock_mhz}
        return clock_mhz

    def set_part(self, part: str, board_name: str | None = None) -> None:
        """Set `board` to the built-in board that has ``part``, or else to a new board file.

        If the configuration specifies ``board_name``, no built-in board with another name is used.
        """
        part_key = part.lower()
        for name in BUILT_IN_AMD_BOARDS:
            if board_name in (None, name):
                board = load_board(name, Path("configs/boards"))
                if isinstance(board, AmdFpga) and board.device.part.lower() == part_key:
                    self.settings["board"] = name
                    return
        known_device = next(filter(part_key.startswith, DEVICE_RESOURCES), None)
        resources = dict(zip(("luts", "brams", "dsps"), DEVICE_RESOURCES[known_device or LARGEST_DEVICE], strict=True))
        device = {"family": _infer_family(part_key), "part": part}
        self.settings["board"] = part_key
        self.board_document = {"device": device, "resources": resources, "clock_mhz": 100}
        self.notes.append(f"{board_name or part}: its board file has no `system`, so the build ends at the kernel.")
        if known_device is None:
            self.notes.append(f"{part}: its resource counts are unknown. Correct `resources` in its board file.")

    def set_folding(self, lowered: LoweredLayer, lane_count: int, preferred_pe: int | None = None) -> ComputeUnit:
        """Set the smallest folding with pe * simd >= ``lane_count``, or else the largest. Return the layer's unit."""
        limits = get_parallelism_limits(lowered.layer)
        foldings = [
            (pe, simd)
            for pe in list_divisors(limits.pe)
            for simd in list_divisors(limits.simd)
            if pe * simd <= MAX_LANES
        ]
        candidates = [pair for pair in foldings if math.prod(pair) >= lane_count] or [max(foldings, key=math.prod)]
        pe, simd = min(candidates, key=lambda pair: (math.prod(pair), pair[0] != preferred_pe))
        self.update_layer_settings(lowered.node.name, pe=pe, simd=simd)
        return ComputeUnit(lowered.layer, pe, simd)

    def set_target_fps(
        self, layers: list[LoweredLayer], folded_units: list[ComputeUnit], clock_mhz: float, max_fps: float = math.inf
    ) -> float:
        """Set `target.fps` to the throughput that ``folded_units`` allow, at most ``max_fps``, and return it.

        The ``layers`` without an explicit folding are then folded to match that throughput.
        """
        units = list(folded_units)
        for lowered in layers:
            if lowered.node.partition == "core":
                limits = get_parallelism_limits(lowered.layer)
                if limits.pe * limits.simd <= MAX_LANES:
                    units.append(ComputeUnit(lowered.layer, limits.pe, limits.simd))
        fps = min(max_fps, math.floor(clock_mhz * 1e6 / max(unit.initiation_interval for unit in units)))
        self.settings["target"]["fps"] = fps
        return fps
