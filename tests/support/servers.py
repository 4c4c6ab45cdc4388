"""Servers on the loopback address, and users of a shared store."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml
from obstore.store import S3Store

from bitkiln.engine.files import write_files_atomically
from bitkiln.engine.remote.signing import write_new_key
from support.projects import Project

HOST = "127.0.0.1"
ACCESS_KEY, SECRET_KEY = "bitkiln-test-access", "bitkiln-test-secret-0123456789"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
SHARED_STORE_WARNING = "The shared store"  # the prefix of the warning that any failure of the store causes


def find_free_ports(count):
    """Return ``count`` distinct TCP ports that are unused on HOST."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, timeout=120):
    """Poll ``condition`` and return its first true result. Fail after ``timeout`` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after the timeout of {timeout} s"
        time.sleep(0.02)
    return result


class Daemon:
    """A background process in its own session, whose output is appended to ``log_path``."""

    def __init__(self, command, log_path, **popen_options):
        with log_path.open("a") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **popen_options)

    def kill(self):
        """Send SIGKILL to the process group, and wait for the process to exit."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class SeaweedFs:
    """An S3 server with one bucket, `team`, and its data in ``directory``."""

    def __init__(self, executable, directory):
        identity = {"name": "team", "actions": ["Admin", "Read", "List", "Write"]}
        identity["credentials"] = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        services = "master", "volume", "filer", "s3"
        port_flags = [f"{service}.port{suffix}" for service in services for suffix in ("", ".grpc")]
        ports = dict(zip(port_flags, find_free_ports(len(port_flags)), strict=True))
        self._directory, self.endpoint = directory, f"http://{HOST}:{ports['s3.port']}"
        self._command = [executable, "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false"]
        self._command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]
        self._command += ["-volume.max=64", "-volume.minFreeSpace=1MiB", "-master.electionTimeout=1s"]
        self._command += [f"-{flag}={port}" for flag, port in ports.items()]
        self.start_daemon()

    def start_daemon(self):
        """Start or restart the server, and wait until it accepts concurrent writes."""

        def accepts_writes():
            assert self.daemon.process.poll() is None, (self._directory / "log").read_text()
            # The first write creates the bucket. Concurrent writes fail until its volumes exist.
            with suppress(Exception), ThreadPoolExecutor(16) as pool:
                return all(pool.map(lambda index: self.open_bucket("probe").put(str(index), b"x" * 5000), range(64)))
            time.sleep(0.2)
            return False

        environment = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        self.daemon = Daemon(self._command, self._directory / "log", cwd=self._directory, env=environment)
        try:
            wait_until(accepts_writes)
        except BaseException:
            self.daemon.kill()
            raise

    def open_bucket(self, prefix):
        """Return an obstore client for the objects under ``prefix``."""
        return S3Store(
            "team",
            prefix=prefix,
            endpoint=self.endpoint,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
            access_key_id=ACCESS_KEY,
            secret_access_key=SECRET_KEY,
        )

    def get_options(self, prefix):
        """Return the bitkiln.yaml options for a shared store under ``prefix``."""
        return {"shared": f"s3://team/{prefix}", "endpoint": self.endpoint, "credentials": "environment"}


@contextmanager
def _serve_http(handler, tls_context=None):
    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server((HOST, 0), handler) as server:
        server.url = f"{'https' if tls_context else 'http'}://{HOST}:{server.server_port}"
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serve_directory(directory, intercept_request=lambda request: None, tls_context=None):
    """Yield a web server for ``directory``, which logs each request in its ``requested_paths``.

    ``intercept_request`` may delay a request, or return an error status to respond with.
    """

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            with suppress(OSError):
                if status := intercept_request(self):
                    self.send_error(status, explain=str(self.headers))
                else:
                    super().do_GET()

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

        def log_message(self, *_): ...

    with _serve_http(partial(Handler, directory=directory), tls_context) as server:
        server.requested_paths = []
        yield server


@contextmanager
def serve_restricted_s3(directory, may_list):
    """Yield the options for a mock of S3 that lacks DeleteObjects.

    Unless ``may_list``, an absent object has status 403, as on AWS.
    """

    class Handler(SimpleHTTPRequestHandler):
        def send_xml(self, status, text=""):
            self.send_response(status)
            self.send_header("ETag", '"0"')
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(text.encode())

        def handle_request(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = directory / unquote(url.path).lstrip("/")
            if f"Credential={ACCESS_KEY}/" not in self.headers.get("Authorization", ""):
                self.send_xml(403, "<Error><Code>InvalidAccessKeyId</Code></Error>")
            elif self.command == "POST":
                self.send_xml(501, "<Error><Code>NotImplemented</Code></Error>")
            elif self.command == "PUT":
                write_files_atomically({path: body}, directory / "staging")
                self.send_xml(200)
            elif self.command == "DELETE":
                path.unlink(missing_ok=True)
                self.send_xml(204)
            elif path.is_file():
                getattr(super(), f"do_{self.command}")()
            elif not may_list:
                self.send_xml(403, "<Error><Code>AccessDenied</Code></Error>")
            elif prefix := parse_qs(url.query).get("prefix"):
                keys = (file.relative_to(path) for file in (path / prefix[0]).rglob("*") if file.is_file())
                fields = "<Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
                contents = "".join(f"<Contents><Key>{key}</Key>{fields}</Contents>" for key in keys)
                self.send_xml(200, f"<ListBucketResult>{contents}</ListBucketResult>")
            else:
                self.send_xml(404)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

        def log_message(self, *_): ...

    with _serve_http(partial(Handler, directory=directory)) as server:
        yield {"shared": "s3://shared", "endpoint": server.url, "credentials": "environment"}


class SharedCacheUsers:
    """Creates projects that trust one signing key and use one shared store, by default ``directory``/shared."""

    def __init__(self, directory, **options):
        self.directory, self.key_path = directory, directory / "team.key"
        self.options = {"shared": str(directory / "shared"), "trust": [write_new_key(self.key_path)], **options}

    def create_user(self, name, publishes=False, **options):
        """Return a new project with its own local store, and with the signing key if ``publishes``."""
        user = Project(self.directory / name, BITKILN_CACHE=str(self.directory / f"{name}.store"), **CREDENTIALS)
        (user.root / "bitkiln.yaml").write_text(yaml.safe_dump(self.options | options))
        if publishes:
            user.environment["BITKILN_SIGNING_KEY"] = str(self.key_path)
        return user


def start_dask_daemon(*arguments, log_path, **popen_options):
    """Run the `dask` command with ``arguments`` on HOST, and return its Daemon."""
    command = [sys.executable, "-m", "dask", *arguments, "--host", HOST, "--no-dashboard"]
    return Daemon([*command, "--dashboard-address", f"{HOST}:0"], log_path, cwd=log_path.parent, **popen_options)
