"""Computes action keys: the digest of everything that a step's outputs depend on."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import assert_never

import msgspec

from . import resources
from .entry import OutputDigests
from .files import compute_digest
from .step import Output, Resource, Step, StepInput, list_producers

CODE_COMPONENT = "bitkiln's code"  # component names are stored in build records, and `bitkiln why` prints them
MAX_LISTED_NAMES = 3


@dataclass(frozen=True)
class ActionKey:
    """A step's input files by name, and the named components (code, files, settings, tools) that its key hashes."""

    inputs: dict[str, bytes | Output]
    components: dict[str, str]

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the components, under which the stores index the step's result."""
        return compute_digest(json.dumps(self.components, sort_keys=True).encode())


class ActionKeyResolver:
    """Memoizes the action keys of one run. A step's key is defined once its dependencies' digests are known."""

    def __init__(self, output_digests: Mapping[Step, OutputDigests], read_output: Callable[[Output], bytes]) -> None:
        self._output_digests = output_digests
        self._read_output = read_output
        self._keys: dict[Step, ActionKey] = {}
        self._read_resource = cache(resources.read_resource)  # the whole run sees one version of each resource

    def __getitem__(self, step: Step) -> ActionKey:
        if step not in self._keys:
            self._keys[step] = self._compute_key(step)
        return self._keys[step]

    def expand_inputs(self, inputs: Mapping[str, StepInput]) -> Iterator[tuple[str, bytes | Output]]:
        """Yield the name and source of each file in ``inputs``, with steps expanded and resources read."""
        for name, source in inputs.items():
            if isinstance(source, Step):
                yield from ((name + output_name, source[output_name]) for output_name in self._output_digests[source])
            elif isinstance(source, Resource):
                yield name, self._read_resource(source)
            elif isinstance(source, (bytes, Output)):
                yield name, source
            else:
                assert_never(source)

    def read_input(self, source: bytes | Output) -> bytes:
        """Return the content of the input file ``source``."""
        return source if isinstance(source, bytes) else self._read_output(source)

    def create_manifest(self, product: Step) -> bytes:
        """Return manifest.json, which lists the inputs, steps and tools that ``product`` was built from.

        It omits order-only dependencies: those are checks, which depend on the host, whereas the product does not.
        """
        steps, pending = {product}, [product]
        while pending:
            unvisited = set(list_producers(pending.pop().inputs)) - steps
            pending += unvisited
            steps |= unvisited
        input_digests, step_descriptions = dict[str, str](), {}
        tool_versions = {"bitkiln": resources.get_tool_version("bitkiln")}
        for step in steps:
            key = self[step]
            digests = {name: compute_digest(source) for name, source in key.inputs.items() if isinstance(source, bytes)}
            # Removing the user's files leaves the resources.
            input_digests |= {name: digests.pop(name) for name in step.inputs if isinstance(step.inputs[name], bytes)}
            tool_versions |= {tool: resources.get_tool_version(tool) for tool in step.tools}
            step_descriptions[f"{step.stage}:{step.part or 'result'}"] = {
                "key": key.digest,
                "code": key.components[CODE_COMPONENT],
                "settings": step.params,
                "kernels_and_templates": digests,
            }
        output_digests = {
            product.get_output_path(name).removeprefix(f"{product.directory}/"): blob.digest
            for name, blob in self._output_digests[product].items()
        }
        manifest = {
            "format": 1,
            "inputs": input_digests,
            "outputs": output_digests,
            "steps": step_descriptions,
            "tools": tool_versions,
        }
        return msgspec.json.format(msgspec.json.encode(manifest, order="sorted"), indent=1) + b"\n"

    def _compute_key(self, step: Step) -> ActionKey:
        inputs = dict(self.expand_inputs(step.inputs))
        for scanner in step.include_scanners:
            sources = [self.read_input(inputs[name]) for name in inputs if name.endswith(scanner.source_suffixes)]
            inputs |= resources.find_transitive_includes(scanner, sources, self._read_resource)
        components = {CODE_COMPONENT: f"{step.action} {resources.hash_action_code(step.action, step.params)}"}
        components |= {f"file {name}": self._hash_input(source) for name, source in inputs.items()}
        components |= {f"setting {name}": msgspec.json.encode(value).decode() for name, value in step.params.items()}
        components |= {f"tool {tool}": resources.get_tool_version(tool) for tool in step.tools}
        return ActionKey(inputs, components)

    def _hash_input(self, source: bytes | Output) -> str:
        if isinstance(source, bytes):
            return compute_digest(source)
        return self._output_digests[source.step][source.name].digest


def diff_components(
    previous: Mapping[str, str], current: Mapping[str, str]
) -> dict[str, tuple[str | None, str | None]]:
    """Return the (previous, current) values of each key component that differs. An absent value is None."""
    pairs = {name: (previous.get(name), current.get(name)) for name in {**current, **previous}}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def format_name_list(names: list[str]) -> str:
    """Return the first MAX_LISTED_NAMES of ``names`` separated by commas, followed by the count of the others."""
    text, omitted_count = ", ".join(names[:MAX_LISTED_NAMES]), len(names) - MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
