"""Tests the naming of the firmware library's C symbols."""

import pytest

from bitkiln.firmware.library import to_c_identifier


@pytest.mark.parametrize(
    ("name", "expected"),
    [("net", "net"), ("digits-mcu", "digits_mcu"), ("2nd (new)", "model_2nd_new"), ("x", "model_x"), ("--", "model")],
)
def test_design_name_becomes_valid_c_identifier(name, expected):
    assert to_c_identifier(name) == expected
