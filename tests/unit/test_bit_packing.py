"""Compares bit packing with Python's integers."""

import numpy as np
import pytest

from bitkiln.ir.streams import Stream
from bitkiln.ir.types import BIPOLAR, Integer
from bitkiln.runtime.bit_packing import from_hex, pack_stream, to_bits, to_hex, unpack_stream


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", [1, 3, 8, 9, 33, 62])
def test_stream_packs_lane_0_in_the_least_significant_bits(bits, signed):
    stream = Stream(Integer.from_bits(bits, signed), size=6, lanes=3)
    values = np.random.default_rng(0).integers(stream.type.lo, stream.type.hi, (4, 6), endpoint=True)
    beats = [sum(x % 2**bits << bits * lane for lane, x in enumerate(beat)) for beat in values.reshape(-1, 3).tolist()]
    expected = b"".join(beat.to_bytes((3 * bits + 7) // 8, "little") for beat in beats)
    assert pack_stream(stream, values) == expected
    np.testing.assert_array_equal(unpack_stream(stream, expected), values)


def test_bipolar_elements_take_one_bit():
    stream, values = Stream(BIPOLAR, size=4, lanes=4), [[1, -1, 1, 1]]
    assert pack_stream(stream, np.array(values)) == bytes([0b1101])
    assert unpack_stream(stream, bytes([0b1101])).tolist() == values


def test_hex_file_has_one_twos_complement_word_per_line():
    bits = to_bits(np.array([[-1], [5], [-256]]), 9)
    assert to_hex(bits) == b"1ff\n005\n100\n"
    np.testing.assert_array_equal(from_hex(b"1ff\n005\n100\n", 9), bits)
