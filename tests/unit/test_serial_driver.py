"""Tests the serial protocol's framing, and the driver's errors before it opens a port."""

import sys

import pytest

import bitkiln
from bitkiln.runtime.serial_driver import END, decode_frame, encode_frame


def test_frame_ends_with_the_crc_16_ccitt_check_value():
    assert encode_frame(b"123456789") == b"\xc0123456789\x29\xb1\xc0"


def test_every_byte_value_is_escaped_and_restored():
    payload = bytes(range(256)) + b"\xdb\xdc\xdb\xdd"
    frame = encode_frame(payload)
    assert END not in frame[1:-1]
    assert decode_frame(frame) == payload


def test_truncated_or_corrupt_frame_is_rejected():
    frame = encode_frame(b"payload")
    assert [decode_frame(invalid) for invalid in (b"", frame[:-1], frame.replace(b"y", b"x"))] == [None] * 3


def test_missing_pyserial_is_reported_with_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "serial", None)
    with pytest.raises(bitkiln.Error, match="pip install pyserial"):
        bitkiln.Driver(tmp_path, "loop://")


def test_directory_without_driver_files_is_rejected(tmp_path):
    with pytest.raises(bitkiln.Error, match="contains no driver"):
        bitkiln.Driver(folder=tmp_path, port="loop://")
