"""Measures a network's outputs against the source model's. Arrays are [rows, *shape]."""

import math

import numpy as np

from ..ir.arrays import Array

MIN_FRACTION_WITHIN_TOLERANCE = 0.99  # of all values of an output
FLOAT_TOLERANCE = 1e-4  # of an output's largest magnitude
OUTLIER_FRACTION = 0.05  # of the rows, at each end of an element's values
MAX_SPREAD_FACTOR = 3  # times the range of an element's values without those rows
MIN_ROWS_FOR_SPREAD = 8
MIN_RELATIVE_SPREAD = 1e-4  # of a value; 1% of this is float32's rounding error
MIN_SHARED_SPREAD = 0.25  # of the spread of related elements: probabilities, or the pixels of a channel


def is_close(actual: Array, expected: Array) -> Array:
    """Return a mask of where ``actual`` equals ``expected`` to float32 precision, or ``expected`` is not finite."""
    if expected.dtype.kind != "f":
        return np.asarray(actual == expected)
    is_finite = np.isfinite(expected)
    magnitude = np.abs(expected).max(where=is_finite, initial=0)
    with np.errstate(invalid="ignore"):
        return np.asarray((np.abs(actual - expected) <= FLOAT_TOLERANCE * magnitude) | ~is_finite)


def compute_error_scales(expected: Array, is_probability: bool = False) -> Array:
    """Return the divisor that normalizes the error of each value of ``expected``.

    It is the spread of the value's element over the rows, limited so that neither a larger element nor an outlier row
    masks an error. For a value that is further than that from the median, it is that distance.
    """
    y = np.nan_to_num(expected.astype(np.float32, copy=False), posinf=0, neginf=0)
    if len(y) < MIN_ROWS_FOR_SPREAD:
        center, spread = y[0], np.zeros_like(y[0])
    else:
        sorted_rows, trim_count = np.sort(y, axis=0), math.ceil(OUTLIER_FRACTION * len(y))
        center, spread = sorted_rows[len(y) // 2], sorted_rows[-1] - sorted_rows[0]
        trimmed_range = sorted_rows[-1 - trim_count] - sorted_rows[trim_count]
        spread = np.where(trimmed_range > 0, np.minimum(spread, MAX_SPREAD_FACTOR * trimmed_range), spread)
    if not spread.all():  # an element that is constant, or has too few rows, has no spread of its own
        magnitude = np.where(spread > 0, spread, np.abs(y).max(0))
        median_magnitude = np.quantile(magnitude[magnitude > 0], 0.5, method="lower") if magnitude.any() else 1
        spread = np.where(spread > 0, spread, np.maximum(magnitude, median_magnitude))
    axes = [axis for axis, size in enumerate(spread.shape) if size > 1]
    if is_probability:
        spread = np.maximum(spread, MIN_SHARED_SPREAD * np.ptp(y))
    elif len(axes) > 1:
        shared_spread = np.minimum.reduce(np.broadcast_arrays(*(spread.max(axis, keepdims=True) for axis in axes)))
        spread = np.maximum(spread, MIN_SHARED_SPREAD * shared_spread)
    return np.asarray(np.maximum(np.maximum(spread, np.abs(y - center)), MIN_RELATIVE_SPREAD * np.abs(y)))


def compute_relative_errors(actual: Array, expected: Array, is_probability: bool = False) -> Array:
    """Return each error as a fraction of its scale, as [rows, elements]. It is 0 where ``expected`` is not finite."""
    if np.array_equal(actual, expected):
        return np.zeros((len(expected), expected[0].size), np.float32)
    with np.errstate(all="ignore"):
        scales = compute_error_scales(expected, is_probability)
        errors = np.abs(np.subtract(actual, expected, dtype=np.float32)) / scales
    return np.asarray(np.where(np.isfinite(expected), np.nan_to_num(errors, nan=np.inf), 0).reshape(len(expected), -1))


def compute_element_errors(errors: Array) -> Array:
    """Return each element's largest error without its worst 10% of the rows, or its worst 2 rows if that is more."""
    ignored_count = max(len(errors) // 10, min(len(errors) // 2, 2))
    return np.asarray(np.partition(errors, -1 - ignored_count, axis=0)[-1 - ignored_count])


def compute_required_tolerance(errors: Array) -> float:
    """Return the minimum tolerance that 99% of all ``errors`` meet, and that each element meets on 90% of the rows."""
    overall = np.quantile(errors, MIN_FRACTION_WITHIN_TOLERANCE, method="inverted_cdf")
    return float(max(overall, compute_element_errors(errors).max()))


def compare_top1(actual: Array, expected: Array, axis: int, tie_margin: float) -> Array:
    """Return a mask of where the argmax of ``actual`` along ``axis`` is a maximum of ``expected``, ties included."""
    scores = np.nan_to_num(expected.astype(np.float64), posinf=1e38, neginf=-1e38)
    selected_score = np.take_along_axis(scores, actual.argmax(axis, keepdims=True), axis)
    max_score = scores.max(axis, keepdims=True)
    return np.asarray(selected_score >= max_score - tie_margin * np.abs(max_score))
