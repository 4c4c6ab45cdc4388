"""Finds the fields of a flatbuffer table that the ``tflite`` package's accessors do not expose."""

import struct
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import tflite

# The importer accounts for this many fields of each table, whichever schema the package has.
FIELD_COUNTS = {"Tensor": 10, "QuantizationParameters": 7, "Buffer": 3, "Operator": 14}
# Fields of newer schemas, by table and index: the name, and whether the field is a vector rather than a uint32.
NEWER_FIELDS = {("Tensor", 10): ("external_buffer", False), ("FullyConnectedOptions", 5): ("quant_spec", True)}


def get_field_offset(table: Any, index: int) -> int:
    """Return the byte offset of field ``index`` in ``table``, or 0 if it is absent."""
    return int(table._tab.Offset(4 + 2 * index))


def read_uint32(table: Any, index: int) -> int:
    """Return the uint32 field ``index`` of ``table``, or 0 if it is absent."""
    offset = get_field_offset(table, index)
    return int(struct.unpack_from("<I", table._tab.Bytes, table._tab.Pos + offset)[0]) if offset else 0


def _count_known_fields(table_name: str) -> int:
    """Return the field count of ``table_name``, which the package exposes only through its builder function."""
    counts: list[int] = []
    getattr(tflite, f"{table_name}Start")(SimpleNamespace(StartObject=counts.append))
    return FIELD_COUNTS.get(table_name, counts[0])


def find_unknown_fields(table: Any) -> Iterator[str]:
    """Yield the name of each field that is set in ``table`` and that the importer does not know."""
    table_name, content, position = type(table).__name__, table._tab.Bytes, table._tab.Pos
    vtable = position - struct.unpack_from("<i", content, position)[0]
    stored_count = (struct.unpack_from("<H", content, vtable)[0] - 4) // 2
    for index in range(_count_known_fields(table_name), stored_count):
        if not (offset := get_field_offset(table, index)):
            continue
        if (table_name, index) not in NEWER_FIELDS:
            yield f"field {index} of {table_name}"
            continue
        name, is_vector = NEWER_FIELDS[table_name, index]
        if table._tab.VectorLen(offset) if is_vector else read_uint32(table, index):
            yield name
