"""A snapshot of bitkiln's Python source, taken at import. The process both hashes and executes this snapshot."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import resolve_name, spec_from_file_location
from io import FileIO
from pathlib import Path
from types import CodeType
from typing import NamedTuple

ROOT = __name__.split(".")[0]
# Parsing the modules would add 0.3 s to every rebuild. All imports within bitkiln are relative, and a test compares
# the result of these patterns with the import graph.
_IMPORT = rb"(?m)^ *from (\.[\w.]*) import (\([^)]*\)|.*)"
_TYPE_CHECKING_BLOCK = rb"(?m)^if TYPE_CHECKING:\s*\n(?: .*\n|\r?\n)*"


class _Module(NamedTuple):
    path: str
    package: str  # the base of its relative imports
    source: bytes


def read_unbuffered(path: str) -> bytes:
    """Return the file's content. For the hundreds of small files of a null build, this is twice as fast as pathlib."""
    with FileIO(path) as file:
        return file.readall()


def _read_modules() -> Iterator[tuple[str, _Module]]:
    root = str(Path(__file__).parent.parent)
    for directory, subdirectories, file_names in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        package = ROOT + directory.removeprefix(root).replace(os.sep, ".")
        for stem, _, suffix in (name.rpartition(".") for name in file_names):
            if suffix == "py" and stem.isidentifier():  # excludes editors' lock files
                path, name = f"{directory}/{stem}.py", package if stem == "__init__" else f"{package}.{stem}"
                yield name, _Module(path, package, read_unbuffered(path))


_MODULES = dict(_read_modules())


class _SnapshotImporter(SourceFileLoader):
    """Loads modules from the snapshot. Most are imported lazily, when their files may have been edited or upgraded."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        module = _MODULES.get(name)
        return spec_from_file_location(name, module.path, loader=cls(name, module.path)) if module else None

    def get_code(self, fullname: str) -> CodeType | None:
        source = _MODULES[fullname].source
        with suppress(FileNotFoundError):
            if read_unbuffered(self.path) == source:
                return super().get_code(fullname)  # uses the bytecode cache
        return compile(source, self.path, "exec", dont_inherit=True)


def install_importer() -> None:
    """Make all later imports of bitkiln's modules load the snapshot."""
    sys.meta_path.insert(0, _SnapshotImporter)


@cache
def _find_direct_imports(name: str) -> set[str]:
    module = _MODULES[name]
    imported = {name.rpartition(".")[0]}  # importing a module executes its package's __init__
    for relative_name, members in re.findall(_IMPORT, re.sub(_TYPE_CHECKING_BLOCK, b"", module.source)):
        base = resolve_name(relative_name.decode(), module.package)
        imported |= {base, *(f"{base}.{member}" for member in re.findall(r"\w+", members.decode()))}
    return imported & _MODULES.keys()


def find_transitive_imports(name: str) -> set[str]:
    """Return ``name`` and every module of bitkiln that it can import, at module level or inside a function."""
    visited, pending = set[str](), {name} & _MODULES.keys()
    while pending:
        visited |= pending
        pending = set().union(*map(_find_direct_imports, pending)) - visited
    return visited


@cache
def hash_code(*module_names: str) -> str:
    """Return the SHA-256 of the modules ``module_names`` and their transitive imports, or by default of all modules."""
    names = sorted(set[str]().union(*map(find_transitive_imports, module_names)) if module_names else _MODULES)
    return hashlib.sha256(b"".join(b"%b\0%b\0" % (name.encode(), _MODULES[name].source) for name in names)).hexdigest()
