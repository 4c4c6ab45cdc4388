"""Runs the pinned C++ compiler and linker of the ziglang package."""

from collections.abc import Sequence
from pathlib import Path

from platformdirs import user_cache_path

from ..engine.files import Files
from ..engine.resources import find_package_directory
from ..engine.sandbox import Sandbox, create_sandbox

COMPILER_FLAGS = (
    "-std=c++17",
    "-O2",
    "-ffreestanding",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fwrapv",  # unused lanes may overflow
    "-ffp-contract=off",  # the reference rounds after every operation
    # The kernels are vectorized and unrolled manually, so these passes would only increase the compile time.
    "-fno-vectorize",
    "-fno-slp-vectorize",
    "-fno-unroll-loops",
    "-fno-asynchronous-unwind-tables",
    "-Wno-psabi",
)


def get_zig_directory() -> Path:
    """Return the directory that holds the zig executable and its libraries."""
    return find_package_directory("ziglang")


def run_zig(sandbox: Sandbox, subcommand: str, *arguments: str) -> str:
    """Run zig's ``subcommand`` and return its output. `clang` and `ld.lld` keep no cache; `c++` caches libc++."""
    environment = {"ZIG_GLOBAL_CACHE_DIR": str(user_cache_path("bitkiln-tools") / "zig"), "ZIG_LOCAL_CACHE_DIR": ".zig"}
    return sandbox.run_tool(subcommand, [str(get_zig_directory() / "zig"), subcommand, *arguments], environment)


def compile_object(files: Files, flags: Sequence[str]) -> Files:
    """Compile the one .cpp file in ``files`` to an object file of the same stem."""
    (source,) = (name for name in files if name.endswith(".cpp"))
    with create_sandbox(files) as sandbox:
        include_flags = "-nostdinc", "-isystem", str(get_zig_directory() / "lib/include")
        run_zig(sandbox, "clang", *COMPILER_FLAGS, *flags, *include_flags, "-c", source, "-o", "out.o")
        return {source.removesuffix("cpp") + "o": sandbox.read_file("out.o")}
