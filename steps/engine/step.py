"""Steps, the nodes of the build graph. Each is a pure function from input files and parameters to output files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ..artifact import ArrayArtifact, Artifact


class Output(NamedTuple):
    """A reference to one output file of a step."""

    step: Step
    name: str


class Resource(NamedTuple):
    """A file that is installed with bitkiln, such as ``Resource("kernels", "cpp/common/matvec.h")``."""

    package: str
    name: str


class IncludeScanner(NamedTuple):
    """Finds the resources that source files include. A step depends only on those that its inputs include."""

    package: str
    directories: tuple[str, ...]  # searched in order, like a compiler's include path
    include_pattern: bytes  # a regular expression whose group is the stem of the included file
    suffix: str  # of the included files
    source_suffixes: tuple[str, ...]  # of the inputs to scan


@dataclass(frozen=True, eq=False)
class Step:
    """One cacheable action. Its key covers ``action``, ``inputs`` and their includes, ``params`` and ``tools``."""

    design: str
    stage: str
    part: str  # identifies the step within its stage, and names its subdirectory; empty for the stage's result
    action: str  # "module:function" in bitkiln, called as function(files, **params) and returning files
    inputs: Mapping[str, StepInput]
    params: Mapping[str, Any] = field(default_factory=dict)
    tools: tuple[str, ...] = ()  # the distributions and programs whose versions affect the outputs
    include_scanners: tuple[IncludeScanner, ...] = ()
    order_only_dependencies: tuple[Step, ...] = ()  # must succeed first, but are not part of the key
    layer: str | None = None
    error_subject: str | None = None  # the prefix of its error messages; like every name, not part of the key
    has_manifest: bool = False
    is_cacheable: bool = True  # False: its outputs describe one run, so no other run can reuse them
    is_private: bool = False  # its outputs contain values of the user's data, so they never leave this machine
    validates: Step | None = None  # a dependency whose outputs are published only if this step succeeds

    @cached_property
    def directory(self) -> str:
        """The output directory, relative to the workspace."""
        return "/".join(filter(None, (self.design, self.stage, self.part)))

    @cached_property
    def name(self) -> str:
        """The unique name, STAGE:DESIGN:PART, which is also the name of the step's task."""
        return f"{self.stage}:{self.design}:{self.part or 'result'}"

    @cached_property
    def dependencies(self) -> tuple[Step, ...]:
        """The direct dependencies, including the order-only ones."""
        return tuple(dict.fromkeys((*list_producers(self.inputs), *self.order_only_dependencies)))

    @property
    def must_run_locally(self) -> bool:
        """Whether the step reads or writes private data, which must not be sent to a worker."""
        return self.is_private or any(producer.is_private for producer in list_producers(self.inputs))

    @property
    def manifest_path(self) -> str:
        return f"{self.directory}/manifest.json"

    def __getitem__(self, artifact: Artifact[Any] | str) -> Output:
        return Output(self, artifact if isinstance(artifact, str) else artifact.name)

    def select(self, *artifacts: Artifact[Any] | ArrayArtifact[Any], prefix: str = "") -> dict[str, StepInput]:
        """Return the outputs ``artifacts`` as another step's inputs, each named ``prefix`` plus its own name."""
        groups = ([each] if isinstance(each, Artifact) else [each.structure, each.values] for each in artifacts)
        return {prefix + artifact.name: self[artifact] for group in groups for artifact in group}

    def get_output_path(self, output_name: str) -> str:
        """Return the path of the published output ``output_name``, relative to the workspace.

        An output named ``design.*`` receives the design's name only here, which keeps that name out of the key.
        """
        stem, dot, suffix = output_name.partition(".")
        return f"{self.directory}/{self.design if stem == 'design' else stem}{dot}{suffix}"


# A user's file is passed as bytes that are read once, so that its key and content agree if it is edited during a build.
# A Step denotes all of its outputs, each prefixed with the name of the input.
StepInput = bytes | Resource | Output | Step


def list_producers(inputs: Mapping[str, StepInput]) -> list[Step]:
    """Return the step that produces each generated input in ``inputs``. A step may occur more than once."""
    sources = (source.step if isinstance(source, Output) else source for source in inputs.values())
    return [source for source in sources if isinstance(source, Step)]


def collect_dependencies(steps: Iterable[Step]) -> list[Step]:
    """Return ``steps`` and their transitive dependencies in topological order."""
    ordered: dict[Step, None] = {}

    def visit_step(step: Step) -> None:
        if step not in ordered:
            for dependency in step.dependencies:
                visit_step(dependency)
            ordered[step] = None

    for step in steps:
        visit_step(step)
    return list(ordered)


def list_templates(directory: str, *names: str) -> dict[str, StepInput]:
    """Return the templates ``names`` of templates/``directory`` as a step's inputs, each under its own name."""
    return {name: Resource("templates", f"{directory}/{name}") for name in names}
