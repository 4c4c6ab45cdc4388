"""Tests the error measures of the build's check, and the settings that it suggests."""

import numpy as np
import pytest
import yaml

from bitkiln.verification import diagnosis, metrics
from bitkiln.verification.outputs import OutputRole


def test_is_close_scales_with_the_largest_finite_value():
    expected = np.array([[1000, 0, 0, np.nan, np.inf]])
    actual = np.array([[1000, 0.09, 0.11, 5, 5]])
    assert metrics.is_close(actual, expected).tolist() == [[True, True, False, True, True]]
    assert metrics.is_close(np.array([10**6, 1]), np.array([10**6, 2])).tolist() == [True, False]


def test_errors_are_relative_to_each_elements_range():
    expected = np.linspace(-1, 1, 101)[:, None] * [1, 1000]
    errors = metrics.compute_relative_errors(expected + 0.5, expected)
    np.testing.assert_allclose(errors, np.broadcast_to([0.5 / 2, 0.5 / 2000], errors.shape), rtol=1e-3)


def test_outlier_row_does_not_inflate_other_rows_scales():
    expected = np.append(np.linspace(0, 1, 99), 1e6)[:, None]
    assert metrics.compute_error_scales(expected)[:-1].max() <= 3


def test_nan_is_an_error_only_where_the_source_is_finite():
    errors = metrics.compute_relative_errors(np.array([[np.nan, np.nan]]), np.array([[1, np.nan]]))
    assert errors[0, 0] > 1e30 and errors[0, 1] == 0


@pytest.mark.parametrize("shape", [(100, 3), (50, 400)])
def test_required_tolerance_is_the_minimum_that_passes(shape):
    errors = np.random.default_rng(0).random(shape)
    errors[:, 0] *= 5

    def is_accepted(tolerance):
        return np.mean(errors <= tolerance) >= 0.99 and (np.mean(errors <= tolerance, 0) >= 0.9).all()

    tolerance = metrics.compute_required_tolerance(errors)
    assert is_accepted(tolerance) and not is_accepted(np.nextafter(tolerance, 0))


def test_top1_accepts_any_class_that_ties_in_the_source():
    matches = OutputRole(softmax_axis=1).compare_classes(np.eye(3), np.array([[0.4, 0.4, 0.2]] * 3), False)
    assert matches.ravel().tolist() == [True, True, False]
    assert OutputRole().compare_classes(np.eye(3), np.eye(3), False) is None


@pytest.mark.parametrize("value", [0.00123, 0.0999, 0.1, 0.5678, 0.999])
def test_suggested_settings_accept_the_measured_value(value):
    assert value <= yaml.safe_load(diagnosis.format_tolerance(value).strip("`"))["tolerance"] <= 1.11 * value
    assert value - 0.0011 < yaml.safe_load(diagnosis.format_agreement(value).strip("`"))["budget"]["agreement"] <= value
