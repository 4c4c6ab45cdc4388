"""Runs AMD's programs: Vivado, Vitis and Vitis HLS."""

from ..engine.programs import get_program_environment
from ..engine.sandbox import Sandbox
from ..errors import Error


def run_vendor_program(sandbox: Sandbox, program: str, *arguments: str, name: str = "") -> str:
    """Run ``program`` from the PATH, and return its output. Error messages call it ``name``, if that is given."""
    return sandbox.run_tool(name or program, [program, *arguments], get_program_environment())


def read_required_output(sandbox: Sandbox, tool: str, name: str) -> bytes:
    """Return the file ``name`` that ``tool`` must have written. AMD's programs can fail and still exit with 0."""
    if not (sandbox.directory / name).is_file():
        raise Error(f"{tool} did not write {name}. Run build.sh in synthesis/project to see its log.")
    return sandbox.read_file(name)
