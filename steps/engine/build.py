"""One run of the build: decides from content digests whether each step is up to date, cached, or must be executed."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from ..errors import Error
from . import resources
from .action_key import ActionKeyResolver, diff_components, format_name_list
from .cache import Cache
from .entry import CacheEntry, OutputDigests, create_local_entry, hash_files
from .files import Files, compute_digest, read_verified_file
from .processes import kill_process_groups
from .records import UP_TO_DATE_REASON, BuildListener, RunRecord, Status, create_run_record
from .step import Output, Step, StepInput, collect_dependencies
from .workspace import RUN_RECORDS_FILE, BuildRecord, Workspace

log = logging.getLogger("bitkiln")

MAX_CONCURRENT_TRANSFERS = 16  # to or from a shared store
INTERRUPTED_REASON = "the run was interrupted"


class RemoteExecutor(Protocol):
    """Executes steps on other machines."""

    def run_step(self, step: Step, inputs: Files) -> tuple[Files, str] | None:
        """Return the outputs of ``step`` and the worker's address, or None if the caller must execute it locally."""

    def close(self) -> None:
        """Release the connection to the workers."""


@dataclass(frozen=True)
class BuildPolicy:
    """How a run uses cached results, and how many steps it executes concurrently."""

    # never: execute every step; require: execute none; compare: execute every step, and compare with the cached result
    reuse: Literal["allow", "never", "require", "compare"] = "allow"
    job_count: int = 1  # the maximum number of steps that execute concurrently on this machine
    # False: on a hit in the shared store, record the digests and download no blobs
    should_download_outputs: Callable[[Step], bool] = lambda step: True

    @property
    def executes_every_step(self) -> bool:
        return self.reuse in ("never", "compare")


class _StepResult(NamedTuple):
    entry: CacheEntry
    files: Files | None  # None: not downloaded from the shared store
    status: Status
    origin: str | None = None  # "shared", or a worker's address


