"""The code that runs on a Dask worker. It accesses blobs with its own credentials, and never has a signing key."""

from typing import Any, NamedTuple

from distributed import Status, WorkerPlugin, get_worker

from ...errors import Error
from .. import resources
from ..code import hash_code
from ..entry import OutputDigests, hash_files
from ..files import compute_digest
from ..options import BuildOptions
from .objects import InvalidObjectError, RemoteStore, map_concurrently
from .transport import StoreUnavailableError


class WorkerRequirements(NamedTuple):
    """The components of a step's key that depend on the machine that executes it."""

    modules: tuple[str, ...]  # as `resources.list_action_modules` returns them
    tools: tuple[str, ...]

    def get_versions(self) -> dict[str, str]:
        """Return the digest of the modules' code and the version of each tool, on the calling machine."""
        versions = {"bitkiln": hash_code(*self.modules)[:16]}
        for tool in self.tools:
            try:
                versions[tool] = resources.get_tool_version(tool)
            except Error:
                versions[tool] = "missing"
        return versions

    def get_resource_name(self) -> str:
        """Return the Dask resource that a job requires, so that it is scheduled only where the versions match."""
        return "bitkiln-" + compute_digest(repr(self.get_versions()).encode())[:24]


class VersionResourcePlugin(WorkerPlugin):  # type: ignore[misc]
    """Makes every worker, including one that connects later, advertise its versions as a Dask resource."""

    def __init__(self, requirements: WorkerRequirements) -> None:
        self.requirements = requirements

    async def setup(self, worker: Any) -> None:
        """Give ``worker`` one unit of the resource per thread."""
        await worker.set_resources(**{self.requirements.get_resource_name(): worker.state.nthreads})
        # The scheduler retries unschedulable jobs when a worker's status becomes `running`, but not on a new resource.
        if worker.status == Status.running:
            worker.status = Status.paused
            worker.status = Status.running


class Job(NamedTuple):
    """An action to execute on a worker. Its inputs are blobs in the shared store."""

    options: BuildOptions
    action: str
    params: dict[str, Any]
    inputs: OutputDigests


class JobResult(NamedTuple):
    """The digests of a job's outputs in the shared store, or the message of its error."""

    worker_address: str
    outputs: OutputDigests | None = None
    step_error: str = ""
    store_error: str = ""


def execute_job(job: Job) -> JobResult:
    """Download the inputs of ``job``, execute its action, and upload its outputs."""
    address = get_worker().address
    try:
        remote = RemoteStore(job.options)
        inputs = dict(zip(job.inputs, map_concurrently(remote.read_blob, job.inputs.values()), strict=True))
        files = resources.load_action(job.action)(inputs, **job.params)
        outputs = hash_files(files)
        remote.write_blobs({blob.digest: files[name] for name, blob in outputs.items()})
    except (StoreUnavailableError, InvalidObjectError) as error:
        return JobResult(address, store_error=str(error))
    except Error as error:
        return JobResult(address, step_error=str(error))
    return JobResult(address, outputs)
