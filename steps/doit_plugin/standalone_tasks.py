"""Tasks for a loader other than doit's commands, such as ``doit.loader.load_tasks``."""

from functools import partial
from pathlib import Path

from doit.task import Task

from ..config.design_files import find_design_files, load_variants
from ..config.settings import DesignSpec
from ..engine.workspace import Workspace
from ..pipeline import STAGES, list_supported_stages
from .scheduler import create_action_fields
from .stage_builder import StageBuilder
from .stage_task import StageTask, create_group_task, list_target_paths


def create_standalone_tasks(root: Path) -> list[Task]:
    """Return a task for each stage of each design of the project at ``root``. Each task runs a complete build."""
    files, artifacts_directory = find_design_files(root), root / "artifacts"

    def build_stage(spec: DesignSpec, stage: str) -> None:
        with StageBuilder(spec, artifacts_directory).build_stage(stage):
            return

    tasks = [
        StageTask(
            Workspace(artifacts_directory),
            stage,
            spec.name,
            doc=STAGES[stage].description,
            targets=list_target_paths(artifacts_directory, spec, stage),
            **create_action_fields(partial(build_stage, spec, stage)),
        )
        for name in files
        for spec in load_variants(name, files)
        for stage in list_supported_stages(spec)
    ]
    return tasks + [create_group_task(stage.name, tasks, stage.description) for stage in STAGES.values()]
