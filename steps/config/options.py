"""Reads the build options from bitkiln.yaml, the environment and doit's command-line variables."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import structs

from ..engine.options import OPTIONS_FILE, BuildOptions, parse_size
from ..errors import Error, error_context
from .document import convert_document, parse_yaml, read_file

PUBLIC_KEY_PATTERN = r"\Aed25519:[\w-]{43}\Z"
# `trust` determines whose native code a project executes, so only the project's own file may set it.
OVERRIDABLE_OPTIONS = tuple(name for name in BuildOptions.__struct_fields__ if name != "trust")


def read_options(root: Path, variables: Mapping[str, str] = {}) -> BuildOptions:
    """Return the validated options of the project in ``root``.

    doit's ``variables`` override BITKILN_NAME, which overrides the file. An empty value restores the default.
    """
    candidates = root / OPTIONS_FILE, (root / OPTIONS_FILE).with_suffix(".yml")
    path = next(filter(Path.exists, candidates), None)
    with error_context(OPTIONS_FILE):
        document = parse_yaml(read_file(path)) if path else {}
        document = {key: value for key, value in document.items() if value not in (None, "")}
        for number, key in enumerate(convert_document(document, BuildOptions).trust, 1):
            if not re.match(PUBLIC_KEY_PATTERN, key, re.ASCII):  # the message omits the value, which may be a secret
                raise Error(f"trust: entry {number} is not a public key in the format of `bitkiln cache keygen`.")
    for name in OVERRIDABLE_OPTIONS:
        if (value := variables.get(name, os.environ.get(f"BITKILN_{name.upper()}"))) == "":
            document.pop(name, None)
        elif value is not None:
            document[name] = value
    options = convert_document(document, BuildOptions)
    with error_context("cache_size"):
        parse_size(options.cache_size)
    if options.scheduler and not options.shared:
        raise Error("`scheduler` requires `shared`, because workers exchange files through the shared store.")
    return _normalize_locations(options, root)


def _normalize_locations(options: BuildOptions, root: Path) -> BuildOptions:
    """Return ``options`` with validated URLs, and with relative paths resolved against ``root``."""
    shared, endpoint, credentials = options.shared, options.endpoint, options.credentials
    if shared and "://" in shared:
        shared = _normalize_url("shared", shared, ("s3", "https", "http"), "a directory, or a URL")
    elif shared:
        shared = str(root / Path(shared).expanduser())
    if endpoint:
        endpoint = _normalize_url("endpoint", endpoint, ("https", "http"), "a URL")
    if credentials is not None and credentials != "environment":
        credentials = str(root / Path(credentials).expanduser())
    return structs.replace(options, shared=shared, endpoint=endpoint, credentials=credentials)


def _normalize_url(key: str, text: str, schemes: tuple[str, ...], expected: str) -> str:
    """Return the URL ``text`` without a trailing slash. Errors omit ``text``, which may contain a secret."""
    try:
        url = urlsplit(text)
    except ValueError:
        url = urlsplit("")
    if "@" in text or url.query or url.fragment:
        raise Error(
            f"{key}: the URL has user information, a query or a fragment, which could expose a password or token in "
            "logs. Remove that component, and set `credentials`."
        )
    if url.scheme not in schemes or not url.netloc:
        raise Error(f"{key}: expected {expected} that starts with {':// or '.join(schemes)}://.")
    return url.geturl().rstrip("/")
