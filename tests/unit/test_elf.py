"""Tests the Intel HEX encoder."""

import pytest

from bitkiln.tools.elf import encode_intel_hex


def test_intel_hex_records_have_standard_format():
    assert encode_intel_hex(b"\x02\x33\x7a", 0x08000030) == b":020000040800F2\n:0300300002337A1E\n:00000001FF\n"


@pytest.mark.parametrize("origin", [0, 0x0800FFD8, 0x1FFFF])
def test_intel_hex_addresses_are_correct_across_64_kib_boundaries(origin):
    content, memory, upper_address = bytes(range(200)), {}, None
    for line in encode_intel_hex(content, origin).decode().splitlines():
        record = bytes.fromhex(line.removeprefix(":"))
        address, record_type, payload = int.from_bytes(record[1:3]), record[3], record[4:-1]
        assert sum(record) % 256 == 0 and record[0] == len(payload)
        if record_type == 4:
            upper_address = int.from_bytes(payload) << 16
        elif record_type == 0:
            assert address + len(payload) <= 0x10000
            memory.update(enumerate(payload, upper_address + address))
    assert memory == dict(enumerate(content, origin))
