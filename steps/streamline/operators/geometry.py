"""Converts ONNX's window attributes and channels-first tensors to the windows and images of the primitives."""

from collections.abc import Sequence

from ...errors import Error, require
from ...ir.layers import Axis, Window
from ..values import Value

AUTO_PAD_MODES = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
ATTRIBUTE_LIMIT = 2**24  # exclusive


def get_axis_attribute(name: str, values: Sequence[int] | None, length: int, minimum: int = 1) -> list[int]:
    """Return the ``length`` validated ``values`` of the attribute ``name``. Each defaults to ``minimum``."""
    values = values or [minimum] * length
    is_valid = len(values) == length and minimum <= min(values) <= max(values) < ATTRIBUTE_LIMIT
    require(is_valid, name, values, f"It must have {length} integers from {minimum} to {ATTRIBUTE_LIMIT - 1}.")
    return list(values)


def get_spatial_shape(x: Value) -> tuple[int, ...]:
    """Return the sizes of the one or two spatial axes of the channels-first tensor ``x``."""
    if len(x.shape) not in (3, 4):
        raise Error(f"the input has shape {x.shape}, but only 1D and 2D windows are supported.")
    return x.shape[2:]


def compute_window_axes(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: list[int] | None,
    dilations: list[int] | None,
    pads: list[int] | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[tuple[Axis, int]]:
    """Return the window along each spatial axis of ``sizes``, and the trailing padding that the model specifies."""
    rank = len(sizes)
    require(auto_pad in AUTO_PAD_MODES, "auto_pad", auto_pad, f"Use one of {', '.join(AUTO_PAD_MODES)}.")
    require(auto_pad == "NOTSET" or not any(pads or []), "pads", pads, f"It conflicts with auto_pad={auto_pad!r}.")
    kernel_shape = get_axis_attribute("kernel_shape", kernel_shape, rank)
    pads = get_axis_attribute("pads", pads, 2 * rank, minimum=0)
    strides, dilations = get_axis_attribute("strides", strides, rank), get_axis_attribute("dilations", dilations, rank)
    axes = []
    for size, kernel_size, stride, dilation, pad_before, pad_after in zip(
        sizes, kernel_shape, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        dilated_size = (kernel_size - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total_padding = max((-(-size // stride) - 1) * stride + dilated_size - size, 0)
            pad_before = total_padding // 2 if auto_pad == "SAME_UPPER" else total_padding - total_padding // 2
            pad_after = total_padding - pad_before
        padded_size = pad_before + size + pad_after
        last_start = padded_size - dilated_size
        output_size = (-(-last_start // stride) if ceil_mode and auto_pad == "NOTSET" else last_start // stride) + 1
        if ceil_mode and (output_size - 1) * stride >= size + pad_before:  # no window starts in the trailing padding
            output_size -= 1
        if output_size < 1:
            raise Error(f"the dilated kernel size {dilated_size} exceeds the padded input size {padded_size}.")
        axes.append((Axis(size, output_size, kernel_size, stride, dilation, pad_before), pad_after))
    return axes


def to_image(x: Value, axes: Sequence[Axis]) -> tuple[Value, Window]:
    """Return ``x`` as [rows, columns, channels], and its window. Axis 0 of ``x`` is merged into the channels."""
    rows, columns = axes if len(axes) == 2 else (Axis(1, 1), axes[0])
    window = Window(rows, columns, x.shape[0] * x.shape[1])
    return x.create_view(lambda elements: elements.reshape(-1, rows.size, columns.size).transpose(1, 2, 0)), window


def from_image(image: Value, original: Value) -> Value:
    """Return ``image`` in the channels-first layout of ``original``, the tensor that ``to_image`` converted."""
    sizes = image.shape[4 - len(original.shape) : 2]
    return image.create_view(lambda elements: elements.transpose(2, 0, 1).reshape(original.shape[0], -1, *sizes))
