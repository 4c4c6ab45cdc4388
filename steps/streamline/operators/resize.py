"""Resize and Upsample: each output element copies one input element, or interpolates two along each axis."""

from collections.abc import Callable

import numpy as np

from ...errors import Error, require
from ...ir.arrays import Array
from ..arithmetic import emit_binary
from ..builder import Builder
from ..values import Value, require_size
from .registry import normalize_axis, register_operator

NEAREST_MODES: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _compute_input_coordinates(mode: str, input_size: int, output_size: int, scale: np.float32) -> Array:
    """Return the input coordinate of each output index, in float32 as in ONNX runtimes, so that ties agree."""
    indices = np.arange(output_size, dtype=np.float32)
    half_pixel = (indices + 0.5) / scale - 0.5
    coordinates = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": half_pixel + input_size / 2 * (1 - output_size / (input_size * scale)),
        "pytorch_half_pixel": half_pixel if output_size > 1 else np.zeros_like(half_pixel),
        "align_corners": indices * (input_size - 1) / max(output_size - 1, 1),
        "asymmetric": indices / scale,
        "tf_half_pixel_for_nn": (indices + 0.5) / scale,
    }
    require(mode in coordinates, "coordinate_transformation_mode", mode, f"Use one of {', '.join(coordinates)}.")
    return np.asarray(coordinates[mode])


def _gather_elements(x: Value, coordinates: Array, axis: int) -> Value:
    """Return the elements of ``x`` at the integer ``coordinates``, which are clamped to the size of ``axis``."""
    indices = np.clip(coordinates, 0, x.shape[axis] - 1).astype(np.intp)
    return x.create_view(lambda elements: elements.take(indices, axis))


def _interpolate_axis(builder: Builder, x: Value, coordinates: Array, axis: int) -> Value:
    """Return ``x`` interpolated linearly at ``coordinates`` along ``axis``."""
    require(x.dtype.kind == "f", "mode", "linear", f"Cast the {x.dtype} input to float32 first.")
    floors = np.floor(coordinates)
    fractions = (coordinates - floors).astype(np.float64).reshape(-1, *[1] * (len(x.shape) - axis - 1))
    if not builder.get_affine_quantization(x):
        x = builder.materialize_value(x)
    lower = builder.apply_op(_gather_elements(x, floors, axis), "mul", 1 - fractions)
    upper = builder.apply_op(_gather_elements(x, floors + 1, axis), "mul", fractions)
    return emit_binary(builder, "add", lower, upper)


@register_operator("Resize", note="nearest and linear, without antialiasing or cropping")
def lower_resize(
    builder: Builder,
    x: Value,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,  # this attribute and the next two affect only unsupported modes
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    """Return ``x`` resized by ``scales`` or to ``sizes``, one axis at a time."""
    require(mode in ("nearest", "linear"), "mode", mode, "Use 'nearest' or 'linear'.")
    require(not antialias, "antialias", antialias)
    require(nearest_mode in NEAREST_MODES, "nearest_mode", nearest_mode, f"Use one of {', '.join(NEAREST_MODES)}.")
    is_stretch = keep_aspect_ratio_policy == "stretch"
    require(is_stretch, "keep_aspect_ratio_policy", keep_aspect_ratio_policy, "Use 'stretch' with exact sizes.")
    is_legacy = builder.opset <= 10
    if is_legacy:  # the scales are the second input, and there is only one coordinate transformation
        scales, coordinate_transformation_mode = roi if scales is None else scales, "asymmetric"
    axes = [normalize_axis(axis, len(x.shape)) for axis in axes or range(len(x.shape))]
    input_sizes = np.array([x.shape[axis] for axis in axes], np.float32)
    if scales is not None and scales.size:
        scales = scales.astype(np.float32)
        sizes = [int(size) for size in input_sizes * scales]
    elif sizes:
        sizes = [1 if axis == 0 and builder.is_batched else size for axis, size in zip(axes, sizes, strict=True)]
        scales = np.array(sizes, np.float32) / input_sizes
    else:
        raise Error("one of the inputs `scales` and `sizes` is required.")
    for axis, size, scale in zip(axes, sizes, scales, strict=True):
        if size == x.shape[axis] and scale == 1:
            continue
        require_size([*x.shape[:axis], size, *x.shape[axis + 1 :]])
        coordinates = _compute_input_coordinates(coordinate_transformation_mode, x.shape[axis], size, scale)
        if mode == "linear":
            x = _interpolate_axis(builder, x, coordinates, axis)
            continue
        if is_legacy:
            nearest_mode = "floor" if scale >= 1 else "ceil"
        x = _gather_elements(x, NEAREST_MODES[nearest_mode](coordinates), axis)
    return x


@register_operator("Upsample")
def lower_upsample(builder: Builder, x: Value, scales: Array, *, mode: str = "nearest") -> Value:
    return lower_resize(
        builder, x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
