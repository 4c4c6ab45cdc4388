"""The `bitkiln` command, whose subcommands are the operations that are not build stages.

Each subcommand imports its implementation when it runs, so that the others start without numpy and onnx.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from .engine import resources
from .engine.signals import get_exit_status, interrupt_on_termination
from .errors import Error, error_context

CI_JOB_PATHS = {"github": ".github/workflows/bitkiln.yml", "gitlab": ".gitlab-ci.yml"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand in ``arguments``, by default those of the process, and return the exit status."""
    options = vars(_create_parser().parse_args(arguments))
    try:
        with interrupt_on_termination():
            options.pop("handler")(**options)
    except BrokenPipeError:  # redirecting keeps Python's final flush from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Error as error:
        print(f"bitkiln: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"bitkiln: {error.strerror}: {error.filename}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        return get_exit_status(interrupt)
    return 0


def _create_parser() -> argparse.ArgumentParser:
    description = "Create projects, run inference, inspect builds and maintain the cache. To build, run `doit`."
    parser = argparse.ArgumentParser(prog="bitkiln", description=description)
    parser.add_argument("--version", action="version", version=resources.get_tool_version("bitkiln"))
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")

    init = subcommands.add_parser("init", help="create a project in the working directory, or add a design to it")
    init.add_argument(
        "files",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="an ONNX, QONNX, Keras or TFLite model; a Keras JSON model followed by its weights; "
        "or an hls4ml or FINN configuration",
    )
    init.add_argument("--name", help="the design's name (default: the stem of the model's file name)")
    init.add_argument("--board", help="the target board, such as ulx3s-85f or mps2-an386 (default: the host only)")
    init.add_argument("--data", type=Path, help="samples for calibration and verification: .npz, .npy or .csv")
    init.add_argument(
        "--ci", action="append", choices=CI_JOB_PATHS, help="also write a nightly job for this CI service"
    )
    init.set_defaults(handler=_run_init)

    predict = subcommands.add_parser("predict", help="run a design on the samples in a file")
    predict.add_argument("design", help="a design's name, a design file or a model file")
    predict.add_argument("samples", type=Path, help="the input file: .npz, .npy or .csv")
    predict.add_argument(
        "-o", "--output", type=Path, help="the output file: .npz, .npy or .csv (default: CSV on standard output)"
    )
    predict.add_argument("--engine", default="csim", help="csim (default), reference, rtl, netlist, hls or firmware")
    predict.add_argument("--threads", type=int, help="the number of threads for csim (default: one per core)")
    predict.set_defaults(handler=_run_predict)

    watch = subcommands.add_parser("watch", help="run doit, and rerun it whenever an input file changes")
    watch.add_argument("arguments", nargs="*", metavar="TASK", help="doit's arguments; put -- before any options")
    watch.set_defaults(handler=_run_watch)

    why = subcommands.add_parser("why", help="show which input change makes a step run, or caused its last run")
    why.add_argument("step", help="STAGE:NAME, or the name of a step in artifacts/last-run.json")
    why.set_defaults(handler=_run_why)

    summary = subcommands.add_parser(
        "summary", help="write the last run's results as JUnit XML and Markdown, compared with the previous run's"
    )
    summary.add_argument(
        "--folder",
        dest="output_directory",
        metavar="DIRECTORY",
        type=Path,
        default=Path("artifacts/summary"),
        help="the output directory (default: %(default)s)",
    )
    summary.set_defaults(handler=_run_summary)

    _add_cache_subcommands(subcommands.add_parser("cache", help="inspect or maintain the local or shared store"))
    return parser


def _add_cache_subcommands(parser: argparse.ArgumentParser) -> None:
    subcommands = parser.add_subparsers(required=True, metavar="SUBCOMMAND")
    stats = subcommands.add_parser("stats", help="print the number and size of the store's entries and blobs")
    verify = subcommands.add_parser("verify", help="verify the integrity of every entry and its blobs")
    verify.add_argument("--delete", action="store_true", help="delete the corrupt objects")
    gc = subcommands.add_parser("gc", help="delete the oldest entries; safe while builds are running")
    gc.add_argument("--max-size", help="the size to reduce the store to, such as 5GB (default: the local limit)")
    gc.add_argument("--max-age", help="the age of the oldest entry to keep, such as 12h or 30d")
    for subparser, method in (stats, "format_statistics"), (verify, "verify_store"), (gc, "collect_garbage"):
        subparser.add_argument(
            "--shared", action="store_true", help="use the project's shared store, not the local one"
        )
        subparser.set_defaults(handler=_run_cache_method, method=method)
    keygen = subcommands.add_parser("keygen", help="generate a signing key for publishing to the shared store")
    keygen.add_argument("path", type=Path, help="the file to create for the secret key")
    keygen.set_defaults(handler=_run_keygen)


def _run_init(files: list[Path], name: str | None, board: str | None, data: Path | None, ci: list[str] | None) -> None:
    job_templates = {Path(CI_JOB_PATHS[service]): f"{service}.yml" for service in ci or []}
    if not files and (name or board or data or not job_templates):
        raise Error("init: the FILE argument is missing. It is optional only if --ci is the only option.")
    if existing := next(filter(Path.exists, job_templates), None):
        raise Error(f"{existing} already exists. Rename it, run this command again, and merge the two files.")
    if files:
        from .commands.init import add_design

        add_design(files, name, board, data)
    for path, template in job_templates.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(resources.get_package_directory("templates") / "project" / template, path)
        print(f"Wrote {path}. Its header comment lists the variables to set.")


def _run_predict(design: str, samples: Path, output: Path | None, engine: str, threads: int | None) -> None:
    from .commands.predict import predict_file

    predict_file(Path.cwd(), design, samples, output, engine, threads)


def _run_watch(arguments: list[str]) -> None:
    from .commands.watch import watch_project

    watch_project(Path.cwd(), arguments)


def _run_why(step: str) -> None:
    from .commands.why import explain_rebuild

    _print_lines(explain_rebuild(Path.cwd(), step))


def _run_summary(output_directory: Path) -> None:
    from .engine.workspace import Workspace
    from .report.summary import write_summary

    print(write_summary(Workspace(Path("artifacts")), output_directory), end="")


def _run_cache_method(method: str, shared: bool, **arguments: object) -> None:
    from .commands.cache import CacheCommands
    from .config.options import read_options

    commands = CacheCommands(read_options(Path.cwd()), shared)
    with error_context(commands.location):
        _print_lines(getattr(commands, method)(**arguments))


def _run_keygen(path: Path) -> None:
    from .commands.cache import generate_signing_key

    _print_lines(generate_signing_key(path))


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)
