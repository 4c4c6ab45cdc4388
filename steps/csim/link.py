"""Links the layers' object files into a shared library without dependencies."""

from ..engine.files import Files
from ..engine.sandbox import create_sandbox
from ..tools.zig import run_zig
from .artifacts import LIBRARY


def link_library(files: Files) -> Files:
    """Return the library of the object files ``files``. Identical objects are linked once."""
    objects = {f"{index}.o": content for index, content in enumerate(sorted(set(files.values())))}
    with create_sandbox(objects) as sandbox:
        run_zig(sandbox, "ld.lld", "-shared", "--threads=1", "-z", "noexecstack", "-o", LIBRARY.name, *objects)
        return LIBRARY.write(sandbox.read_file(LIBRARY.name))
