"""A project's artifacts directory: the published outputs, and a build record for each step."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import field

from .action_key import diff_components
from .entry import CacheEntry, OutputDigests, is_safe_relative_path
from .files import Files, acquire_file_lock, compute_digest, read_verified_file, write_files_atomically
from .records import RunRecord, encode_records
from .step import Step

log = logging.getLogger("bitkiln")

INDEX_PAGE = "index.html"
RUN_RECORDS_FILE = "last-run.json"
PARENT_COMMANDS_VARIABLE = "BITKILN_PARENT_COMMANDS"  # a space-separated list of PID:WORKSPACE_ID
# Existing workspaces use these names, so they must not change. The same applies to BuildRecord's stored field names.
BUILD_RECORDS_DIRECTORY, STAMPS_DIRECTORY = "receipts", "memos"


class BuildRecord(msgspec.Struct):
    """The persistent record of the last time that a step was executed or restored from a store."""

    step_name: str = field(name="step")
    key_components: dict[str, str] = field(name="ingredients")  # stored in full, to report which of them changed
    outputs: OutputDigests
    paths: list[str]  # of the published files, relative to the workspace
    signer: str | None
    is_materialized: bool = field(name="is_here")  # False: the outputs were not downloaded, or failed the budget check
    reason: str = field(name="why")  # why the step was dirty
    changed_components: dict[str, tuple[str | None, str | None]] = field(name="changes")  # since the previous record
    run_start_time: float = field(name="run")  # identifies the run that wrote this record
    status: str = "ran"
    start_offset: float = field(name="start", default=0)  # in seconds after run_start_time
    seconds: float = 0
    is_invalidated: bool = field(name="forgotten", default=False)  # by `doit forget`


class Workspace:
    """Reads, publishes and deletes the outputs and build records in ``directory``."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.state_directory = directory / ".bitkiln"
        self._staging_directory = self.state_directory / "staging"
        self._lock_path = self.state_directory / "lock"
        self._mutex = threading.Lock()
        self._holder_count = 0
        self._file_lock = ExitStack()

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other builds from writing to the workspace. All threads that use this object share the lock.

        It is never held while a user's code runs, since that code may start a build itself.
        """
        with self._mutex:
            if not self._holder_count:
                self._file_lock.enter_context(acquire_file_lock(self._lock_path, self._log_lock_wait))
                shutil.rmtree(self._staging_directory, ignore_errors=True)  # a killed run may have left files in it
            self._holder_count += 1
        try:
            yield
        finally:
            with self._mutex:
                self._holder_count -= 1
                if not self._holder_count:
                    self._file_lock.close()

    @contextmanager
    def acquire_command_lock(self) -> Iterator[None]:
        """Exclude other doit commands, except those that this command's tasks start."""
        if self.has_parent_command():
            yield
            return
        with acquire_file_lock(self.state_directory / "command.lock", self._log_lock_wait):
            inherited = os.environ.get(PARENT_COMMANDS_VARIABLE, "")
            os.environ[PARENT_COMMANDS_VARIABLE] = f"{inherited} {os.getpid()}:{self._get_id()}".strip()
            try:
                yield
            finally:
                os.environ[PARENT_COMMANDS_VARIABLE] = inherited

    def has_parent_command(self) -> bool:
        """Return whether the caller was started by a doit command that still holds this workspace's command lock."""
        parents = (parent.partition(":") for parent in os.environ.get(PARENT_COMMANDS_VARIABLE, "").split())
        return any(workspace_id == self._get_id() and Path("/proc", pid).exists() for pid, _, workspace_id in parents)

    def get_filesystem_time(self) -> int:
        """Return the ctime, in nanoseconds, that the workspace's file system would assign to a write now."""
        self._lock_path.touch()
        return self._lock_path.stat().st_ctime_ns

    def get_stamp_path(self, design: str) -> Path:
        """Return the path of the stamp that marks all of ``design`` as up to date."""
        return self.state_directory / f"{STAMPS_DIRECTORY}/{design}"

    def list_designs(self) -> list[str]:
        """Return the sorted names of the designs that have been built in this workspace."""
        return sorted(path.name for path in self.state_directory.glob(f"{BUILD_RECORDS_DIRECTORY}/*"))

    def write_files(self, contents: dict[Path, bytes]) -> None:
        """Write ``contents`` atomically, while holding the workspace's lock."""
        with self.acquire_lock():
            write_files_atomically(contents, self._staging_directory)

    def read_build_record(self, step: Step) -> BuildRecord | None:
        """Return the build record of ``step``, or None if it is missing or corrupt."""
        return _read_record_file(self._get_record_path(step.design, step.name))

    def read_output(self, step: Step, name: str, expected_digest: str) -> bytes | None:
        """Return the published output ``name`` of ``step``, or None unless its digest is ``expected_digest``."""
        return read_verified_file(self.directory / step.get_output_path(name), expected_digest)

    def publish_outputs(
        self,
        step: Step,
        key_components: dict[str, str],
        entry: CacheEntry,
        files: Files | None,
        run_record: RunRecord,
        run_start_time: float,
    ) -> BuildRecord:
        """Replace the outputs of ``step`` with ``files``, and write and return its build record.

        If ``files`` is None, the previous outputs are deleted and only the record is written.
        """
        previous = self.read_build_record(step)
        paths = [] if files is None else [step.get_output_path(name) for name in entry.outputs]
        self._delete_stamp(step.design)
        if previous:
            self._delete_files(set(previous.paths) - set(paths))
        if step.has_manifest:
            paths.append(step.manifest_path)
        record = BuildRecord(
            step_name=step.name,
            key_components=key_components,
            outputs=entry.outputs,
            paths=paths,
            signer=entry.signer,
            is_materialized=files is not None,
            reason=run_record["why"],
            changed_components=diff_components(previous.key_components, key_components) if previous else {},
            run_start_time=run_start_time,
            status=run_record["status"],
            start_offset=max(time.time() - run_start_time - run_record["seconds"], 0),
            seconds=run_record["seconds"],
        )
        changed_files = {
            self.directory / step.get_output_path(name): content
            for name, content in (files or {}).items()
            if self.read_output(step, name, entry.outputs[name].digest) is None
        }
        # The record is renamed first, so that every published file is listed in a record even if the process is killed.
        self.write_files({self._get_record_path(step.design, step.name): msgspec.json.encode(record), **changed_files})
        return record

    def write_run_records(self, records: Iterable[RunRecord]) -> None:
        """Write ``records`` to last-run.json."""
        self.write_files({self.directory / RUN_RECORDS_FILE: encode_records(records)})

    def save_differing_outputs(self, step: Step, names: Collection[str], versions: Mapping[str, Files]) -> Path:
        """Write each of the ``versions`` of the outputs ``names`` to a subdirectory, and return their parent."""
        directory = self.state_directory / "differences" / step.directory
        for version, files in versions.items():
            self.write_files({directory / version / name: files[name] for name in names if name in files})
        return directory

    def invalidate_steps(self, design: str, is_selected: Callable[[str], bool]) -> None:
        """Force the steps whose names satisfy ``is_selected`` to execute in the next run, even if they are cached."""
        for path, record in self._read_build_records(design):
            if is_selected(record.step_name):
                record.is_invalidated = True
                self._delete_stamp(design)
                self.write_files({path: msgspec.json.encode(record)})

    def delete_outputs(self, design: str, is_selected: Callable[[str], bool], dry_run: bool = False) -> list[str]:
        """Delete the published files of the steps whose names satisfy ``is_selected``, and return their paths.

        Files that no build record lists are retained.
        """
        records = [record for _, record in self._read_build_records(design) if is_selected(record.step_name)]
        paths = [path for record in records for path in record.paths if (self.directory / path).exists()]
        if not dry_run:
            with self.acquire_lock():
                self._delete_files(paths)
                if any(path.endswith(".html") for path in paths):  # the index links to the deleted pages
                    self._delete_files([INDEX_PAGE])
        return paths

    def prune_steps(self, design: str, steps: Collection[Step], retained_stages: Collection[str]) -> None:
        """Delete the outputs and records of every step of ``design`` outside ``steps`` and ``retained_stages``."""
        current_paths = {self._get_record_path(design, step.name) for step in steps}
        for path in set(self._get_record_directory(design).glob("*")) - current_paths:
            record = _read_record_file(path)
            if record is None or record.step_name.partition(":")[0] not in retained_stages:
                self._delete_stamp(design)
                self._delete_files(record.paths if record else [])
                path.unlink()

    def _get_id(self) -> str:
        return compute_digest(bytes(self.directory.resolve()))[:16]

    def _log_lock_wait(self) -> None:
        log.warning("Waiting for another build in %s.", self.directory)

    def _delete_stamp(self, design: str) -> None:
        self.get_stamp_path(design).unlink(missing_ok=True)

    def _delete_files(self, relative_paths: Collection[str]) -> None:
        """Delete the files at ``relative_paths``, and the directories that become empty."""
        # A corrupt build record must not cause a deletion outside the workspace.
        for path in map(Path, filter(is_safe_relative_path, relative_paths)):
            (self.directory / path).unlink(missing_ok=True)
            with suppress(OSError):  # stops at the first directory that is not empty
                for parent in path.parents[:-1]:
                    (self.directory / parent).rmdir()

    def _read_build_records(self, design: str) -> Iterator[tuple[Path, BuildRecord]]:
        for path in sorted(self._get_record_directory(design).glob("*")):
            if record := _read_record_file(path):
                yield path, record

    def _get_record_directory(self, design: str) -> Path:
        return self.state_directory / f"{BUILD_RECORDS_DIRECTORY}/{design}"

    def _get_record_path(self, design: str, step_name: str) -> Path:
        return self._get_record_directory(design) / compute_digest(step_name.encode())[:24]


def _read_record_file(path: Path) -> BuildRecord | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=BuildRecord)
    except OSError, ValueError, msgspec.DecodeError:
        return None
