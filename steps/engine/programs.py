"""Tools that are programs on the PATH, not Python distributions: their environment, and their versions for keys."""

import os
import re
import shutil

from ..errors import Error

QEMU = "qemu-system-arm"
VERSION_FLAGS = {
    "vivado": "-version",
    "vitis_hls": "-version",
    "vitis-run": "--version",
    "v++": "--version",
    QEMU: "--version",
}
INHERITED_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LOCPATH"
    r"|XILINX.*|XRT_.*|RDI_.*|MYVIVADO|PLATFORM_REPO_PATHS"  # the installation and its patches
    r"|LM_LICENSE_FILE|FLEXLM_.*"
    r"|LD_LIBRARY_PATH|LD_PRELOAD"  # in a container the licence manager crashes unless libudev is preloaded
    r"|LIBRARY_PATH|CPATH|C_INCLUDE_PATH|CPLUS_INCLUDE_PATH"  # for the compiler of Vitis HLS's C simulation
    r"|JAVA_TOOL_OPTIONS|_JAVA_OPTIONS"
)


def require_qemu() -> str:
    """Return the path of the QEMU executable, or raise Error if it is not installed."""
    if (path := shutil.which(QEMU)) is None:
        raise Error(f"Helium code runs in {QEMU}, which is not on PATH. Install it: apt install {QEMU}")
    return path


def get_program_environment() -> dict[str, str]:
    """Return the user's variables that these programs need in order to start, find their files and get a licence."""
    inherited = {name: value for name, value in os.environ.items() if INHERITED_VARIABLES.fullmatch(name)}
    return inherited | {"LC_ALL": "en_US.UTF-8"}


def query_program_version(program: str) -> str:
    """Run ``program``, a key of VERSION_FLAGS, and return the version that it prints."""
    from .sandbox import create_sandbox

    if program == QEMU:
        # The line includes the distribution's revision, whose patches may change the emulation.
        executable, pattern = require_qemu(), r"QEMU emulator version (.+)"
    else:
        executable, pattern = program, r"v(\d{4}\.[\w.]+)"
    with create_sandbox({}) as sandbox:
        output = sandbox.run_tool(program, [executable, VERSION_FLAGS[program]], get_program_environment())
    if not (version := re.search(pattern, output)):
        raise Error(f"`{program} {VERSION_FLAGS[program]}` printed no version number. Output: {output.strip()[:200]}")
    build = re.search(r"SW Build (\d+)", output)
    return f"{version[1]} (build {build[1]})" if build else version[1]
