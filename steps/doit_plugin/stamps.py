"""Design stamps, which prove that a design is up to date without planning it or reading its build records."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, field, structs

from ..config.board import AmdFpga
from ..config.settings import DesignSpec
from ..engine import resources
from ..engine.build import Build
from ..engine.files import compute_digest, read_verified_file
from ..engine.programs import VERSION_FLAGS
from ..engine.records import UP_TO_DATE_REASON, RunRecord, create_run_record
from ..engine.step import Step
from ..engine.workspace import Workspace
from ..errors import Error
from ..importers import list_external_inputs
from ..report.metrics import Metrics
from ..targets import isa
from ..tools import vendor


class DesignResult(Struct):
    """What a run reports for one design. A stamp stores it, so that a null build can report the same."""

    metrics: dict[str, Metrics] = field(name="figures")  # by stage
    products: list[str]  # paths in artifacts/
    stop_reason: str = field(default="", name="note")  # why a synthesized design has no bitfile
    # The remaining fields are set only in a stamp.
    records: list[RunRecord] = []
    external_files: list[str] = field(default_factory=list, name="external")  # the model's external data


class DesignStamp(Struct):
    """The inputs and outputs of an up-to-date design. The workspace deletes it before it changes a build record."""

    input_digest: str = field(name="context")  # of all that the plan and its keys depend on, except tool versions
    tool_versions: dict[str, str] = field(name="tools")
    # Path, inode and ctime. No program can set a ctime, so a file with the same inode and ctime has the same content.
    output_stats: list[tuple[str, int, int]] = field(name="stamped")
    # By path, for the files that are so recent that a further write might get the same ctime.
    output_digests: dict[str, str] = field(name="hashed")
    result: DesignResult = field(name="outcome")


def _hash_inputs(spec: DesignSpec, external_files: Sequence[str], environment_fingerprint: object) -> str:
    """Return the digest of everything that the design's plan depends on."""
    contents = [spec.model, spec.weights or b"", spec.data or b"", *map(spec.read_external_data, external_files)]
    installed_programs = list(map(vendor.is_installed, VERSION_FLAGS)) if isinstance(spec.board, AmdFpga) else None
    host = list(isa.detect_host_targets()), isa.get_host_architecture(), installed_programs
    configuration = spec.settings, spec.board, *host, environment_fingerprint
    return compute_digest(msgspec.json.encode([configuration, *map(compute_digest, contents)]))


def write_stamp(
    build: Build, spec: DesignSpec, steps: Sequence[Step], environment_fingerprint: object, result: DesignResult
) -> None:
    """Write the stamp of a design whose ``steps`` are all built, unless one of their outputs has changed since."""
    workspace, expected_digests, tool_versions = build.workspace, dict[str, str](), dict[str, str]()
    for step in steps:
        tool_versions |= {name: resources.get_tool_version(name) for name in step.tools}
        if (record := build.get_build_record(step)).is_materialized:
            expected_digests |= {step.get_output_path(name): blob.digest for name, blob in record.outputs.items()}
            if step.has_manifest:
                expected_digests[step.manifest_path] = compute_digest(build.action_keys.create_manifest(step))
    records = [create_run_record(step, "up-to-date", UP_TO_DATE_REASON) for step in steps]
    result = structs.replace(result, records=records, external_files=list_external_inputs(steps))
    input_digest = _hash_inputs(spec, result.external_files, environment_fingerprint)
    stamp, now = DesignStamp(input_digest, tool_versions, [], {}, result), workspace.get_filesystem_time()
    for path, digest in expected_digests.items():
        status = (workspace.directory / path).stat()
        if status.st_ctime_ns >= now:
            stamp.output_digests[path] = digest
        elif read_verified_file(workspace.directory / path, digest) is None:
            return
        else:
            stamp.output_stats.append((path, status.st_ino, status.st_ctime_ns))
    workspace.write_files({workspace.get_stamp_path(spec.name): msgspec.msgpack.encode(stamp)})


def read_stamped_result(workspace: Workspace, spec: DesignSpec, environment_fingerprint: object) -> DesignResult | None:
    """Return the result in the design's stamp if its outputs, tools and inputs are unchanged, else None."""
    try:
        stamp = msgspec.msgpack.decode(workspace.get_stamp_path(spec.name).read_bytes(), type=DesignStamp)
        is_current = (
            _has_unchanged_outputs(workspace, stamp)
            and all(resources.get_tool_version(name) == version for name, version in stamp.tool_versions.items())
            and stamp.input_digest == _hash_inputs(spec, stamp.result.external_files, environment_fingerprint)
        )
    except OSError, ValueError, msgspec.DecodeError, Error:
        return None
    return stamp.result if is_current else None


def _has_unchanged_outputs(workspace: Workspace, stamp: DesignStamp) -> bool:
    prefix = f"{workspace.directory}/"
    for path, inode, ctime_ns in stamp.output_stats:
        status = os.stat(prefix + path)  # noqa: PTH116 - this loop dominates a null build, and pathlib is slower
        if status.st_ctime_ns != ctime_ns or status.st_ino != inode:
            return False
    digests = stamp.output_digests.items()
    return all(read_verified_file(Path(prefix + path), digest) is not None for path, digest in digests)
