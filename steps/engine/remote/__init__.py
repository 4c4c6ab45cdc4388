"""Remote caching and remote execution. This module creates a Build from a project's options."""

import os
from collections.abc import Callable

from .. import resources
from ..build import Build, BuildPolicy
from ..cache import Cache
from ..options import BuildOptions, parse_size
from ..records import BuildListener
from ..step import Step
from ..store import LocalStore, get_store_directory
from ..workspace import Workspace

SIGNING_KEY_VARIABLE = "BITKILN_SIGNING_KEY"


def require_extra(extra: str) -> None:
    """Raise Error unless every distribution in bitkiln's ``extra`` is installed."""
    for distribution in resources.EXTRAS[extra]:
        resources.get_tool_version(distribution)


def start_build(
    workspace: Workspace,
    options: BuildOptions,
    listener: BuildListener | None,
    should_download_outputs: Callable[[Step], bool],
    job_count: int,
    always_execute: bool = False,
) -> Build:
    """Return a Build that uses the shared store and the cluster that ``options`` configure, if any."""
    local, shared, cluster = LocalStore(get_store_directory()), None, None
    if options.shared:
        from .store import SharedStore

        shared = SharedStore(options, local, os.environ.get(SIGNING_KEY_VARIABLE))
        if options.scheduler:
            require_extra("cluster")
            from .cluster import Cluster

            cluster = Cluster(options, shared)
    cache = Cache(local, parse_size(options.cache_size), shared, options.trust)
    policy = BuildPolicy(
        "never" if always_execute and options.reuse == "allow" else options.reuse, job_count, should_download_outputs
    )
    return Build(workspace, cache, policy, listener, cluster)


def create_read_only_build(workspace: Workspace, options: BuildOptions) -> Build:
    """Return a Build for querying the state of ``workspace``. It executes no step and makes no network request."""
    cache = Cache(LocalStore(get_store_directory()), parse_size(options.cache_size), trusted_keys=options.trust)
    return Build(workspace, cache, BuildPolicy("require", should_download_outputs=lambda step: False))


def get_cache_policy_fingerprint(options: BuildOptions) -> object:
    """Return the trusted keys and the upload epoch. If either changes, an up-to-date design must be checked again."""
    if not options.shared:
        return options.trust
    from .store import fetch_upload_epoch

    return options.trust, fetch_upload_epoch(options, os.environ.get(SIGNING_KEY_VARIABLE))
