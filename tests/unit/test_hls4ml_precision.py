"""The translation of hls4ml's precision strings."""

import pytest

from bitkiln import Error
from bitkiln.commands.migrate.hls4ml import normalize_precision


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ("auto", None),
        ("fixed<16, 6>", "ap_fixed<16,6>"),
        ("ufixed<14,3,RND_CONV,SAT,0>", "ap_ufixed<14,3,AP_RND_CONV,AP_SAT,0>"),
        ("ap_fixed<8,2,AP_RND,AP_SAT>", "ap_fixed<8,2,AP_RND,AP_SAT>"),
    ],
)
def test_precision_is_normalized_to_vitis_notation(precision, expected):
    assert normalize_precision(precision) == expected


def test_invalid_precision_is_rejected():
    with pytest.raises(Error, match="float"):
        normalize_precision("float")