class Build:
    """The state of one run. Any number of threads may call ``build_step`` concurrently."""

    def __init__(
        self,
        workspace: Workspace,
        cache: Cache,
        policy: BuildPolicy,
        listener: BuildListener | None = None,
        executor: RemoteExecutor | None = None,
    ) -> None:
        self.workspace = workspace
        self.failures: dict[Step, Exception] = {}
        self.is_published = False  # set by finish_run: no upload to the shared store is outstanding
        self._cache = cache
        self._policy = policy
        self._listener = listener or BuildListener()
        self._executor = executor
        self._run_records: dict[Step, RunRecord] = {}
        self._build_records: dict[Step, BuildRecord] = {}
        self._output_digests: dict[Step, OutputDigests] = {}
        self.action_keys = ActionKeyResolver(self._output_digests, self.read_output)
        self._plans: dict[str, tuple[list[Step], Collection[str]]] = {}  # set_plan's arguments, by design
        self._validators: dict[Step, Step] = {}  # by the step that each validates
        self._unvalidated_outputs: dict[Step, Files] = {}  # read by the validator before they are published
        self._locks: dict[object, threading.Lock] = {}
        self._job_slots = threading.Semaphore(policy.job_count)
        self._start_time = time.time()
        self._is_finished = False

    def set_plan(self, design: str, steps: list[Step], unplanned_stages: Collection[str]) -> None:
        """Register the topologically ordered ``steps`` of ``design``, and delete the outputs of its former steps."""
        self._plans[design] = steps, unplanned_stages
        self._validators |= {step.validates: step for step in steps if step.validates}
        self.workspace.prune_steps(design, steps, unplanned_stages)

    def get_dirty_reason(self, step: Step) -> str | None:
        """Return why ``step`` is not up to date, or None if it is."""
        if record := self._run_records.get(step):
            return None if record["status"] == "up-to-date" else record["why"]
        for dependency in step.dependencies:
            if not self.is_built(dependency) and self.get_dirty_reason(dependency):
                return f"{dependency.name} is not up to date"
        try:
            reason = self._check_build_record(step)
        except Error as error:
            return str(error)
        if reason is None:
            self._run_records[step] = create_run_record(step, "up-to-date", UP_TO_DATE_REASON)
        return reason

    def build_step(self, step: Step) -> None:
        """Bring ``step`` and its dependencies up to date, at most once per run. Raise the first failure among them."""
        for dependency in step.dependencies:
            if not self.is_built(dependency):
                self.build_step(dependency)
        self._update_step(step, may_execute=True)
        if step in self.failures:
            raise self.failures[step]

    def prefetch_results(self, targets: Sequence[Step]) -> None:
        """Fetch the shared store's results for ``targets``, with more concurrent requests than there are job slots."""
        if not self._cache.shared or self._policy.executes_every_step or not targets:
            return
        from concurrent.futures import ThreadPoolExecutor

        pending = dict.fromkeys(collect_dependencies(targets))
        with ThreadPoolExecutor(MAX_CONCURRENT_TRANSFERS) as pool:
            while ready := [step for step in pending if all(map(self.is_built, step.dependencies))]:
                list(pool.map(lambda step: self._update_step(step, may_execute=False), ready))
                for step in ready:
                    del pending[step]

    def record_failure(self, step: Step, error: Exception, seconds: float = 0.0) -> None:
        """Record that ``step`` failed with ``error``, and notify the listener."""
        self.failures[step] = error
        self._record_result(step, create_run_record(step, "failed", str(error), seconds))

    def delete_invalid_outputs(self, design: str, failed_step: Step | None = None) -> None:
        """Delete the published outputs of ``failed_step``, of the step that it validates, and of their dependents.

        Any step outside the plan may be a dependent. Without a plan, that is every step that is not built.
        """
        built_steps = [step for step in list(self._output_digests) if step.design == design]
        steps, unplanned_stages = self._plans.get(design, (built_steps, None))
        invalid_steps = {failed_step, failed_step.validates} if failed_step else set()
        for step in steps:
            if not invalid_steps.isdisjoint(step.dependencies):
                invalid_steps.add(step)
            if step in invalid_steps and step in self._build_records:
                self._build_records[step].is_materialized = False
        planned_steps = {step.name: step for step in steps}

        def is_invalid(step_name: str) -> bool:
            if step_name in planned_steps:
                return planned_steps[step_name] in invalid_steps
            return unplanned_stages is None or step_name.partition(":")[0] in unplanned_stages

        try:
            self.workspace.delete_outputs(design, is_invalid)
        except OSError as error:
            log.warning("Cannot delete the outdated output %s: %s", error.filename, error.strerror)

    def find_outdated_manifests(self, steps: Iterable[Step]) -> dict[Path, bytes]:
        """Return the new content of each outdated manifest by path. One can change while its step is up to date."""
        manifests = {
            self.workspace.directory / step.manifest_path: self.action_keys.create_manifest(step)
            for step in steps
            if step.has_manifest and self.is_built(step) and self._build_records[step].is_materialized
        }
        return {
            path: content
            for path, content in manifests.items()
            if read_verified_file(path, compute_digest(content)) is None
        }

    def is_built(self, step: Step) -> bool:
        """Return whether this run has determined the outputs of ``step``."""
        return step in self._output_digests

    def get_build_record(self, step: Step) -> BuildRecord:
        """Return the build record of ``step``. Raises KeyError unless ``is_built(step)``."""
        return self._build_records[step]

    def read_output(self, output: Output) -> bytes:
        """Return the content of ``output`` from the workspace or a store, or else by executing its step again."""
        step, name = output
        if unvalidated_files := self._unvalidated_outputs.get(step):
            return unvalidated_files[name]
        blob = self._output_digests[step][name]
        if (content := self.workspace.read_output(step, name, blob.digest)) is not None:
            return content
        with self._get_lock(("missing output", step)):
            is_shared = self._build_records[step].signer is not None
            files = self._cache.read_outputs({name: blob}, is_shared) or self._rebuild_missing_outputs(step)
        return files[name]

    def read_inputs(self, inputs: Mapping[str, StepInput]) -> Files:
        """Return the files that the action of a step with ``inputs`` would receive."""
        return {name: self.action_keys.read_input(source) for name, source in self.action_keys.expand_inputs(inputs)}

    def get_output_paths(self, step: Step) -> list[Path]:
        """Return the paths of the files that the built ``step`` has published."""
        return [self.workspace.directory / path for path in self._build_records[step].paths]

    def build_and_read(self, output: Output) -> bytes:
        """Build the step that produces ``output``, and return that file. Planning uses it for dynamic dependencies."""
        self.build_step(output.step)
        return self.read_output(output)

    def finish_run(self, targets: Iterable[Step], unplanned_records: Iterable[RunRecord] = ()) -> list[RunRecord]:
        """Write the manifests and last-run.json, complete the uploads, and return the rows of last-run.json.

        ``unplanned_records`` are the rows of designs that were up to date without planning.
        """
        self._is_finished = True
        if is_interrupted := isinstance(sys.exception(), KeyboardInterrupt):
            kill_process_groups()
        skip_reason = "an earlier step failed" if self.failures else INTERRUPTED_REASON
        steps = collect_dependencies([*targets, *self._run_records])
        records = list(unplanned_records)
        records += [self._run_records.get(step) or create_run_record(step, "skipped", skip_reason) for step in steps]
        try:
            self.workspace.write_files(self.find_outdated_manifests(steps))
            self.workspace.write_run_records(records)
        except OSError as error:
            log.warning("Cannot write %s: %s", error.filename or RUN_RECORDS_FILE, error.strerror)
        if self._executor:
            self._executor.close()
        self.is_published = self._cache.close(wait=not is_interrupted)
        return records

    def _check_build_record(self, step: Step) -> str | None:
        """Return why the build record of ``step`` is unusable. If it is usable, mark the step built and return None."""
        if self._policy.reuse == "never":
            return "--always-execute is set"
        if self._policy.reuse == "compare":
            return "`reuse` is `compare`"
        key, record = self.action_keys[step], self.workspace.read_build_record(step)
        if record is None:
            return "not built here before"
        if record.is_invalidated:
            return "`doit forget` invalidated it"
        if record.key_components != key.components:
            return f"{format_name_list(list(diff_components(record.key_components, key.components)))} changed"
        if not self._cache.is_trusted(record.signer):
            return "the key that signed it is no longer trusted"
        if record.is_materialized:
            for name, blob in record.outputs.items():
                if self.workspace.read_output(step, name, blob.digest) is None:
                    return f"its output {name} is missing or was modified"
        elif not record.signer:
            return "its outputs failed the budget check"
        elif self._policy.should_download_outputs(step):
            return "its outputs were not downloaded from the shared store"
        self._build_records[step], self._output_digests[step] = record, record.outputs
        if self._cache.shared and not record.signer:
            self._schedule_upload(step)
        return None

    def _update_step(self, step: Step, may_execute: bool) -> None:
        """Restore a dirty ``step`` from a store, or execute it. Failures are recorded, not raised."""
        with self._get_lock(step), ExitStack() as stack:
            if step in self._run_records or not (reason := self.get_dirty_reason(step)):
                return
            start_time = time.perf_counter()
            if may_execute:
                self._listener.on_step_started(step)
            try:
                stack.enter_context(self.workspace.acquire_lock())
                # Of several steps with the same key, one executes and the others hit the cache.
                with self._get_lock(self.action_keys[step].digest):
                    result = self._find_cached_result(step)
                    if result is None and may_execute:
                        result = self._execute_and_cache(step, reason)
                if result:
                    self._run_validator(step, result)
                    self._publish_result(step, result, reason, start_time)
            except Exception as error:
                self._output_digests.pop(step, None)
                self.record_failure(step, self._add_error_context(step, error), time.perf_counter() - start_time)
                if not self._is_finished:
                    self.delete_invalid_outputs(step.design, step)

    def _add_error_context(self, step: Step, error: Exception) -> Exception:
        """Return ``error`` with the path, file or layer that it concerns. An internal error is returned unchanged."""
        if isinstance(error, OSError):
            return Error(f"{error.strerror}: {error.filename or self.workspace.directory}")
        if isinstance(error, Error) and step.error_subject:
            return Error(f"{step.error_subject}: {error}")
        if isinstance(error, Error) and step.layer:
            return Error(f"layer {step.layer!r}: {error}")
        return error

    def _run_validator(self, step: Step, result: _StepResult) -> None:
        """Run the step that validates ``result``, if there is one, before ``result`` is published."""
        if step in self._validators and result.files is not None:
            self._unvalidated_outputs[step], self._output_digests[step] = result.files, result.entry.outputs
            self._update_step(self._validators[step], may_execute=True)

    def _find_cached_result(self, step: Step) -> _StepResult | None:
        record, key = self.workspace.read_build_record(step), self.action_keys[step].digest
        if self._policy.executes_every_step or (record and record.is_invalidated) or not step.is_cacheable:
            return None
        if result := self._load_result(step, self._cache.get_local_entry(key), origin=None):
            return result
        return None if step.is_private else self._load_result(step, self._cache.get_shared_entry(key), origin="shared")

    def _load_result(self, step: Step, entry: CacheEntry | None, origin: str | None) -> _StepResult | None:
        """Return the result that ``entry`` describes, or None if the entry or a required blob is absent."""
        if entry is None:
            return None
        is_shared = bool(entry.signer)
        may_defer_download = is_shared and bool(self._cache.shared) and not self._policy.should_download_outputs(step)
        files = self._cache.read_outputs(entry.outputs, may_download=is_shared and not may_defer_download)
        if files is None and not may_defer_download:
            return None
        if not is_shared:
            self._schedule_upload(step)
        return _StepResult(entry, files, "cached", origin)

    def _execute_and_cache(self, step: Step, reason: str) -> _StepResult:
        if self._policy.reuse == "require" and step.is_cacheable and not step.is_private:
            raise Error(f"cache miss for {step.name} ({reason}), but `reuse` is `require`.")
        files, worker_address = self._execute_action(step)
        entry = create_local_entry(self.action_keys[step].digest, hash_files(files))
        if step.is_cacheable:
            if self._policy.reuse == "compare":
                self._check_reproducibility(step, entry, files)
            self._cache.store_result(entry, files, step.is_private)
            self._schedule_upload(step, is_new=True)
        return _StepResult(entry, files, "ran", worker_address)

    def _schedule_upload(self, step: Step, is_new: bool = False) -> None:
        """Schedule the upload of a result that is not private. No other code path publishes to the shared store."""
        if not step.is_private:
            self._cache.schedule_upload(self.action_keys[step].digest, is_new)

    def _execute_action(self, step: Step) -> tuple[Files, str | None]:
        """Return the outputs of the action of ``step``, and the worker's address unless it ran locally."""
        inputs = {name: self.action_keys.read_input(source) for name, source in self.action_keys[step].inputs.items()}
        if self._executor and not step.must_run_locally and (remote_result := self._executor.run_step(step, inputs)):
            return remote_result
        with self._job_slots:
            if self._is_finished:
                raise Error(INTERRUPTED_REASON)
            return resources.load_action(step.action)(inputs, **step.params), None

    def _check_reproducibility(self, step: Step, entry: CacheEntry, files: Files) -> None:
        """Raise Error unless ``files`` equal each store's result or, if neither store has one, a second execution's."""
        cached_entries = self._cache.get_local_entry(entry.key), self._cache.get_shared_entry(entry.key)
        references = [cached.outputs for cached in cached_entries if cached]
        second_files = None
        if not references:
            second_files, _ = self._execute_action(step)
            references = [hash_files(second_files)]
        for expected in references:
            if names := [name for name in entry.outputs | expected if entry.outputs.get(name) != expected.get(name)]:
                expected_files = second_files or self._cache.read_outputs(expected, may_download=True) or {}
                versions = {"rebuilt": files, "earlier": expected_files}
                directory = self.workspace.save_differing_outputs(step, names, versions)
                raise Error(
                    f"{step.name} is not reproducible: outputs {format_name_list(names)} differ between two runs with "
                    f"key {entry.key[:12]}. Both versions are in {directory}."
                )

    def _rebuild_missing_outputs(self, step: Step) -> Files:
        """Execute a built ``step`` again, because one of its outputs is in neither the workspace nor a store."""
        reason, start_time = "a cached output is missing or corrupt", time.perf_counter()
        expected, result = self._output_digests[step], self._execute_and_cache(step, reason)
        with self.workspace.acquire_lock():
            self._publish_result(step, result, reason, start_time)
        if result.entry.outputs != expected:  # the keys of its dependents were computed from the expected digests
            self._output_digests[step] = expected
            raise Error(f"{step.name}: {reason}, and the rebuilt outputs have different digests. Run the build again.")
        return result.files or {}

    def _publish_result(self, step: Step, result: _StepResult, reason: str, start_time: float) -> None:
        """Write the build record of ``step`` to the workspace, and its outputs unless its validator failed."""
        if self._is_finished:  # after an interrupt; the next run finds the result in the store
            raise Error(INTERRUPTED_REASON)
        record = create_run_record(step, result.status, reason, time.perf_counter() - start_time, result.origin)
        files = None if self._validators.get(step) in self.failures else result.files
        self._build_records[step] = self.workspace.publish_outputs(
            step, self.action_keys[step].components, result.entry, files, record, self._start_time
        )
        self._output_digests[step] = result.entry.outputs
        self._record_result(step, record)

    def _record_result(self, step: Step, record: RunRecord) -> None:
        self._run_records[step] = record
        self._listener.on_step_finished(step, record)

    def _get_lock(self, key: object) -> threading.Lock:
        return self._locks.setdefault(key, threading.Lock())
