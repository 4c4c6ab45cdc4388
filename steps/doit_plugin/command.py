"""An adapter for the doit command that is loading bitkiln's tasks.

doit tells a task creator neither which command runs, nor what was selected, nor which other tasks exist, and planning
needs all three. This is the only module that uses doit's internals to get them.
"""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any

from doit import doit_cmd
from doit.cmd_base import DoitCmdBase
from doit.dependency import Dependency, JsonDB
from doit.globals import Globals
from doit.task import Task

from ..engine.files import write_files_atomically

CommandExecutor = Callable[[], int | None]  # runs a doit command on its task list, and returns the exit status


class _AtomicJsonDatabase(JsonDB):  # type: ignore[misc]
    """A database that, unlike doit's own, is not corrupted when the process is killed while writing it."""

    def _load(self) -> dict[str, Any]:
        try:
            return dict(self.codec.decode(Path(self.name).read_text()))
        except OSError, ValueError, TypeError:
            return {}

    def dump(self) -> None:
        if self._db != self._load():
            write_files_atomically({Path(self.name): self.codec.encode(self._db).encode()}, Path(self.name).parent)


def run_doit(arguments: Sequence[str]) -> None:
    """Run doit's command line with ``arguments`` in this process, and exit with its status."""
    from doit.__main__ import main

    sys.argv = ["doit", *arguments]
    main()


def find_loading_command() -> Command | None:
    """Return the doit command that is loading its tasks in the calling thread, or None."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not DoitCmdBase.execute.__code__:
        frame = frame.f_back
    if frame is None or hasattr(frame.f_locals["self"], "task_list"):
        return None
    return Command(frame.f_locals["self"], frame.f_locals["params"])


class Command:
    """The name, options, task list and dependency database of a doit command."""

    def __init__(self, command: DoitCmdBase, options: dict[str, Any]) -> None:
        self._command = command
        self.options = options
        self.name: str = command.get_name()
        self.runs_tasks: bool = command.execute_tasks
        self.own_task_names = set[str]()  # bitkiln's tasks, whose state is in build records and not in doit's
        self.failed_user_tasks: list[str] = []

    @property
    def tasks(self) -> list[Task]:
        """The mutable list that doit executes. It exists once doit has called every task creator."""
        tasks: list[Task] = self._command.task_list
        return tasks

    @property
    def selection(self) -> list[str]:
        """The task names, patterns and target paths that the user selected."""
        return list(self._command.sel_tasks or [])

    @selection.setter
    def selection(self, tasks: list[str]) -> None:
        self._command.sel_tasks = tasks

    @property
    def variables(self) -> dict[str, str]:
        """The ``name=value`` arguments on the command line."""
        return dict(doit_cmd._CMDLINE_VARS or {})

    def may_read_variables(self) -> bool:
        """Return whether dodo.py has access to ``get_var``. doit silently accepts variables even if it has not."""
        return not {"get_var", "doit"}.isdisjoint(getattr(self._command.loader, "namespace", {}))

    def wrap_execution(self, wrapper: Callable[[CommandExecutor], int | None]) -> None:
        """Make doit call ``wrapper`` once all tasks are loaded. It may change ``tasks`` and ``options`` first."""
        execute = self._command._execute

        @wraps(execute)  # doit chooses the arguments by the signature
        def execute_wrapped(**arguments: Any) -> int | None:
            return wrapper(lambda: execute(**{name: self.options[name] for name in arguments}))

        self._command._execute = execute_wrapped

    def open_database(self, default_path: Path, forget_task: Callable[[str | None], None]) -> None:
        """Set up doit's database, which serves `ignore` and the user's own tasks.

        ``forget_task`` is called with each of bitkiln's tasks that `doit forget` names, or with None for all.
        """
        database, path = self._command.dep_manager, self.options["dep_file"]
        if not path or self.options["backend"] == "json":
            classes = type(database.checker), type(database.backend.codec)
            database = Dependency(_AtomicJsonDatabase, str(Path(path or default_path).absolute()), *classes)
            Globals.dep_manager = self._command.dep_manager = database
        backend = database.backend

        def set_value(task: str, field: str, value: object) -> None:
            if field == "ignore:" or task not in self.own_task_names:
                backend.set(task, field, value)

        def remove_task(task: str) -> None:
            backend.remove(task)
            if task in self.own_task_names and not self.runs_tasks:
                forget_task(task)

        def remove_all_tasks() -> None:
            backend.remove_all()
            forget_task(None)

        def record_failure(task: Task) -> None:
            backend.remove(task.name)
            if task.name not in self.own_task_names:
                self.failed_user_tasks.append(task.name)

        database._set, database.remove, database.remove_all = set_value, remove_task, remove_all_tasks
        database.remove_success = record_failure
