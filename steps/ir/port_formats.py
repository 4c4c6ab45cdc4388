"""The encoding of values at a core's ports: ``value = scale * (code - zero_point)``. docs/fpga.md specifies it."""

from msgspec import Struct


class InputFormat(Struct, frozen=True):
    """Defines how a model input is quantized for its port. A list has one value per channel."""

    name: str
    shape: tuple[int, ...]
    channels_last: bool  # whether the port moves the first axis of `shape` to the end
    scale: float | list[float]
    zero_point: float | list[float]
    rounding: str
    rounding_offset: float | list[float] = 0  # the part of zero_point that is added after rounding


class OutputFormat(Struct, frozen=True):
    """Defines how the codes at a port are converted to a model output."""

    name: str
    shape: tuple[int, ...]
    channels_last: bool
    scale: float
    zero_point: float
    postprocessing: str | None = None  # "softmax" or "top1", over each vector of `classes` consecutive elements
    classes: int | None = None


class PortFormats(Struct, frozen=True):
    """The formats of a core's ports, in the order of the model's inputs and outputs."""

    inputs: tuple[InputFormat, ...]
    outputs: tuple[OutputFormat, ...]
