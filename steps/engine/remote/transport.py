"""Requests to a directory, an S3 bucket or a web server, with a limit on the total delay that they add to a run."""

import configparser
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.exceptions import PermissionDeniedError
from obstore.store import HTTPStore, LocalStore, S3Store

from ...errors import Error
from ..entry import STORE_FORMAT
from ..garbage_collection import ObjectInfo
from ..options import BuildOptions

# These give each request a deadline. `timeout` limits the sum of a run's deadline overruns.
READ_LATENCY_SECONDS, WRITE_LATENCY_SECONDS, MIN_BYTES_PER_SECOND = 0.25, 1.0, 500_000
TOKEN_VARIABLE = "BITKILN_TOKEN"
# By obstore's name: the key in an AWS credentials file, which in upper case is the environment variable.
AWS_CREDENTIAL_KEYS = {
    "access_key_id": "aws_access_key_id",
    "secret_access_key": "aws_secret_access_key",
    "token": "aws_session_token",
}


class StoreUnavailableError(Error):
    """A request to the shared store failed or timed out. The message contains no secret."""


class ForbiddenError(StoreUnavailableError):
    """HTTP status 403, which S3 also returns for an absent object if the caller lacks s3:ListBucket."""


class Transport:
    """Transfers objects by their paths under the store's format directory. Requests raise StoreUnavailableError."""

    def __init__(self, options: BuildOptions, may_create: bool) -> None:
        self._timeout = self._remaining_timeout = options.timeout
        self._delay_counted_until = 0.0
        self._uses_http = not (options.shared or "").startswith("/")
        self._secrets = _read_credentials(options)
        self._lock = threading.Lock()
        self._store: Any = self._run_request(
            WRITE_LATENCY_SECONDS, lambda: _open_store(options, self._secrets, may_create)
        )

    def get_object(self, path: str, max_size: int, expected_size: int = 0) -> bytes | None:
        """Return the content of ``path``: None if it is absent, and empty if it exceeds ``max_size`` bytes."""

        def send_get() -> bytes | None:
            try:
                result = self._store.get(f"{STORE_FORMAT}/{path}")
            except FileNotFoundError:
                return None
            return bytes(result.bytes()) if result.meta["size"] <= max_size else b""

        return self._run_request(READ_LATENCY_SECONDS + expected_size / MIN_BYTES_PER_SECOND, send_get)

    def has_object(self, path: str) -> bool:
        """Return whether ``path`` exists and is readable."""

        def send_head() -> bool:
            try:
                return bool(self._store.head(f"{STORE_FORMAT}/{path}"))
            except FileNotFoundError, PermissionDeniedError:  # if access is really denied, the upload reports it
                return False

        return self._run_request(WRITE_LATENCY_SECONDS, send_head)

    def put_object(self, path: str, content: bytes) -> None:
        """Write ``content`` to ``path`` atomically, in one request: a killed multipart upload would leak its parts."""
        allowed_seconds = WRITE_LATENCY_SECONDS + len(content) / MIN_BYTES_PER_SECOND
        self._run_request(
            allowed_seconds, lambda: self._store.put(f"{STORE_FORMAT}/{path}", content, use_multipart=False)
        )

    def list_objects(self, directory: str) -> Iterator[ObjectInfo]:
        """Yield every object under the subdirectory ``directory``."""
        pages = self._store.list(f"{STORE_FORMAT}/{directory}", chunk_size=1000)
        while page := self._run_request(self._timeout, lambda: next(pages, None)):
            for metadata in page:
                path = metadata["path"].removeprefix(f"{STORE_FORMAT}/")
                yield ObjectInfo(path, metadata["size"], metadata["last_modified"].timestamp())

    def delete_object(self, path: str) -> None:
        """Delete ``path`` if it exists."""

        def send_delete() -> None:
            with suppress(FileNotFoundError):
                self._store.delete(f"{STORE_FORMAT}/{path}")

        self._run_request(WRITE_LATENCY_SECONDS, send_delete)

    def _run_request[T](self, allowed_seconds: float, request: Callable[[], T]) -> T:
        """Return the result of ``request``, and subtract its time beyond ``allowed_seconds`` from the timeout.

        It runs on a daemon thread that is abandoned if it hangs, as calls on an unreachable NFS mount do.
        """
        future = Future[T]()

        def run_in_thread() -> None:
            try:
                future.set_result(request())
            except BaseException as error:  # a Rust panic in obstore does not derive from Exception
                future.set_exception(error)

        deadline = time.monotonic() + allowed_seconds
        if self._remaining_timeout > 0:
            (thread := threading.Thread(target=run_in_thread, daemon=True)).start()
            thread.join(allowed_seconds + self._remaining_timeout)
        with self._lock:  # the overlapping delays of concurrent requests are counted once
            if (delay := time.monotonic() - max(deadline, self._delay_counted_until)) > 0:
                self._remaining_timeout -= delay
                self._delay_counted_until = time.monotonic()
        if not future.done():
            self._remaining_timeout = 0
            raise StoreUnavailableError(f"the total delay of its responses exceeds `timeout` ({self._timeout:g} s)")
        if error := future.exception():
            if self._uses_http and isinstance(error, PermissionDeniedError):
                raise ForbiddenError(self._format_error(error))
            raise StoreUnavailableError(self._format_error(error))
        return future.result()

    def _format_error(self, error: BaseException) -> str:
        """Return the cause of ``error``. A response body may quote credentials, so only its error code is included."""
        text = str(error)
        for secret in self._secrets.values():
            text = text.replace(secret, "***")
        if status := re.search(r"status code: (\d{3}[\w ]*)", text):
            return " ".join([status[1].strip(), *re.findall(r"<Code>(\w+)</Code>", text)[:1]])
        causes = re.findall(r'message: "([^"\n]*)"', text) or re.findall(r"InvalidCertificate\(\s*(\w+)", text)
        cause = causes[0] if causes else text.partition("\n")[0].rpartition(" - ")[2][:200]
        return f"its TLS certificate is invalid: {cause}" if "InvalidCertificate" in text else cause or repr(error)


