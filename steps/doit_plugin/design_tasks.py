"""Plans the selected designs, and creates the doit tasks for their stages and steps."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

from doit.task import Task

from .. import pipeline
from ..bitfile import get_bitstream_name
from ..bitfile.flash import flash_bitstream
from ..config.board import OpenFpga
from ..config.design_files import DesignFiles, find_parent_design, get_variant, load_variants, require_parent_design
from ..config.settings import DesignSpec
from ..config.sweep import VARIANT_SEPARATOR
from ..engine import remote, resources
from ..engine.options import BuildOptions
from ..engine.step import Step
from ..engine.workspace import Workspace
from ..errors import Error
from ..pipeline import STAGES, Plan
from ..report import REPORT, SWEEP
from .command import Command
from .run_results import PlannedDesign, RunResults
from .scheduler import UpToDateCheck, create_action_fields, create_step_task
from .selection import FLASH, Selection
from .stage_builder import ADHOC_DIRECTORY
from .stage_task import StageTask, create_group_task, list_subtask_names, list_target_paths
from .stamps import DesignResult, read_stamped_result

SWEEP_DESCRIPTION = "build and compare variants"
FLASH_DESCRIPTION = "load the bitfile onto the board, with openFPGALoader"


class DesignTaskFactory:
    """Creates bitkiln's tasks for one doit command, and registers each design in ``results``.

    A command that runs tasks gets those of the selected designs only. Other commands get all tasks, and run no step.
    """

    def __init__(
        self,
        command: Command,
        files: DesignFiles,
        options: BuildOptions,
        selection: Selection,
        results: RunResults,
        needs_step_tasks: bool,
    ) -> None:
        """If ``needs_step_tasks``, even the steps of an up-to-date design get tasks, since they may be referenced."""
        self.selected_stages: dict[str, list[str]] = {}  # by design
        self._command = command
        self._runs_tasks = command.runs_tasks
        self._is_clean_command = command.name == "clean"
        self._files = files
        self._options = options
        self._selection = selection
        self._results = results
        self._needs_step_tasks = needs_step_tasks
        self._build = results.build
        self._workspace = results.build.workspace
        self._flashable_boards: dict[str, OpenFpga] = {}  # by design

    def create_tasks(self, user_task_names: Collection[str]) -> list[Task]:
        """Return bitkiln's tasks, without the group tasks and flash tasks that ``user_task_names`` replace."""
        for name in self._selection.list_explicit_designs():
            if not self._is_clean_command or name not in self._previously_built_designs:
                require_parent_design(name, self._files)
        with self._workspace.acquire_lock() if self._runs_tasks else nullcontext():
            tasks = [task for name in self._files for task in self._create_design_file_tasks(name)]
            if self._runs_tasks:
                self._build.prefetch_results(self._results.list_targets())
        if self._is_clean_command:
            tasks += self._create_clean_tasks({task.name for task in tasks})
        replaceable = [*self._create_group_tasks(tasks), *self._create_flash_tasks()]
        return tasks + [task for task in replaceable if task.name not in user_task_names]

    @cached_property
    def _previously_built_designs(self) -> list[str]:
        return self._workspace.list_designs()

    @cached_property
    def _environment_fingerprint(self) -> object:
        return (
            resources.hash_installation(),
            resources.get_tool_version("bitkiln"),
            remote.get_cache_policy_fingerprint(self._options),
        )

    def _create_group_tasks(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Yield the task STAGE for each stage. Its description lists the designs that have the stage."""
        descriptions = {stage.name: stage.description for stage in STAGES.values()}
        if self._results.sweeps or self._is_clean_command:
            descriptions[SWEEP] = SWEEP_DESCRIPTION
        planned_designs = self._results.get_planned_designs().values()
        for stage, description in descriptions.items():
            design_names = (name.partition(":")[2] for name in list_subtask_names(stage, tasks))
            if name_list := ", ".join(name for name in design_names if name in self._files):
                description += f" ({name_list})"
            steps = [
                step
                for design in planned_designs
                for step in design.plan.get_stage_steps(stage)
                if stage != REPORT or design.is_report_selected or not self._runs_tasks
            ]
            yield create_group_task(stage, tasks, description, uptodate=[UpToDateCheck(self._build, steps)])

    def _create_clean_tasks(self, existing_names: Collection[str]) -> list[Task]:
        """Return tasks for outputs without a design file: those of renamed designs, and of builds through Python."""
        adhoc, stages = Workspace(self._workspace.directory / ADHOC_DIRECTORY), [*STAGES, SWEEP]
        tasks = [StageTask(self._workspace, stage, name) for name in self._previously_built_designs for stage in stages]
        for name in adhoc.list_designs():
            for stage in stages:
                tasks.append(task := StageTask(adhoc, stage, name))
                task.name = f"{stage}:{ADHOC_DIRECTORY}/{name}"
        return [task for task in tasks if task.name not in existing_names]

    def _filter_by_parent(self, names: Iterable[str], parent: str) -> list[str]:
        """Return the ``names`` that belong to the design file ``parent``."""
        return [name for name in names if find_parent_design(name, self._files) == parent]

    def _list_required_stages(self, name: str) -> list[str]:
        """Return the stages that the design ``name`` must support, because the run selects them explicitly."""
        return self._selection.list_explicit_stages(name) if self._runs_tasks else []

    def _create_design_file_tasks(self, name: str) -> Iterator[Task]:
        """Yield the tasks of the design file ``name``: those of each variant, and those of its sweep."""
        selection = self._selection
        is_selected = not self._runs_tasks or bool(selection.get_selected_stages(name))
        if not is_selected and not selection.may_select_variants(name):
            return
        explicit_names = self._filter_by_parent(selection.list_explicit_designs(), name)
        variants: list[DesignSpec] = []
        try:
            variants = load_variants(name, self._files)
            for stage in self._list_required_stages(name):
                if all(pipeline.get_unsupported_reason(variant, stage) for variant in variants):
                    pipeline.require_stage(variants[0], stage)
        except Exception as error:
            if self._runs_tasks and not variants:
                for design in self._filter_by_parent(self._previously_built_designs, name):
                    self._build.delete_invalid_outputs(design)
            for design in dict.fromkeys([name, *explicit_names] if is_selected else explicit_names):
                self.selected_stages[design] = selection.get_selected_stages(design)
                yield from self._create_failing_tasks(design, Plan(), [*STAGES, SWEEP], error)
            return
        for explicit_name in explicit_names:
            if explicit_name != name and not self._is_clean_command:
                get_variant(explicit_name, variants)  # raises Error for an unknown variant
        variant_names = [variant.name for variant in variants]
        if self._runs_tasks:
            self._prune_variants(name, variant_names)
        tasks = [task for variant in variants for task in self._create_variant_tasks(variant, name)]
        yield from tasks
        if variant_names != [name]:
            self._results.sweeps[name] = variant_names
            yield from self._create_sweep_tasks(name, tasks)

    def _prune_variants(self, name: str, variant_names: Collection[str]) -> None:
        """Delete the outputs of the variants that the design file ``name`` no longer has."""
        for design in self._previously_built_designs:
            is_variant = design not in self._files and design.rpartition(VARIANT_SEPARATOR)[0] == name
            if is_variant and design not in variant_names:
                self._workspace.prune_steps(design, [], [])
        if name not in variant_names:  # it may have been built before it had a sweep
            self._workspace.prune_steps(name, [], [SWEEP])

    def _create_sweep_tasks(self, name: str, variant_tasks: Sequence[Task]) -> Iterator[Task]:
        """Yield STAGE:NAME, which builds a stage of all variants, and sweep:NAME, which compares them."""
        dependencies = []
        for stage in STAGES:
            if stage_tasks := list_subtask_names(stage, variant_tasks):
                dependencies += stage_tasks
                yield StageTask(self._workspace, stage, name, task_dep=stage_tasks)
        if dependencies:
            fields = create_action_fields(partial(self._results.write_sweep_table, name))
            yield StageTask(self._workspace, SWEEP, name, task_dep=dependencies, **fields)

    def _create_variant_tasks(self, spec: DesignSpec, parent: str) -> Iterator[Task]:
        """Yield the tasks of a single design, or of one variant of the sweep ``parent``."""
        build, runs_tasks, name, plan = self._build, self._runs_tasks, spec.name, Plan()
        selected_stages = self.selected_stages[name] = self._selection.get_selected_stages(name, parent)
        stages = list(STAGES) if self._is_clean_command else pipeline.list_supported_stages(spec)
        if runs_tasks and not self._selection.may_select_report(name, parent):
            stages.remove(REPORT)
        if isinstance(spec.board, OpenFpga):
            self._flashable_boards[name] = spec.board
        required_stages = self._list_required_stages(name)
        try:
            for stage in required_stages:
                pipeline.require_stage(spec, stage)
        except Error as error:  # a command-line error, which does not invalidate the design's outputs
            yield from self._create_failing_tasks(name, plan, [*stages, *required_stages], error)
            return
        if runs_tasks and set(selected_stages).isdisjoint(stages):
            return
        try:
            fingerprint = (self._environment_fingerprint, selected_stages) if runs_tasks else None
            if self._may_use_stamp(name, stages) and (
                result := read_stamped_result(self._workspace, spec, fingerprint)
            ):
                self._results.designs[name] = result
                yield from self._create_up_to_date_tasks(spec, stages, result)
                return
            reader = pipeline.create_dependency_reader(build, selected_stages if runs_tasks else [])
            pipeline.plan_design(spec, reader, plan)
        except Exception as error:
            if runs_tasks:
                build.delete_invalid_outputs(name)
            yield from self._create_failing_tasks(name, plan, stages, error)
            return
        if runs_tasks:
            build.set_plan(name, plan.list_all_steps(), plan.retained_stages)
        targets_by_stage = {stage: plan.get_targets(stage) for stage in stages}
        targets = self._select_targets(name, targets_by_stage)
        self._results.designs[name] = PlannedDesign(plan, targets, spec, fingerprint, REPORT in selected_stages)
        steps = [step for step in plan.steps if step.stage in stages]
        yield from self._create_planned_tasks(name, steps, targets_by_stage, spec)

    def _may_use_stamp(self, name: str, stages: Collection[str]) -> bool:
        """Return whether a current stamp may replace planning. Reports and flashing need the plan."""
        if not self._runs_tasks or self._command.options["always"] or self._options.reuse == "compare":
            return False
        return REPORT not in stages and not self._selection.selects_flash(name)

    def _select_targets(self, name: str, targets_by_stage: dict[str, list[Step]]) -> list[Step]:
        return [step for stage in self.selected_stages[name] for step in targets_by_stage.get(stage, [])]

    def _create_failing_tasks(self, name: str, plan: Plan, stages: Iterable[str], error: Exception) -> Iterator[Task]:
        """Yield the tasks of a design whose loading or planning raised ``error``. Its unplanned stages fail with it."""
        if f"{FLASH}:{name}" in self._selection.tasks:
            raise error
        failed_step = next((step for step, failure in self._build.failures.items() if failure is error), None)
        if failed_step is None:
            self._build.record_failure(failed_step := Step(name, "import", "design", "", {}), error)
        plan.add_steps(failed_step)
        plan.steps = [step for step in plan.steps if step.stage != REPORT]
        is_sweep_selected = f"{SWEEP}:{name}" in self._selection.tasks
        targets_by_stage = {
            stage: [failed_step] if stage in (*plan.unplanned_stages, SWEEP) else plan.get_stage_steps(stage)
            for stage in stages
            if stage != SWEEP or is_sweep_selected
        }
        self._results.designs[name] = PlannedDesign(plan, self._select_targets(name, targets_by_stage))
        yield from self._create_planned_tasks(name, plan.steps, targets_by_stage)

    def _create_planned_tasks(
        self, name: str, steps: Sequence[Step], targets_by_stage: dict[str, list[Step]], spec: DesignSpec | None = None
    ) -> Iterator[Task]:
        """Yield a task for each of ``steps``, and STAGE:NAME for each stage in ``targets_by_stage``."""
        yield from (create_step_task(self._build, step, subtask_of=f"{step.stage}:{name}") for step in steps)
        for stage, targets in targets_by_stage.items():
            fields: dict[str, Any] = {"uptodate": [UpToDateCheck(self._build, targets)]}
            # Dependent tasks must find every file of the stage current, so these cannot wait for the end of the run.
            if self._runs_tasks and stage == REPORT:
                fields = create_action_fields(partial(self._results.write_report_page, name))
            elif self._runs_tasks and any(step.has_manifest for step in targets):
                fields["uptodate"].append(partial(self._has_current_manifests, targets))
                fields |= create_action_fields(partial(self._write_manifests, targets))
            fields["task_dep"] = [step.name for step in targets]
            fields["targets"] = list_target_paths(self._workspace.directory, spec, stage) if spec else []
            fields["doc"] = None if stage == SWEEP else STAGES[stage].description
            yield StageTask(self._workspace, stage, name, **fields)

    def _has_current_manifests(self, steps: Sequence[Step]) -> bool:
        return not self._build.find_outdated_manifests(steps)

    def _write_manifests(self, steps: Sequence[Step]) -> None:
        self._workspace.write_files(self._build.find_outdated_manifests(steps))

    def _create_up_to_date_tasks(self, spec: DesignSpec, stages: Iterable[str], result: DesignResult) -> Iterator[Task]:
        """Yield the tasks of a design with a current stamp."""
        for stage in stages:
            paths = list_target_paths(self._workspace.directory, spec, stage)
            yield StageTask(self._workspace, stage, spec.name, uptodate=[True], targets=paths)
        if self._needs_step_tasks:  # otherwise omitted, since a task costs more than verifying its step
            for record in result.records:
                yield Task(record["step"], None, uptodate=[True], subtask_of=f"{record['stage']}:{spec.name}")

    def _create_flash_tasks(self) -> list[Task]:
        """Return the flash tasks. They are never up to date, so a run gets only those that it selects explicitly."""
        if self._runs_tasks and FLASH in self._selection.tasks:
            raise Error(f"the task `{FLASH}` needs a design name. Run: doit {FLASH}:NAME")
        tasks = [
            Task(
                f"{FLASH}:{name}",
                task_dep=[f"bitfile:{name}"],
                doc=FLASH_DESCRIPTION,
                subtask_of=FLASH,
                **create_action_fields(partial(self._flash_bitfile, name, board)),
            )
            for name, board in self._flashable_boards.items()
            if not self._runs_tasks or self._selection.selects_flash(name)
        ]
        return tasks if self._runs_tasks else [*tasks, create_group_task(FLASH, tasks, FLASH_DESCRIPTION)]

    def _flash_bitfile(self, name: str, board: OpenFpga) -> None:
        steps = self._results.get_planned_designs()[name].plan.get_stage_steps("bitfile")
        (result,) = (step for step in steps if not step.part)
        try:
            flash_bitstream(board, self._workspace.directory / result.get_output_path(get_bitstream_name(board)))
        except Error as error:
            self._build.record_failure(Step(name, "bitfile", FLASH, "", {}), error)
            raise
