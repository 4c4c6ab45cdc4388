"""The life cycle of a doit command: locking, signals, planning, execution and the record of the run."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from doit.exceptions import InvalidCommand
from doit.task import Task

from ..config.design_files import find_design_files
from ..config.options import OVERRIDABLE_OPTIONS, read_options
from ..engine import remote
from ..engine.signals import get_exit_status, interrupt_on_termination
from ..engine.step import Step
from ..engine.workspace import Workspace
from ..errors import Error
from ..report import SWEEP
from ..report.last_run import UNFINISHED_RUN_MESSAGE, write_last_run
from .command import Command, CommandExecutor
from .design_tasks import DesignTaskFactory
from .progress import ProgressDisplay
from .reporter import UserTaskReporter
from .run_results import RunResults
from .scheduler import choose_thread_count
from .user_tasks import UserTasks

log = logging.getLogger("bitkiln")

CONSOLE_REPORTER = "console"  # doit's default reporter, which bitkiln replaces
READ_ONLY_COMMANDS = ("list", "info", "help")


@contextmanager
def convert_errors(root: Path) -> Iterator[None]:
    """Convert Error and OSError to the exception that doit prints without a traceback."""
    try:
        yield
    except Error as error:
        raise InvalidCommand(str(error)) from None
    except OSError as error:
        raise InvalidCommand(f"{error.strerror}: {error.filename or root}") from None


class Invocation:
    """One doit command in the project at ``root``."""

    def __init__(self, root: Path, command: Command) -> None:
        self._root = root
        self._command = command
        self._workspace = Workspace(root / "artifacts")
        self._should_record = command.runs_tasks and not self._workspace.has_parent_command()
        self._results: RunResults | None = None

    def record_run(self, error_message: str) -> None:
        """Write the record that `bitkiln summary` reads. ``error_message`` describes a failure outside any step."""
        if self._should_record:
            records, metrics = (self._results.records, self._results.get_key_metrics()) if self._results else ([], {})
            try:
                write_last_run(self._workspace, error_message, records, metrics)
            except OSError as error:
                log.warning("Cannot record the run in %s: %s", self._workspace.state_directory, error.strerror)

    def execute_command(self, placeholder: Task, executor: CommandExecutor) -> int | None:
        """Replace ``placeholder`` by bitkiln's tasks, call ``executor``, and return the exit status."""
        with interrupt_on_termination(), ExitStack() as stack:
            try:
                if self._command.name not in READ_ONLY_COMMANDS:
                    with convert_errors(self._root):
                        stack.enter_context(self._workspace.acquire_command_lock())
                self.record_run(UNFINISHED_RUN_MESSAGE)
                status = self._plan_and_execute_tasks(placeholder, executor)
            except KeyboardInterrupt as interrupt:
                self.record_run("doit was interrupted.")
                print("Interrupted. The results of finished steps are cached.", file=sys.stderr)
                raise SystemExit(get_exit_status(interrupt)) from None
            except Exception as error:
                self.record_run(str(error) or repr(error))
                if self._should_record and not self._results:
                    with suppress(OSError):
                        self._workspace.write_run_records([])
                raise
            self.record_run(self._describe_non_step_failure(status))
            return status

    def _describe_non_step_failure(self, status: int | None) -> str:
        """Return the cause of a nonzero exit ``status``, or "" if the records of the steps show it."""
        if not status or (self._results and self._results.build.failures):
            return ""
        if failed_tasks := self._command.failed_user_tasks:
            return f"These tasks of dodo.py failed: {', '.join(failed_tasks)}."
        return f"doit exited with status {status}."

    def _plan_and_execute_tasks(self, placeholder: Task, executor: CommandExecutor) -> int | None:
        command, doit_options, workspace = self._command, self._command.options, self._workspace
        uses_console_reporter = command.runs_tasks and doit_options["reporter"] == CONSOLE_REPORTER

        def should_download_outputs(step: Step) -> bool:
            return step.stage == SWEEP or step.stage in factory.selected_stages[step.design]

        with convert_errors(self._root):
            self._validate_options()
            files, options = find_design_files(self._root), read_options(self._root, command.variables)
            log_path = doit_options.get("outfile") if uses_console_reporter else None
            stream = Path(log_path).open("a") if isinstance(log_path, str) else sys.stdout  # noqa: SIM115
            progress = ProgressDisplay(stream, verbose=doit_options.get("verbosity") == 2)
            if command.runs_tasks:
                listener, job_count = progress if uses_console_reporter else None, doit_options["num_process"]
                build = remote.start_build(
                    workspace, options, listener, should_download_outputs, max(job_count, 1), doit_options["always"]
                )
                doit_options["num_process"] = choose_thread_count(job_count, bool(options.scheduler))
            else:
                build = remote.create_read_only_build(workspace, options)
        results = self._results = RunResults(build)
        user_tasks = UserTasks([task for task in command.tasks if task is not placeholder], workspace.directory, files)
        try:
            with convert_errors(self._root):
                reachable = user_tasks.find_reachable_tasks(command.selection) if command.runs_tasks else []
                selection = user_tasks.create_selection(command.selection, reachable)
                needs_step_tasks = selection.may_select_steps or bool(reachable) or not uses_console_reporter
                factory = DesignTaskFactory(command, files, options, selection, results, needs_step_tasks)
                self._install_tasks(placeholder, factory.create_tasks(user_tasks.by_name), user_tasks, reachable)
                command.open_database(workspace.state_directory / "doit.json", self._invalidate_task)
            if uses_console_reporter:
                doit_options["reporter"] = UserTaskReporter(stream, command.own_task_names)
            status = executor()
        finally:
            progress.close()
            if command.runs_tasks:
                with convert_errors(self._root):
                    results.finalize_run()
        if uses_console_reporter:
            if not files:
                print("There are no designs in configs/. Create one with `bitkiln init MODEL`.", file=stream)
            results.print_summary(stream)
        return status or int(results.has_finalization_failure)

    def _install_tasks(
        self, placeholder: Task, own_tasks: list[Task], user_tasks: UserTasks, reachable: list[Task]
    ) -> None:
        """Replace ``placeholder`` by ``own_tasks`` in the command's task list.

        A run omits the user's tasks that are not ``reachable``: doit would require their unplanned dependencies.
        """
        command = self._command
        retained = reachable if command.runs_tasks else list(user_tasks.by_name.values())
        user_tasks.declare_targets(own_tasks, command.selection, retained)
        command.own_task_names.update(task.name for task in own_tasks)
        names = {placeholder.name, *(task.name for task in retained)}
        command.tasks[:] = [task for task in command.tasks if task.name in names]
        index = command.tasks.index(placeholder)
        command.tasks[index : index + 1] = own_tasks
        if command.name == "forget" and not command.selection:
            command.selection = [task.name for task in command.tasks if task.subtask_of not in command.own_task_names]

    def _validate_options(self) -> None:
        command = self._command
        unknown_variables = [name for name in command.variables if name not in OVERRIDABLE_OPTIONS]
        if unknown_variables and not command.may_read_variables():
            assignment = f"{unknown_variables[0]}=..."  # the value may be a secret
            raise Error(f"{assignment} has no effect on the command line. Design settings belong in configs/NAME.yaml.")
        if command.runs_tasks and (parallel_type := command.options["par_type"]) != "thread":
            raise Error(f"-P {parallel_type} is not supported: bitkiln runs its steps on threads. Remove the option.")

    def _invalidate_task(self, task: str | None) -> None:
        """Make the steps of ``task`` run again in the next build, or all steps if ``task`` is None."""
        for design in self._workspace.list_designs():
            self._workspace.invalidate_steps(design, lambda step: task is None or f"{step}:".startswith(f"{task}:"))