def _read_credentials(options: BuildOptions) -> dict[str, str]:
    """Return the secrets from the source that ``options.credentials`` names. No other source is searched."""
    location, source = options.shared or "", options.credentials
    if source is None or location.startswith("/"):
        return {}
    if not location.startswith("s3:"):
        if source != "environment" or not os.environ.get(TOKEN_VARIABLE):
            raise StoreUnavailableError(
                f"authenticating to a web server requires `credentials: environment` and the variable {TOKEN_VARIABLE}"
            )
        return {"token": os.environ[TOKEN_VARIABLE].strip()}
    if source == "environment":
        secrets = {name: os.environ.get(key.upper(), "").strip() for name, key in AWS_CREDENTIAL_KEYS.items()}
    else:
        profiles = configparser.ConfigParser(interpolation=None)
        try:
            profiles.read(source, "utf-8-sig")
        except configparser.Error, ValueError:
            raise StoreUnavailableError(f"credentials: {source} is not a valid AWS credentials file") from None
        secrets = {name: profiles.get(options.profile, key, fallback="") for name, key in AWS_CREDENTIAL_KEYS.items()}
        source = f"profile {options.profile!r} of {source}"
    if not secrets["access_key_id"] or not secrets["secret_access_key"]:
        raise StoreUnavailableError(f"the {source} does not define both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return {name: value for name, value in secrets.items() if value}


def _open_store(options: BuildOptions, secrets: dict[str, str], may_create: bool) -> Any:
    """Return the obstore client for ``options.shared``. If ``may_create``, a missing directory is created."""
    location = options.shared or ""
    if location.startswith("/"):
        if may_create:
            Path(location).mkdir(exist_ok=True)  # a missing parent indicates a file system that is not mounted
        Path(location).stat()
        return LocalStore(location)
    timeout, backoff = timedelta(seconds=options.timeout), timedelta(milliseconds=50)
    client_options: Any = {
        "allow_http": True,
        "connect_timeout": timeout,
        "read_timeout": timeout,
        "timeout": timedelta(hours=1),
    }
    retry_config: Any = {"max_retries": 2, "retry_timeout": timeout, "backoff": {"init_backoff": backoff}}
    if not location.startswith("s3:"):
        client_options["default_headers"] = {"Authorization": f"Bearer {secrets['token']}"} if secrets else {}
        return HTTPStore(location, client_options=client_options, retry_config=retry_config)
    bucket, _, prefix = location.removeprefix("s3://").partition("/")
    # Some servers lack DeleteObjects, which obstore would use even for a single object.
    config: Any = {"region": options.region, "skip_signature": not secrets, "disable_bulk_delete": True}
    if options.endpoint:  # if only `endpoint` were set, AWS_ENDPOINT_URL_S3 in the environment would override it
        config |= dict.fromkeys(("endpoint", "aws_endpoint_url_s3"), options.endpoint)
    # Without a provider, obstore would search the environment and then query the instance metadata service.
    credential: Any = {"access_key_id": "", "secret_access_key": "", "expires_at": None} | secrets
    return S3Store(
        bucket,
        prefix=prefix or None,
        config=config,
        client_options=client_options,
        retry_config=retry_config,
        credential_provider=lambda: credential,
    )
