"""Reads and hashes bitkiln's own files, loads actions, and looks up the versions of tools."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct, structs

from ..errors import Error
from .code import ROOT, hash_code, read_unbuffered
from .files import Files, compute_digest
from .programs import VERSION_FLAGS, query_program_version
from .step import IncludeScanner, Resource

# The distributions in each of bitkiln's extras, or a prefix of their names.
EXTRAS = {
    "fpga": ("yowasp", "pyserial"),
    "firmware": ("unicorn", "pyelftools"),
    "shared": ("cryptography", "obstore"),
    "hls": ("hls4ml",),
    "cluster": ("distributed", "joblib"),
}


def get_package_directory(package: str) -> Path:
    """Return the directory of bitkiln's subpackage ``package``, or of bitkiln itself if ``package`` is empty."""
    return Path(import_module(f"{ROOT}.{package}".rstrip(".")).__path__[0])


def read_resource(resource: Resource) -> bytes:
    """Return the content of ``resource``."""
    return (get_package_directory(resource.package) / resource.name).read_bytes()


def find_transitive_includes(
    scanner: IncludeScanner, sources: Iterable[bytes], load_resource: Callable[[Resource], bytes]
) -> dict[str, bytes]:
    """Return the content of each file that ``sources`` include, directly or transitively, by file name."""
    includes: dict[str, bytes] = {}
    pending = list(sources)
    while pending:
        for stem in re.findall(scanner.include_pattern, pending.pop()):
            name = stem.decode() + scanner.suffix
            if name not in includes:
                candidates = (f"{directory}/{name}" for directory in scanner.directories)
                path = next(path for path in candidates if (get_package_directory(scanner.package) / path).exists())
                includes[name] = load_resource(Resource(scanner.package, path))
                pending.append(includes[name])
    return includes


def list_action_modules(action: str, params: Mapping[str, object] = {}) -> tuple[str, ...]:
    """Return the module of ``action``, and each module of bitkiln that defines the class of a value within ``params``.

    An action can call the methods of a parameter, such as an FPGA family, whose module it does not import.
    """
    modules = {f"{ROOT}.{action.partition(':')[0]}"}
    pending = list(params.values())
    while pending:
        value = pending.pop()
        if (module := type(value).__module__).startswith(f"{ROOT}."):
            modules.add(module)
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, (list, tuple, set, frozenset)):
            pending += value
        elif isinstance(value, Struct):
            pending += structs.astuple(value)
        elif dataclasses.is_dataclass(value):
            pending += (getattr(value, field.name) for field in dataclasses.fields(value))
    return tuple(sorted(modules))


def hash_action_code(action: str, params: Mapping[str, object] = {}) -> str:
    """Return the digest of the modules that ``action`` can execute when it is called with ``params``."""
    return hash_code(*list_action_modules(action, params))


def hash_installation() -> str:
    """Return the digest of all of bitkiln's code, kernels and templates."""
    digests = [_hash_directory(get_package_directory(package)) for package in ("kernels", "templates")]
    return compute_digest("".join([hash_code(), *digests]).encode())


def load_action(action: str) -> Callable[..., Files]:
    """Import and return the function that ``action`` names as "module:function"."""
    module_name, function_name = action.split(":")
    function: Callable[..., Files] = getattr(import_module(f"{ROOT}.{module_name}"), function_name)
    return function


def _hash_directory(root: Path) -> str:
    directories = ((parent, names) for parent, _, names in os.walk(root) if not parent.endswith("__pycache__"))
    files = sorted((f"{parent}/{name}", name) for parent, names in directories for name in names)
    return compute_digest(b"\0".join(name.encode() + b"\0" + read_unbuffered(path) for path, name in files))


@cache
def get_tool_version(tool: str) -> str:
    """Return the version of ``tool``, a Python distribution or a program. Raises Error if it is not installed."""
    if tool in VERSION_FLAGS:
        return query_program_version(tool)
    try:
        distribution = metadata.distribution(tool)
    except metadata.PackageNotFoundError:
        extra = next((name for name, prefixes in EXTRAS.items() if tool.startswith(prefixes)), None)
        hint = f" (part of bitkiln's {extra!r} extra)" if extra else ""
        raise Error(f"{tool}{hint} is not installed. Run: pip install {tool}") from None
    # Parsing all of the metadata, including the long description, would dominate the time of a null build.
    match = re.search(r"^Version: (.*)", distribution.read_text("METADATA") or "", re.MULTILINE)
    return match[1] if match else distribution.version


def find_package_directory(module: str) -> Path:
    """Return the directory of the installed package ``module``, without importing it."""
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise Error(f"{module} is not installed. Run: pip install {module.replace('_', '-')}")
    return Path(spec.origin).parent
