"""Wraps steps in doit tasks. doit orders them and runs them on threads; the build decides whether each must run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from doit.control import TaskControl
from doit.dependency import Dependency, JsonDB
from doit.exceptions import TaskFailed
from doit.reporter import ZeroReporter
from doit.runner import MThreadRunner
from doit.task import Task

from ..engine.build import Build
from ..engine.step import Step, collect_dependencies
from ..errors import Error

MIN_CLUSTER_THREADS = 128  # most of them only wait for remote workers


def choose_thread_count(job_count: int, has_cluster: bool) -> int:
    """Return the number of doit threads for ``job_count`` local jobs."""
    return max(job_count, MIN_CLUSTER_THREADS) if has_cluster else job_count


class UpToDateCheck:
    """A predicate for a task's ``uptodate`` list. Its repr, which ``doit info`` prints, says why steps are dirty."""

    def __init__(self, build: Build, steps: Sequence[Step]) -> None:
        self._build = build
        self._steps = steps

    def __call__(self) -> bool:
        return not any(map(self._build.get_dirty_reason, self._steps))

    def __repr__(self) -> str:
        reasons = ((step, self._build.get_dirty_reason(step)) for step in self._steps)
        return "\n    - ".join(f"{step.name}: {reason}" for step, reason in reasons if reason)


def create_action_fields(action: Callable[[], object]) -> dict[str, Any]:
    """Return the arguments of a ``Task`` that calls ``action``, and fails without a traceback on an ``Error``."""

    def run_action() -> TaskFailed | None:
        try:
            action()
        except Error as error:
            return TaskFailed(str(error))
        return None

    return {"actions": [run_action], "io": {"capture": False}}  # capturing swaps sys.stdout, which threads share


def create_step_task(build: Build, step: Step, **fields: Any) -> Task:
    """Return the task that builds ``step``. ``fields`` are further arguments of ``Task``."""
    fields |= create_action_fields(partial(build.build_step, step))
    dependencies = [dependency.name for dependency in step.dependencies]
    return Task(step.name, task_dep=dependencies, uptodate=[UpToDateCheck(build, [step])], **fields)


class _InMemoryDatabase(JsonDB):  # type: ignore[misc]
    def dump(self) -> None: ...


class _SilentReporter(ZeroReporter):  # type: ignore[misc]
    def runtime_error(self, message: str) -> None:
        raise RuntimeError(message)


def run_steps(build: Build, targets: Sequence[Step], thread_count: int) -> None:
    """Build ``targets`` and their dependencies without doit's command line, and raise the first failure."""
    steps = collect_dependencies(targets)
    control = TaskControl([create_step_task(build, step) for step in steps])
    control.process(None)
    runner = MThreadRunner(Dependency(_InMemoryDatabase, ""), _SilentReporter(None, {}), num_process=thread_count)
    runner.run_all(control.task_dispatcher())
    for step in steps:
        if step in build.failures:
            raise build.failures[step]
