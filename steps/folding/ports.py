"""Adds the ports' number formats to a folding. This is a separate step so that calibration does not rerun folding."""

from typing import Any

from ..artifact import Artifact
from ..engine.files import Files
from ..hardware.artifacts import STREAMS
from ..ir.artifacts import PORT_FORMATS, PORTS

# Untyped views of these artifacts. A typed round trip would write an integer zero point as a float.
_FORMAT_FIELDS, _STREAM_FIELDS, _PORT_FIELDS = (
    Artifact(artifact.name, dict[str, list[dict[str, Any]]]) for artifact in (PORT_FORMATS, STREAMS, PORTS)
)


def add_port_formats(files: Files) -> Files:
    """Return the folding's files and PORTS, which has the fields of each port's format and of its stream."""
    formats, streams = _FORMAT_FIELDS.read(files), _STREAM_FIELDS.read(files)
    ports = {
        side: [port_format | stream for port_format, stream in zip(formats[side], streams[side], strict=True)]
        for side in streams
    }
    return {name: content for name, content in files.items() if name != PORT_FORMATS.name} | _PORT_FIELDS.write(ports)
