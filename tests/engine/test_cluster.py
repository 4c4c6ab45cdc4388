"""Remote execution of expensive steps, on real Dask worker processes."""

import os
from contextlib import ExitStack

import pytest
from distributed import Client

from support.models import create_mlp_model
from support.projects import Project
from support.servers import CREDENTIALS, HOST, find_free_ports, start_dask_daemon, wait_until

pytestmark = pytest.mark.slow

FALLBACK_WARNING = "steps locally"


class DaskCluster:
    """A scheduler and its workers, which are killed when ``stack`` exits."""

    def __init__(self, stack, directory):
        self._stack, self._directory = stack, directory
        (port,) = find_free_ports(1)
        self.address = f"tcp://{HOST}:{port}"
        scheduler = start_dask_daemon("scheduler", "--port", str(port), log_path=directory / "scheduler.log")
        self.scheduler = stack.enter_context(scheduler)
        self.client = stack.enter_context(Client(self.address, timeout=120, set_as_default=False))

    def start_worker(self, **environment):
        """Start a single-threaded worker, and return its Daemon and its address."""
        previous_addresses = set(self.client.nthreads())
        arguments = "worker", self.address, "--nthreads", "1", "--no-nanny"
        environment = os.environ | CREDENTIALS | environment
        daemon = start_dask_daemon(*arguments, log_path=self._directory / "workers.log", env=environment)
        self._stack.enter_context(daemon)
        return daemon, wait_until(lambda: set(self.client.nthreads()) - previous_addresses).pop()

    def list_active_jobs(self, address):
        """Return the keys of the jobs that are assigned to the worker at ``address``."""
        return self.client.processing().get(address, ())


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield DaskCluster(stack, tmp_path)


def read_worker_addresses(project):
    """Return the addresses of the workers that executed steps in the last run of ``project``."""
    return {record["where"] for record in project.read_records() if record["status"] == "ran"} - {None}


def test_sweep_completes_after_a_worker_is_killed(s3_cache_users, cluster):
    (killed_worker, killed_address), (_, remaining_address) = cluster.start_worker(), cluster.start_worker()
    user = s3_cache_users.create_user("user", publishes=True, scheduler=cluster.address)
    reader, local = s3_cache_users.create_user("reader"), Project(s3_cache_users.directory / "local")
    for project in user, reader, local:
        project.write_design("net", create_mlp_model([0], sizes=(4, 2)), board="icebreaker", sweep={"seed": [1, 2]})
    process, assigned_jobs = user.start_process("-v", "2"), set()

    def is_running_third_job():
        assigned_jobs.update(active_jobs := cluster.list_active_jobs(killed_address))
        return len(assigned_jobs) > 2 and active_jobs

    wait_until(is_running_third_job, 600)
    killed_worker.kill()
    output = process.communicate()[0]
    assert process.returncode == 0 and FALLBACK_WARNING not in output, output
    # The killed worker may have completed no job.
    assert read_worker_addresses(user) | {killed_address} == {killed_address, remaining_address}
    executed = [record for record in user.read_records() if record["status"] == "ran"]
    expensive = [record for record in executed if record["step"].endswith((":routed", ":shell", ":program"))]
    assert len(expensive) == 4 and all(record["where"] for record in expensive)
    local.run_doit()
    assert user.read_outputs() == local.read_outputs()
    assert len({content for name, content in local.read_outputs().items() if name.endswith("routed.txt")}) == 2

    reader.run_doit("reuse=require")


def test_worker_with_different_versions_is_rejected(cache_users, cluster):
    site = cache_users.directory / "site"
    (site / "unicorn-0.1.dist-info").mkdir(parents=True)
    (site / "unicorn-0.1.dist-info/METADATA").write_text("Name: unicorn\nVersion: 0.1\n")
    _, incompatible_address = cluster.start_worker(PYTHONPATH=str(site))
    user = cache_users.create_user("user", scheduler=cluster.address)
    user.write_design("net", create_mlp_model(), board="mps2-an386")
    assert f"Worker {incompatible_address} is rejected: it has unicorn 0.1, not " in user.run_doit()
    assert read_worker_addresses(user) == set()

    _, compatible_address = cluster.start_worker()
    user.write_design("net", sweep={"board": ["mps2-an386", "virt-rv32", "disco-l476vg", "nucleo-g0b1re"]})
    assert user.run_doit().count("is rejected") == 1
    assert read_worker_addresses(user) == {compatible_address}
    assert not (cache_users.directory / "shared/v1/entries").exists()  # no process has a signing key


def test_build_waits_for_workers_and_falls_back_without_a_scheduler(cache_users, cluster):
    user = cache_users.create_user("user", scheduler=cluster.address, timeout=3)

    def start_queued_build(seed):
        user.write_design("net", create_mlp_model((seed, 0, 0)), board="mps2-an386")
        process = user.start_process()
        assert any("Waiting for workers" in line for line in process.stdout)
        return process

    user.write_design("net", create_mlp_model(), board="mps2-an386")
    assert "no worker connected within `queue_timeout` (1 s)" in user.run_doit("queue_timeout=1")

    process = start_queued_build(1)
    worker, address = cluster.start_worker()
    assert process.wait(120) == 0 and read_worker_addresses(user) == {address}
    worker.kill()
    wait_until(lambda: not cluster.client.nthreads())

    process = start_queued_build(2)
    cluster.client.close()
    cluster.scheduler.kill()
    assert FALLBACK_WARNING in process.communicate()[0] and process.returncode == 0
    assert FALLBACK_WARNING in user.run_doit("-a")
