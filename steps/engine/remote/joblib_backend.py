"""A joblib backend that always submits to a Dask cluster.

joblib's own Dask backend runs a job in the calling process if the cluster has one thread, and fails if no worker has
connected yet. Its class is private, so this module implements the public ``ParallelBackendBase`` instead.
"""

from collections.abc import Callable
from typing import Any

from joblib import ParallelBackendBase


class DaskBackend(ParallelBackendBase):  # type: ignore[misc]
    """Submits each job through the Dask ``client``, to a worker that has the resource ``resource_name``."""

    supports_retrieve_callback = True

    def __init__(self, client: Any, resource_name: str) -> None:
        super().__init__()
        self._client = client
        self._resource_name = resource_name

    def effective_n_jobs(self, n_jobs: int) -> int:
        """Return 2 regardless of the cluster's size, because with 1 joblib runs the job in the calling process."""
        return 2

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], None]) -> Any:
        """Submit the batch ``func`` and return its Dask future, which is passed to ``callback`` on completion."""
        future = self._client.submit(func, pure=False, resources={self._resource_name: 1})
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Any) -> Any:
        """Return the result of the completed ``future``, or raise its exception."""
        return future.result()
