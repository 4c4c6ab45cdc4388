"""The stored format of design stamps."""

import msgspec

from bitkiln.doit_plugin.stamps import DesignResult, DesignStamp


def test_stamp_keeps_its_stored_field_names():
    result = {"figures": {"csim": {}}, "products": ["net.bit"], "note": "reason", "records": [], "external": ["data"]}
    stored = {"context": "digest", "tools": {}, "stamped": [["path", 1, 2]], "hashed": {}, "outcome": result}
    stamp = msgspec.msgpack.decode(msgspec.msgpack.encode(stored), type=DesignStamp)
    assert stamp.result == DesignResult({"csim": {}}, ["net.bit"], "reason", [], ["data"])
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(stamp)) == stored
