"""Runs tools in a temporary directory, on copies of a step's inputs, with a minimal environment."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import Error
from .files import Files
from .processes import create_process_group
from .temporary import create_temporary_directory

MAX_EXCERPT_LINES = 8


class ToolError(Error):
    """A tool exited with a nonzero status. The message has an excerpt of ``output``."""

    def __init__(self, tool: str, status: int, output: str) -> None:
        lines = output.strip().splitlines()
        error_lines = [line for line in lines if "error" in line.lower()]
        excerpt = error_lines[:MAX_EXCERPT_LINES] if error_lines else lines[-MAX_EXCERPT_LINES:]
        super().__init__("\n".join([f"{tool} failed with exit status {status}:", *excerpt]))
        self.output = output


class Sandbox:
    """The working directory of a step's tools."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def read_file(self, name: str) -> bytes:
        """Return the content of the file at the relative path ``name``."""
        return (self.directory / name).read_bytes()

    def write_files(self, files: Files) -> None:
        """Write ``files`` into the sandbox, creating their parent directories."""
        for name, content in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_bytes(content)

    def run_tool(self, tool: str, command: Sequence[str], environment: Mapping[str, str] = {}) -> str:
        """Run ``command`` and return its combined stdout and stderr. Error messages refer to it as ``tool``."""
        environment = {"LC_ALL": "C", "TZ": "UTC", "TMPDIR": str(self.directory), **environment}
        try:
            with create_process_group() as group_id:
                process = subprocess.run(
                    command,
                    cwd=self.directory,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    process_group=group_id,
                )
        except OSError as error:
            raise Error(f"{tool} cannot be started: {error.strerror}: {command[0]}") from None
        output = process.stdout.decode(errors="replace")
        if process.returncode:
            raise ToolError(tool, process.returncode, output)
        return output


@contextmanager
def create_sandbox(files: Files) -> Iterator[Sandbox]:
    """Yield a sandbox that contains ``files``, and delete it when the context exits."""
    with create_temporary_directory() as directory:
        sandbox = Sandbox(directory)
        sandbox.write_files(files)
        yield sandbox
