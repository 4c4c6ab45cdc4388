"""Fixtures that isolate each test, and that provide projects, servers and external programs."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from bitkiln.engine.files import acquire_file_lock
from support.projects import CHECKOUT, Project
from support.servers import SeaweedFs, SharedCacheUsers


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests, which need Verilator, QEMU and more")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def skip_unless_ci(reason):
    """Skip the test for a missing dependency, or fail it in CI, which must have every dependency."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def session_cache(tmp_path_factory):
    """The directory of a local store that all tests of a process share, so that they reuse compiled steps."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch, session_cache):
    """A temporary working directory and environment, so that no test uses the checkout or the user's stores."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("AWS_", "BITKILN_")) and not name.startswith(("BITKILN_TEST", "BITKILN_WRITE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("BITKILN_CACHE", str(session_cache))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project with its own local store. It is the working directory."""
    monkeypatch.setenv("BITKILN_CACHE", str(tmp_path / "store"))
    project = Project(tmp_path / "my project")
    monkeypatch.chdir(project.root)
    return project


@pytest.fixture(scope="session")
def find_executable():
    """A function that returns the path of an external program, and skips the test if that is not installed."""

    def find_path(name):
        if (path := shutil.which(name)) is None:
            skip_unless_ci(f"{name} is not installed")
        return path

    return find_path


@pytest.fixture(scope="session")
def s3_server(find_executable, tmp_path_factory):
    """A local S3 server."""
    server = SeaweedFs(find_executable("weed"), tmp_path_factory.mktemp("seaweedfs"))
    yield server
    server.daemon.kill()


@pytest.fixture
def cache_users(tmp_path):
    """A factory of projects whose shared store is a directory."""
    return SharedCacheUsers(tmp_path)


@pytest.fixture
def s3_cache_users(tmp_path, s3_server):
    """A factory of projects whose shared store is on ``s3_server``."""
    users = SharedCacheUsers(tmp_path, **s3_server.get_options(tmp_path.name))
    users.bucket = s3_server.open_bucket(tmp_path.name)
    return users


@pytest.fixture(scope="session")
def get_keras_directory(tmp_path_factory):
    """A function that returns the directory of keras_models.py's files for a Keras version. All workers share it."""
    if not find_spec("qkeras"):
        skip_unless_ci("the keras-tests extra is not installed")
    base_directory = tmp_path_factory.getbasetemp()

    def get_directory(version):
        path = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / f"keras{version}"
        with acquire_file_lock(path / "lock"):
            if not (path / "log").exists():
                with (path / "log").open("w") as log:
                    subprocess.run(
                        [sys.executable, CHECKOUT / "tests/support/keras_models.py", path, str(version)], stderr=log
                    )
        assert (path / "lambda.h5").exists(), (path / "log").read_text()
        return path

    return get_directory
