"""Executes expensive steps on a Dask cluster, and falls back to local execution if the cluster is unusable."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...errors import Error
from ..entry import hash_files, is_safe_relative_path
from ..files import Files
from ..options import BuildOptions
from ..resources import list_action_modules
from ..step import Step
from .store import SharedStore

if TYPE_CHECKING:
    from .worker import JobResult, WorkerRequirements

log = logging.getLogger("bitkiln")

# Other steps take less time to execute than their files take to transfer.
REMOTE_TOOL_PREFIXES = ("yowasp", "unicorn", "vivado", "vitis")
POLL_INTERVAL_SECONDS = 0.5


class _NoWorkerError(Exception):
    """No compatible worker is available."""


class Cluster:
    """A Dask client, connected on first use. Jobs exchange their files through the shared store."""

    def __init__(self, options: BuildOptions, store: SharedStore) -> None:
        self._options = options
        self._store = store
        self._client: Any = None
        self._plugin_names: dict[WorkerRequirements, str] = {}
        self._is_compatible: dict[tuple[str, WorkerRequirements], bool] = {}  # by worker address and requirements
        self._unsatisfiable_requirements: set[WorkerRequirements] = set()
        self._warning_keys: set[str] = set()
        self._is_closed = False
        self._lock = threading.Lock()

    def run_step(self, step: Step, inputs: Files) -> tuple[Files, str] | None:
        """Return the outputs of ``step`` and the worker's address, or None if the caller must execute it locally."""
        if not any(tool.startswith(REMOTE_TOOL_PREFIXES) for tool in step.tools):
            return None
        try:
            result = self._run_job(step, inputs)
        except Exception as error:  # Dask's exceptions have no common base class
            self._warn_once("cluster", f"The cluster at {self._options.scheduler}: {error}. Running steps locally.")
            return None
        if result is None:
            return None
        address, outputs = result.worker_address, result.outputs
        if outputs is None or not all(map(is_safe_relative_path, outputs)):
            if result.step_error:
                raise Error(f"on worker {address}: {result.step_error}")
            message = f"Worker {address} cannot use the shared store: {result.store_error}. Running its steps locally."
            self._warn_once("store", message)
            return None
        blobs = self._store.download_blobs(set(outputs.values()))
        files = {name: blobs[blob.digest] for name, blob in outputs.items() if blob.digest in blobs}
        return (files, address) if len(files) == len(outputs) else None

    def close(self) -> None:
        """Unregister this run's worker plugins, and disconnect from the scheduler."""
        self._is_closed = True
        if self._client:
            with suppress(Exception), self._client:
                if self._client.status == "running":
                    for name in self._plugin_names.values():
                        self._client.unregister_worker_plugin(name)

    def _run_job(self, step: Step, inputs: Files) -> JobResult | None:
        """Upload ``inputs``, submit ``step`` and wait for its result. Return None if it must be executed locally."""
        from .worker import Job, WorkerRequirements, execute_job

        requirements = WorkerRequirements(list_action_modules(step.action, step.params), step.tools)
        if self._is_closed or requirements in self._unsatisfiable_requirements:
            return None
        input_digests = hash_files(inputs)
        try:
            self._has_compatible_worker(requirements)  # raises before the upload if the cluster is unusable
            if not self._store.upload_blobs({blob.digest: inputs[name] for name, blob in input_digests.items()}):
                return None
            job = Job(self._options, step.action, dict(step.params), input_digests)
            return self._wait_for_result(self._submit_job(requirements, lambda: execute_job(job)), requirements)
        except _NoWorkerError:
            self._unsatisfiable_requirements.add(requirements)
            raise

    def _wait_for_result(self, future: Future[JobResult], requirements: WorkerRequirements) -> JobResult | None:
        """Poll ``future`` until it completes, the cluster is closed, or no worker exists for `queue_timeout`."""
        last_worker_time, queue_timeout = time.monotonic(), self._options.queue_timeout
        while not self._is_closed:
            with suppress(TimeoutError):
                return future.result(POLL_INTERVAL_SECONDS)
            if self._has_compatible_worker(requirements):
                last_worker_time = time.monotonic()
            elif time.monotonic() - last_worker_time > queue_timeout:
                raise _NoWorkerError(f"no worker connected within `queue_timeout` ({queue_timeout:g} s)")
            else:
                self._warn_once("waiting", f"Waiting for workers at {self._options.scheduler}.")
        return None

    def _submit_job(self, requirements: WorkerRequirements, job: Callable[[], JobResult]) -> Future[JobResult]:
        """Submit ``job`` from a daemon thread, since joblib blocks forever if the scheduler or last worker exits."""
        from joblib import Parallel, delayed

        from .joblib_backend import DaskBackend

        def run_in_thread() -> None:
            try:
                backend = DaskBackend(self._client, requirements.get_resource_name())
                future.set_result(Parallel(backend=backend)([delayed(job)()])[0])
            except BaseException as error:
                future.set_exception(RuntimeError(f"a job raised {type(error).__name__}: {error}"))

        future = Future["JobResult"]()
        threading.Thread(target=run_in_thread, daemon=True).start()
        return future

    def _has_compatible_worker(self, requirements: WorkerRequirements) -> bool:
        """Return whether a worker satisfies ``requirements``, or False while there are none, as in a batch queue.

        Raises _NoWorkerError if the scheduler is unreachable, or if there are workers and all are incompatible.
        """
        from .worker import VersionResourcePlugin

        with self._lock:
            addresses = self._list_workers()
            if requirements not in self._plugin_names:
                self._plugin_names[requirements] = name = f"bitkiln-{os.urandom(8).hex()}"
                with suppress(Exception):  # raised by a worker without bitkiln, which is rejected below
                    self._client.register_plugin(VersionResourcePlugin(requirements), name)
            if unchecked := [address for address in addresses if (address, requirements) not in self._is_compatible]:
                replies = self._client.run(requirements.get_versions, workers=unchecked, on_error="return")
                for address, versions in replies.items():
                    self._check_worker_versions(address, requirements, versions)
        keys = [(address, requirements) for address in addresses]
        compatibilities = [self._is_compatible[key] for key in keys if key in self._is_compatible]
        if compatibilities and not any(compatibilities):
            raise _NoWorkerError("no worker has the same tool versions as this machine")
        return any(compatibilities)

    def _list_workers(self) -> list[str]:
        """Return the workers' addresses, connecting to the scheduler if necessary. The caller must hold the lock."""
        from distributed import Client

        if self._is_closed:
            raise _NoWorkerError("the connection to the scheduler is closed")
        timeout = self._options.timeout
        try:
            if self._client is None:
                self._client = Client(self._options.scheduler, timeout=timeout, set_as_default=False)
            if self._client.status != "running":
                raise OSError("the connection to the scheduler was lost")
            return list(self._client.sync(self._client.nthreads, callback_timeout=timeout))
        except OSError as error:
            self._is_closed = True
            raise _NoWorkerError(str(error) or f"no response within `timeout` ({timeout:g} s)") from None

    def _check_worker_versions(
        self, address: str, requirements: WorkerRequirements, actual: dict[str, str] | Exception
    ) -> None:
        """Record whether the ``actual`` versions of the worker at ``address`` equal this machine's, and warn if not."""
        if isinstance(actual, OSError):  # the worker has exited since it was listed
            return
        expected = requirements.get_versions()
        self._is_compatible[address, requirements] = actual == expected
        if isinstance(actual, Exception):
            self._warn_once(address, f"Worker {address} is rejected: {actual}.")
        elif mismatched_tools := [tool for tool in expected if actual.get(tool) != expected[tool]]:
            details = "; ".join(f"{tool} {actual.get(tool)}, not {expected[tool]}" for tool in mismatched_tools)
            self._warn_once(address, f"Worker {address} is rejected: it has {details}.")

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warning_keys:
            self._warning_keys.add(key)
            log.warning("%s", message)
