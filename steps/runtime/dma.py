"""The host side of an AMD board's DMA protocol, which docs/amd.md specifies."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..ir.arrays import Array
from ..ir.artifacts import LINK_SETTINGS, NETWORK, PORTS
from ..ir.streams import Stream
from .bit_packing import pack_stream, unpack_stream
from .driver_files import read_driver_files, read_driver_layers
from .execute import run_network
from .ports import from_tensors, require_finite, to_tensors

MAX_TRANSFER_WORDS = 2**20  # a board has little contiguous memory


class DmaDriver:
    """Runs the design in ``output_directory`` on a board, in batches.

    ``exchange_words(request, reply_count)`` must send the 64-bit words ``request`` and return ``reply_count`` words.
    """

    def __init__(self, output_directory: Path, exchange_words: Callable[[Array, int], Array]) -> None:
        files = read_driver_files(output_directory)
        self._network = NETWORK.read(files)
        self._layers = read_driver_layers(self._network, files)
        self._ports = PORTS.read(files)
        self._saturate = LINK_SETTINGS.read(files).saturate
        self._exchange_words = exchange_words

    def predict(self, x: Any) -> Any:
        """Return the model's outputs for the samples ``x``, like ``Design.predict``."""
        inputs = to_tensors(self._network, x)
        require_finite(self._network, inputs)
        outputs = run_network(self._network, self._layers, inputs, self._saturate, self._run_core)
        return from_tensors(self._network, outputs)

    def _run_core(self, inputs: list[Array]) -> tuple[list[Array], bool]:
        """Implement ``CoreRunner``. A request starts with its sample count; a reply ends with the saturation flag."""
        ports, sample_count = self._ports, len(inputs[0])
        requests = np.hstack([_pack_words(stream, x) for stream, x in zip(ports.inputs, inputs, strict=True)])
        *split_offsets, reply_words = np.cumsum([stream.beats * stream.beat_words for stream in ports.outputs]).tolist()
        replies, is_saturated = np.empty((sample_count, reply_words), "<u8"), False
        batch_size = max(MAX_TRANSFER_WORDS // max(requests.shape[1], reply_words), 1)
        for start in range(0, sample_count, batch_size):
            batch = requests[start : start + batch_size]
            reply = self._exchange_words(np.insert(batch.ravel(), 0, len(batch)), len(batch) * reply_words + 1)
            replies[start : start + batch_size] = reply[:-1].reshape(len(batch), -1)
            is_saturated |= bool(reply[-1])
        port_words = zip(ports.outputs, np.hsplit(replies, split_offsets), strict=True)
        return [_unpack_words(stream, words) for stream, words in port_words], is_saturated


def _pack_words(stream: Stream, x: Array) -> Array:
    """Return one row of 64-bit words for each sample of ``x``. Each beat is padded to a word boundary."""
    beats = np.frombuffer(pack_stream(stream, x), np.uint8).reshape(-1, stream.beat_bytes)
    words = np.pad(beats, ((0, 0), (0, -stream.beat_bytes % 8))).view("<u8")
    return words.reshape(len(x), stream.beats * stream.beat_words)


def _unpack_words(stream: Stream, words: Array) -> Array:
    beats = np.ascontiguousarray(words).reshape(-1, stream.beat_words).view(np.uint8)
    return unpack_stream(stream, beats[:, : stream.beat_bytes].tobytes())
