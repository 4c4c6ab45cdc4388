"""The pure parts of the build engine: the step graph, action keys, entries, quantities and garbage collection."""

import dataclasses
import hashlib
import json
import random
import time

import msgspec
import pytest

from bitkiln import Error
from bitkiln.engine.action_key import ActionKeyResolver, diff_components, format_name_list
from bitkiln.engine.entry import Blob, create_local_entry, decode_entry, hash_files, is_safe_relative_path
from bitkiln.engine.garbage_collection import ObjectInfo, collect_garbage
from bitkiln.engine.options import parse_duration, parse_size
from bitkiln.engine.resources import list_action_modules
from bitkiln.engine.step import Step, collect_dependencies
from bitkiln.engine.workspace import BuildRecord
from bitkiln.targets.registry import load_family

ACTION = "tools.zig:compile_object"
HOUR = 3600


def compute_key(step):
    return ActionKeyResolver({}, read_output=None)[step].digest


@pytest.mark.parametrize("seed", range(5))
def test_dependencies_are_collected_in_topological_order(seed):
    rng, steps, closures = random.Random(seed), [], {}
    for index in range(30):
        dependencies = rng.sample(steps, min(len(steps), rng.randrange(3)))
        inputs = {"input": dependencies[0]["output"]} if dependencies else {}
        step = Step("net", "csim", str(index), ACTION, inputs, order_only_dependencies=tuple(dependencies[1:]))
        closures[step] = {step}.union(*(closures[dependency] for dependency in dependencies))
        steps.append(step)
    ordered = collect_dependencies(steps[-2:])
    assert len(ordered) == len(set(ordered)) and set(ordered) == closures[steps[-1]] | closures[steps[-2]]
    assert all(closures[step] <= set(ordered[: index + 1]) for index, step in enumerate(ordered))


@pytest.mark.parametrize(
    ("part", "output_name", "expected"),
    [
        ("", "design.bit", "net/bitfile/net.bit"),
        ("routed", "report.json", "net/bitfile/routed/report.json"),
        ("", "designer.txt", "net/bitfile/designer.txt"),
    ],
)
def test_output_path_substitutes_the_design_name(part, output_name, expected):
    assert Step("net", "bitfile", part, ACTION, {}).get_output_path(output_name) == expected


@pytest.mark.parametrize(
    ("changes", "changes_key"),
    [
        ({"design": "other", "stage": "firmware", "part": "other", "layer": "fc1", "error_subject": "x"}, False),
        ({"order_only_dependencies": (Step("net", "csim", "check", ACTION, {}),)}, False),
        ({"action": "tools.zig:run_zig"}, True),
        ({"inputs": {"a.cpp": b"edited"}}, True),
        ({"inputs": {"b.cpp": b"source"}}, True),
        ({"params": {"flags": ["-O1"]}}, True),
        ({"tools": ("msgspec",)}, True),
    ],
)
def test_key_covers_content_and_excludes_names(changes, changes_key):
    step = Step("net", "csim", "", ACTION, {"a.cpp": b"source"}, {"flags": ["-O2"]})
    assert (compute_key(dataclasses.replace(step, **changes)) != compute_key(step)) == changes_key


def test_action_modules_include_the_classes_of_nested_parameters():
    family = load_family("ice40")
    containers = msgspec.defstruct("Container", ["value"]), dataclasses.make_dataclass("Container", ["value"])
    assert list_action_modules(ACTION, {"flags": ["-O2"], "limit": None}) == ("bitkiln.tools.zig",)
    for value in family, [(1, family)], {"key": family}, *(container(family) for container in containers):
        assert list_action_modules(ACTION, {"value": value}) == ("bitkiln.targets.ice40", "bitkiln.tools.zig")


def test_component_diff_lists_changed_added_and_removed_values():
    previous, current = {"same": "1", "changed": "2", "removed": "3"}, {"same": "1", "changed": "4", "added": "5"}
    assert diff_components(previous, current) == {"changed": ("2", "4"), "added": (None, "5"), "removed": ("3", None)}


@pytest.mark.parametrize(("names", "expected"), [("a", "a"), ("abc", "a, b, c"), ("abcde", "a, b, c and 2 more")])
def test_name_list_is_truncated(names, expected):
    assert format_name_list(list(names)) == expected


def test_only_normalized_relative_paths_are_safe():
    assert all(map(is_safe_relative_path, ["a", "a/b.txt", "..a/.b"]))
    assert not any(map(is_safe_relative_path, ["", "/a", "a/", "a//b", "./a", "a/../b", "..", "a\0"]))


def test_entry_has_the_v1_format():
    key, digest = "1" * 64, hashlib.sha256(b"abc").hexdigest()
    document = {"format": "v1", "key": key, "outputs": {"a/b": [digest, 3]}, "signer": None}
    entry = create_local_entry(key, hash_files({"a/b": b"abc"}))
    assert json.loads(msgspec.json.encode(entry)) == document
    assert decode_entry(json.dumps(document).encode(), key) == entry
    with pytest.raises(ValueError, match="key mismatch"):
        decode_entry(json.dumps(document).encode(), "2" * 64)


def test_build_record_retains_its_stored_field_names():
    expected = "step ingredients outputs paths signer is_here why changes run status start seconds forgotten"
    assert [field.encode_name for field in msgspec.structs.fields(BuildRecord)] == expected.split()


def test_quantities_are_parsed_with_their_units():
    assert list(map(parse_size, ["0B", "5kB", " 1.5 GB ", "2 MiB"])) == [0, 5000, 1_500_000_000, 2 << 20]
    assert list(map(parse_duration, ["90s", "2 min", "12h", "30d", "1w"])) == [90, 120, 43200, 2_592_000, 604_800]
    for text in "5", "GB", "-1 GB", "5 h":
        with pytest.raises(Error, match="such as 500 MB"):
            parse_size(text)


class MockStore:
    """Blobs of 100 bytes and entries of 10. ``entries`` maps a name to its age in hours and its blobs' names."""

    def __init__(self, entries, blob_ages):
        now = time.time()
        self._blob_names = {name: blob_names for name, (_, blob_names) in entries.items()}
        self._objects = [ObjectInfo(f"entries/{name}", 10, now - age * HOUR) for name, (age, _) in entries.items()]
        self._objects += [ObjectInfo(f"blobs/{name}", 100, now - age * HOUR) for name, age in blob_ages.items()]
        self.deleted_names = []

    def list_objects(self, directory):
        return (info for info in self._objects if info.path.startswith(f"{directory}/"))

    def read_entries(self, objects):
        for info in objects:
            yield create_local_entry(info.name, {name: Blob(name, 100) for name in self._blob_names[info.name]})

    def delete_objects(self, objects):
        self.deleted_names += [info.name for info in objects]


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, {"old-orphan"}),
        ({"max_bytes": 320}, {"old-orphan", "new-orphan"}),  # the shared blob is counted once
        ({"max_bytes": 319}, {"old-orphan", "old", "c"}),
        ({"max_age": 10 * HOUR}, {"old-orphan", "old", "c"}),
        ({"max_bytes": 0}, {"old-orphan", "new-orphan", "old", "new", "a", "b", "c"}),
    ],
)
def test_garbage_collection_evicts_the_oldest_entries_and_their_blobs(limits, expected):
    blob_ages = {"a": 50, "b": 50, "c": 50, "new-orphan": 1, "old-orphan": 25}
    store = MockStore({"old": (20, "bc"), "new": (2, "ab")}, blob_ages)
    assert {info.name for info in collect_garbage(store, **limits)} == set(store.deleted_names) == expected
