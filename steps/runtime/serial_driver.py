"""The host side of a board's serial protocol, which docs/boards.md specifies: SLIP frames with a CRC-16."""

import binascii
import os
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..ir.arrays import Array
from ..ir.artifacts import LINK_SETTINGS, NETWORK, PORTS
from .bit_packing import pack_stream, unpack_stream
from .driver_files import read_driver_files, read_driver_layers
from .execute import create_saturation_error, run_network
from .ports import from_tensors, require_finite, to_tensors

END, ESCAPE = b"\xc0", b"\xdb"
ESCAPED_END, ESCAPED_ESCAPE = b"\xdb\xdc", b"\xdb\xdd"
OK, SATURATED, BAD_FRAME = range(3)  # the status in the last byte of a reply
MAX_ATTEMPTS = 4
BITS_PER_BYTE = 10  # including the UART's start and stop bits


def encode_frame(payload: bytes) -> bytes:
    """Return the SLIP frame that contains ``payload`` and its CRC."""
    body = payload + binascii.crc_hqx(payload, 0xFFFF).to_bytes(2, "big")
    return END + body.replace(ESCAPE, ESCAPED_ESCAPE).replace(END, ESCAPED_END) + END


def decode_frame(frame: bytes) -> bytes | None:
    """Return the payload of ``frame``, or None if the frame is truncated or corrupt."""
    body = frame.strip(END).replace(ESCAPED_END, END).replace(ESCAPED_ESCAPE, ESCAPE)
    return body[:-2] if frame.endswith(END) and len(body) > 2 and not binascii.crc_hqx(body, 0xFFFF) else None


class Driver:
    """Runs a design on the board at the serial port ``port``.

    ``folder`` is the output directory of the board's bitfile or firmware image. ``timeout`` is the number of seconds
    that a reply may take beyond its expected transfer and computation time.
    """

    def __init__(self, folder: str | os.PathLike[str], port: str, timeout: float = 2.0) -> None:
        try:
            import serial
        except ImportError:
            raise Error(
                "pyserial (part of bitkiln's 'fpga' extra) is not installed. Run: pip install pyserial"
            ) from None

        files = read_driver_files(Path(folder))
        settings = LINK_SETTINGS.read(files)
        self._network = network = NETWORK.read(files)
        if ports := PORTS.read_optional(files):
            self._ports = ports
            self._layers = read_driver_layers(network, files)
            self._run_network = self._run_on_fpga
            input_sizes = [stream.beats * stream.beat_bytes for stream in ports.inputs]
            output_sizes = [stream.beats * stream.beat_bytes for stream in ports.outputs]
        else:
            self._run_network = self._run_on_microcontroller
            input_sizes = [network.tensors[model_input.tensor].bytes for model_input in network.inputs]
            output_sizes = [network.tensors[model_output.tensor].bytes for model_output in network.outputs]
        self._saturate = settings.saturate
        self._next_row = 0  # the index of the next sample within one call of predict
        self._output_offsets = np.cumsum([0, *output_sizes]).tolist()  # in a reply; the last is that of the status
        max_transfer_bytes = 2 * (sum(input_sizes) + sum(output_sizes) + 8)  # escaping can double every byte
        reply_timeout = timeout + settings.compute_seconds + max_transfer_bytes * BITS_PER_BYTE / settings.baud
        try:
            self._serial_port = serial.serial_for_url(port, settings.baud, timeout=reply_timeout)
        except (OSError, ValueError) as error:
            raise Error(f"cannot open the serial port {port}: {error}") from None

    def predict(self, x: Any) -> Any:
        """Return the model's outputs for the samples ``x``, like ``Design.predict``."""
        inputs = to_tensors(self._network, x)
        require_finite(self._network, inputs)
        self._next_row = 0
        return from_tensors(self._network, self._run_network(inputs))

    def _run_on_fpga(self, inputs: list[Array]) -> list[Array]:
        return run_network(self._network, self._layers, inputs, self._saturate, self._run_core)

    def _run_core(self, inputs: list[Array]) -> tuple[list[Array], bool]:
        """Implement ``CoreRunner``. The flag is always False, since ``_send_requests`` raises on saturation."""
        outputs = self._send_requests(
            b"".join(pack_stream(stream, x) for stream, x in zip(self._ports.inputs, sample, strict=True))
            for sample in zip(*inputs, strict=True)
        )
        return [unpack_stream(stream, y) for stream, y in zip(self._ports.outputs, outputs, strict=True)], False

    def _run_on_microcontroller(self, inputs: list[Array]) -> list[Array]:
        outputs = self._send_requests(b"".join(x.tobytes() for x in sample) for sample in zip(*inputs, strict=True))
        tensors = (self._network.tensors[port.tensor] for port in self._network.outputs)
        return [
            np.frombuffer(bytearray(y), tensor.type.dtype).reshape(-1, tensor.size)
            for y, tensor in zip(outputs, tensors, strict=True)
        ]

    def _send_requests(self, requests: Iterable[bytes]) -> list[bytes]:
        """Send ``requests``, one per sample, and return each output's bytes concatenated over all samples."""
        replies = []
        for request in requests:
            replies.append(self._send_request(request))
            if replies[-1][-1] == SATURATED and not self._saturate:
                raise create_saturation_error(self._next_row)
            self._next_row += 1
        return [b"".join(reply[start:stop] for reply in replies) for start, stop in pairwise(self._output_offsets)]

    def _send_request(self, request: bytes) -> bytes:
        """Return the payload of the reply to ``request``, retrying after a timeout or a corrupt frame."""
        serial_port, reply_size, frame = self._serial_port, self._output_offsets[-1] + 1, b""
        try:
            for attempt in range(MAX_ATTEMPTS):
                if attempt:  # terminate any frame that the board has partially received, and discard its reply
                    serial_port.write(END)
                    while serial_port.read_until(END):
                        pass
                serial_port.reset_input_buffer()
                serial_port.write(encode_frame(request))
                frame = serial_port.read_until(END)
                if (reply := decode_frame(frame)) and len(reply) == reply_size and reply[-1] != BAD_FRAME:
                    return reply
        except OSError as error:
            raise Error(f"the serial port {serial_port.port} failed: {error}") from None
        problem = "rejected the request or sent a corrupt reply" if frame else "did not reply"
        raise Error(
            f"the board on {serial_port.port} {problem} in {MAX_ATTEMPTS} attempts. "
            "Check that it is programmed with this design."
        )

    def close(self) -> None:
        """Close the serial port."""
        self._serial_port.close()

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
