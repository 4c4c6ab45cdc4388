"""A user's project for tests, which runs doit and bitkiln as separate processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import onnx
import yaml

CHECKOUT = Path(__file__).parents[2]
DOIT = [sys.executable, "-m", "doit"]
BITKILN = [Path(sys.executable).with_name("bitkiln")]


class Project:
    """A new project at ``root``. ``environment`` is added to that of each of its processes."""

    def __init__(self, root, **environment):
        self.root, self.environment = root, environment
        (root / "configs").mkdir(parents=True)
        shutil.copy(CHECKOUT / "dodo.py", root)

    def write_design(self, name, source=None, **settings):
        """Write configs/NAME.yaml with ``settings``, and configs/NAME.onnx if the model ``source`` is not None."""
        if source is not None:
            onnx.save(source, self.root / f"configs/{name}.onnx")
        (self.root / f"configs/{name}.yaml").write_text(yaml.safe_dump({"model": f"{name}.onnx", **settings}))

    def write_board(self, name, like, **changes):
        """Write the board file ``name``: the built-in board ``like``, with ``changes`` merged into its sections."""
        board = yaml.safe_load((CHECKOUT / f"configs/boards/{like}.yaml").read_text())
        for key, value in changes.items():
            board[key] = board[key] | value if isinstance(value, dict) else value
        (self.root / "configs/boards").mkdir(exist_ok=True)
        (self.root / f"configs/boards/{name}.yaml").write_text(yaml.safe_dump(board))

    def extend_dodo(self, code):
        """Append ``code``, dedented, to dodo.py."""
        with (self.root / "dodo.py").open("a") as dodo:
            dodo.write(textwrap.dedent(code))

    def run_doit(self, *arguments, **options):
        """Run doit, and return its output. It must succeed, or with ``expect_failure`` fail without a traceback."""
        return self._run_command([*DOIT, *arguments], **options)

    def run_bitkiln(self, *arguments, **options):
        """Run the `bitkiln` command, with the same ``options`` and result as ``run_doit``."""
        return self._run_command([*BITKILN, *arguments], **options)

    def start_process(self, *arguments, program=DOIT):
        """Start ``program`` as a terminal would: in its own process group, with the default handler for SIGINT."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen([*program, *arguments], cwd=self.root, env=os.environ | self.environment, **options)

    def _run_command(self, command, expect_failure=False, env=None, **options):
        env = (env or os.environ) | self.environment
        process = subprocess.run(command, cwd=self.root, capture_output=True, text=True, env=env, **options)
        assert bool(process.returncode) == expect_failure, process.stdout + process.stderr
        assert "Traceback" not in process.stderr, process.stderr
        return process.stdout + process.stderr

    def read_records(self):
        """Return the records in last-run.json."""
        return json.loads((self.root / "artifacts/last-run.json").read_text())

    def read_step_names(self, *statuses):
        """Return the last run's steps that have one of ``statuses``, as STAGE:PART."""
        return select_step_names(self.read_records(), *statuses)

    def read_outputs(self):
        """Return the content of each published output, by its path in artifacts/."""
        return read_artifacts(self.root / "artifacts")


def extract_doc_examples(page, language):
    """Return the code blocks in ``language`` of docs/PAGE.md."""
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / f"docs/{page}.md").read_text(), re.DOTALL)


def run_shell(commands):
    """Run ``commands`` with this interpreter's scripts on the PATH, and return their standard output."""
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CLONE": str(CHECKOUT)}
    process = subprocess.run(["sh", "-ec", commands], env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def select_step_names(records, *statuses):
    """Return the steps in ``records`` that have one of ``statuses``, as STAGE:PART."""
    selected = (record for record in records if record["status"] in statuses)
    return {f"{record['stage']}:{record['step'].split(':', 2)[2]}" for record in selected}


def read_artifacts(artifacts):
    """Return the content of each design's files in the directory ``artifacts``, by relative path."""
    paths = (path for path in artifacts.glob("[!.]*/**/*") if path.is_file())
    return {str(path.relative_to(artifacts)): path.read_bytes() for path in paths}
