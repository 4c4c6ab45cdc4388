"""Packs integer elements into bits, for ROM words, stream beats and the serial protocol."""

import numpy as np

from ..ir.arrays import Array
from ..ir.streams import Stream
from ..ir.types import Integer


def to_bits(values: Array, width: int) -> Array:
    """Return the [rows, fields] integers ``values`` as [rows, fields * width] two's complement bits, LSB first."""
    fields = np.ascontiguousarray(values, "<i8" if width > 8 else np.int8)
    octets = fields.view(np.uint8).reshape(*fields.shape, fields.itemsize)
    return np.unpackbits(octets, axis=-1, count=width, bitorder="little").reshape(len(fields), fields.shape[1] * width)


def encode_elements(values: Array, element_type: Integer) -> Array:
    """Return ``values`` as bits in the encoding of ``element_type``. A bipolar type encodes -1 as 0 and +1 as 1."""
    return to_bits(values > 0 if element_type.bipolar else values, element_type.bits)


def pack_stream(stream: Stream, values: Array) -> bytes:
    """Return the beats that transfer ``values`` on ``stream``, each padded to a multiple of 8 bits."""
    bits = encode_elements(values.reshape(-1, stream.lanes), stream.type)
    return np.packbits(bits, axis=1, bitorder="little").tobytes()


def unpack_stream(stream: Stream, content: bytes) -> Array:
    """Return the [samples, size] elements in ``content``, which has the format of ``pack_stream``."""
    element_type = stream.type
    beats = np.frombuffer(content, np.uint8).reshape(-1, stream.beat_bytes)
    bits = np.unpackbits(beats, axis=1, count=stream.bits, bitorder="little").reshape(-1, element_type.bits)
    bit_weights = 1 << np.arange(element_type.bits, dtype=np.int64)  # the default dtype is int32 on a Zynq-7000
    if element_type.signed:
        bit_weights[-1] *= -1
    values = 2 * bits.astype(np.int8) - 1 if element_type.bipolar else bits @ bit_weights
    return np.asarray(values, element_type.dtype).reshape(-1, stream.size)


def to_hex(bits: Array) -> bytes:
    """Return a ``$readmemh`` file with one line for each row of ``bits``."""
    digit_count = -(-bits.shape[1] // 4)
    octets = np.packbits(bits, axis=1, bitorder="little")[:, ::-1]
    digits = np.frombuffer(octets.tobytes().hex().encode(), np.uint8).reshape(len(bits), -1)[:, -digit_count:]
    return np.hstack([digits, np.full((len(bits), 1), ord("\n"), np.uint8)]).tobytes()


def from_hex(text: bytes, width: int) -> Array:
    """Return the [rows, width] bits of the ``$readmemh`` file ``text``, LSB first."""
    row_bytes = -(-width // 8)
    digits = b"".join(line.zfill(2 * row_bytes) for line in text.split())
    octets = np.frombuffer(bytes.fromhex(digits.decode()), np.uint8)
    return np.unpackbits(octets.reshape(-1, row_bytes)[:, ::-1], axis=1, count=width, bitorder="little")
