"""Writes the ROMs' contents into the routed design, and packs that into a bitstream."""

from ..config.board import Device
from ..engine.files import Files
from ..engine.sandbox import create_sandbox
from ..errors import Error
from ..hardware.artifacts import read_tagged_contents
from ..ir.artifacts import DRIVER_PREFIX, DRIVER_SCRIPT, LINK_SETTINGS, METRICS, LinkSettings
from ..targets.family import ROUTED_FILE, OpenFamily


def patch_routed_design(files: Files, family: OpenFamily) -> bytes:
    """Return the routed design with each block RAM's tag replaced by its contents."""
    unused_contents = dict(enumerate(read_tagged_contents(files), 1))
    patched = family.patch_brams(files[ROUTED_FILE], unused_contents.pop)
    if unused_contents:
        raise Error(f"internal error: the routed design has no block RAMs with the tags {list(unused_contents)}.")
    return patched


def pack_bitstream(
    files: Files, family: OpenFamily, device: Device, output_name: str, baud: int, saturate: bool
) -> Files:
    """Return the bitstream ``output_name``, with the routing step's metrics and the driver."""
    with create_sandbox({ROUTED_FILE: patch_routed_design(files, family)}) as sandbox:
        family.pack_bitstream(sandbox, device, output_name)
        outputs = {output_name: sandbox.read_file(output_name)}
    outputs |= {name: files[name] for name in files if name.startswith((DRIVER_PREFIX, DRIVER_SCRIPT.name))}
    return (
        outputs | METRICS.write(METRICS.read(files)) | LINK_SETTINGS.write(LinkSettings(saturate, baud), DRIVER_PREFIX)
    )
