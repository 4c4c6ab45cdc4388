"""`bitkiln why`: traces a step's rebuild back through its dependencies to the inputs that changed."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .. import pipeline
from ..config.design_files import find_design_files, load_design_spec
from ..config.options import read_options
from ..config.settings import FILE_SETTINGS, DesignSpec
from ..engine.action_key import CODE_COMPONENT, diff_components
from ..engine.build import Build
from ..engine.remote import create_read_only_build
from ..engine.step import Output, Step
from ..engine.workspace import Workspace
from ..errors import Error, format_suggestion

MAX_LISTED_CAUSES = 20
MAX_VALUE_CHARACTERS = 300  # of the old and the new value of a key component together
FILE_PREFIX = "file "  # of the key components that are digests of input files


def explain_rebuild(root: Path, task: str) -> Iterator[str]:
    """Yield the lines that explain why ``task``, a stage or a step, is dirty, or else why it last ran."""
    stage, _, remainder = task.partition(":")
    design, _, part = remainder.partition(":")
    if not design:
        raise Error(f"{task!r} is neither STAGE:NAME, such as csim:NAME, nor a step in artifacts/last-run.json.")
    spec = load_design_spec(design, find_design_files(root))
    pipeline.require_stage(spec, stage)
    build, plan = create_read_only_build(Workspace(root / "artifacts"), read_options(root)), pipeline.Plan()
    pipeline.plan_design(spec, pipeline.create_dependency_reader(build, []), plan)
    stage_steps = plan.get_stage_steps(stage)
    steps = [step for step in stage_steps if not part or step.name == task]
    if not steps and stage not in plan.unplanned_stages:
        raise Error(f"there is no step {task}. {format_suggestion(task, (step.name for step in stage_steps))}")

    if affected_steps := [step for step in steps or plan.steps if build.get_dirty_reason(step)]:
        yield f"{task} is not up to date:" if steps else f"{task} may not be up to date:"
    else:
        last_run_time = max(build.get_build_record(step).run_start_time for step in steps)
        affected_steps = [step for step in steps if build.get_build_record(step).run_start_time == last_run_time]
        yield f"{task} is up to date. It was last built on {time.strftime('%F at %T', time.localtime(last_run_time))}:"
    causes = list(_find_root_causes(build, spec, affected_steps))
    for cause, (first_step, *dependents) in causes[:MAX_LISTED_CAUSES]:
        yield f"  {first_step.name}: {cause}"
        if dependents:
            yield f"    invalidates {' -> '.join(step.name for step in dependents)}"
    if len(causes) > MAX_LISTED_CAUSES:
        yield f"  and {len(causes) - MAX_LISTED_CAUSES} more"


def _find_root_causes(build: Build, spec: DesignSpec, steps: Sequence[Step]) -> Iterator[tuple[str, list[Step]]]:
    """Yield each root cause with the shortest dependency path from the step that it affects to one of ``steps``."""
    paths, queue = {step: [step] for step in steps}, list(steps)
    for step in queue:
        upstream_steps = [dependency for dependency in step.dependencies if build.get_dirty_reason(dependency)]
        if not upstream_steps:
            inputs, changes = build.action_keys[step].inputs, _get_changed_components(build, step)
            if not changes:
                yield build.get_dirty_reason(step) or build.get_build_record(step).reason, paths[step]
            for component, (old_value, new_value) in changes.items():
                source = inputs.get(component.removeprefix(FILE_PREFIX)) if component.startswith(FILE_PREFIX) else None
                if isinstance(source, Output):
                    upstream_steps.append(source.step)
                else:
                    yield _describe_change(spec, component, old_value, new_value), paths[step]
        for upstream_step in upstream_steps:
            if upstream_step not in paths:
                paths[upstream_step] = [upstream_step, *paths[step]]
                queue.append(upstream_step)


def _get_changed_components(build: Build, step: Step) -> Mapping[str, tuple[str | None, str | None]]:
    """Return the old and new values of the key components that make ``step`` dirty, or that caused its last run."""
    if not (record := build.workspace.read_build_record(step)):
        return {}
    if build.get_dirty_reason(step):
        return diff_components(record.key_components, build.action_keys[step].components)
    return record.changed_components


def _describe_change(spec: DesignSpec, component: str, old_value: str | None, new_value: str | None) -> str:
    user_paths = {FILE_PREFIX + key: getattr(spec.settings, key) for key in FILE_SETTINGS}
    subject = f"{component} ({user_paths[component]})" if user_paths.get(component) else component
    if old_value is None:
        return f"{subject} was added"
    if new_value is None:
        return f"{subject} was removed"
    is_digest = component == CODE_COMPONENT or component.startswith(FILE_PREFIX)
    if is_digest or len(old_value + new_value) > MAX_VALUE_CHARACTERS:
        return f"{subject} changed"
    return f"{subject} changed from {old_value} to {new_value}"
