"""The doit tasks STAGE:NAME and STAGE."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from doit.task import Task

from ..config.settings import DesignSpec
from ..engine.workspace import Workspace
from ..pipeline import list_products


class StageTask(Task):  # type: ignore[misc]
    """The task STAGE:NAME. It cleans from the build records, so it works even if the design no longer loads."""

    def __init__(self, workspace: Workspace, stage: str, design: str, actions: Any = None, **fields: Any) -> None:
        super().__init__(f"{stage}:{design}", actions, has_subtask=True, subtask_of=stage, **fields)
        self._workspace, self._stage, self._design = workspace, stage, design

    def clean(self, outstream: TextIO, dryrun: bool) -> None:
        prefix = f"{self._stage}:"
        if paths := self._workspace.delete_outputs(self._design, lambda name: name.startswith(prefix), dryrun):
            outstream.write(f"{self.name} - {'would remove' if dryrun else 'removed'} {len(paths)} files\n")


def create_group_task(name: str, tasks: Sequence[Task], description: str, **fields: Any) -> Task:
    """Return the task ``name``, which depends on its subtasks among ``tasks``."""
    return Task(name, None, task_dep=list_subtask_names(name, tasks), doc=description, has_subtask=True, **fields)


def list_subtask_names(group: str, tasks: Sequence[Task]) -> list[str]:
    """Return the names of the subtasks of ``group`` among ``tasks``."""
    return [task.name for task in tasks if task.subtask_of == group]


def list_target_paths(artifacts_directory: Path, spec: DesignSpec, stage: str) -> list[str]:
    """Return the products of ``stage`` as doit targets, which are relative to the working directory."""
    return [os.path.relpath(artifacts_directory / path) for path in list_products(spec, stage)]
