"""Tests the helpers that build error messages."""

import numpy as np
import pytest

from bitkiln.errors import Error, error_context, format_suggestion, require


def test_require_names_the_attribute_value_and_remedy_in_context():
    require(True, "axes", None, "Use axis 1.")
    with pytest.raises(Error) as raised, error_context("model.onnx"), error_context("node 'sum'"):
        require(False, "axes", np.array([0, 2]), "Use axis 1.")
    assert str(raised.value) == "model.onnx: node 'sum': axes=[0, 2] is not supported. Use axis 1."


@pytest.mark.parametrize(
    ("word", "choices", "expected"),
    [
        ("RTLL", ["csim", "rtl"], "Did you mean 'rtl'?"),
        ("verilator", ["csim", "hls"], "Choose from: csim, hls."),
        ("x", map(str, range(21)), f"Choose from: {', '.join(map(str, range(20)))}, ...."),
        ("x", [], "There are no valid choices."),
    ],
)
def test_suggestion_names_the_closest_choice_or_lists_choices(word, choices, expected):
    assert format_suggestion(word, choices) == expected
