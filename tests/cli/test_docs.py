"""The documentation's operator table matches the code, its examples run, and its links resolve."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from msgspec import structs

from bitkiln.config.board import load_board
from bitkiln.config.document import convert_document, parse_yaml
from bitkiln.config.settings import Settings
from bitkiln.engine.options import BuildOptions
from bitkiln.importers.keras.convert import LAYERS, OPERATIONS
from bitkiln.importers.keras.quantizers import QUANTIZERS
from bitkiln.importers.tflite.convert import OPERATORS as TFLITE_OPERATORS
from bitkiln.ir import q31
from bitkiln.streamline.operators import OPERATORS
from support.projects import CHECKOUT, extract_doc_examples, run_shell, select_step_names


def format_operator_table():
    """Return the Markdown table of docs/operators.md, generated from the operator registries."""
    families = {"": "ONNX", q31.DOMAIN: None}  # the latter are internal, and implement TFLite's operators
    notes = [(families.get(domain, "QONNX"), name, op.note) for (domain, name), op in sorted(OPERATORS.items())]
    for name, op in sorted(TFLITE_OPERATORS.items()):
        types = "" if op.dtypes == ("int8", "float32") else f"to {' or '.join(op.dtypes)}"
        notes.append(("TFLite", name, "; ".join(filter(None, (types, op.note)))))
    for family, table in (("Keras", LAYERS), ("`keras.ops`, `tf`", OPERATIONS), ("QKeras quantizers", QUANTIZERS)):
        notes += [(family, name, definition.note) for name, definition in sorted(table.items())]
    names_by_note = {}
    for family, name, note in notes:
        names_by_note.setdefault((family, note), []).append(name)
    rows = [f"| {family} | {', '.join(names)} | {note} |" for (family, note), names in names_by_note.items() if family]
    return "\n".join(["| from | operators | limits |", "| --- | --- | --- |", *rows, ""])


def test_operator_table_matches_the_registries():
    """With BITKILN_WRITE_DOCS=1, this regenerates the table first."""
    path = CHECKOUT / "docs/operators.md"
    updated_text = re.sub(r"\| from \| operators .*\n(\|.*\n)*", format_operator_table(), path.read_text())
    if os.environ.get("BITKILN_WRITE_DOCS"):
        path.write_text(updated_text)
    assert format_operator_table() in path.read_text()


def test_every_setting_is_documented():
    text = (CHECKOUT / "docs/settings.md").read_text()
    assert [field.name for field in structs.fields(Settings) if f"| `{field.name}` |" not in text] == []


def test_python_example_runs():
    shutil.copytree(CHECKOUT / "configs", "configs")
    (example,) = extract_doc_examples("python", "python")
    namespace = {}
    exec(example, namespace)
    assert namespace["y"].shape == (100, 10)


@pytest.mark.slow
def test_tutorial_commands_run():
    simulate, firmware, bitfile, retrain, report = extract_doc_examples("tutorial", "sh")
    (result,) = re.findall(r"^    (csim .*)", (CHECKOUT / "docs/tutorial.md").read_text(), re.MULTILINE)
    assert result in run_shell(simulate)
    run_shell(firmware + bitfile)
    initial_bitstream = Path("artifacts/fpga/bitfile/fpga.bit").read_bytes()
    assert "dense_2" in run_shell(retrain)
    executed_steps = select_step_names(json.loads(Path("artifacts/last-run.json").read_text()), "ran")
    assert "bitfile:result" in executed_steps and "bitfile:routed" not in executed_steps
    assert Path("artifacts/fpga/bitfile/fpga.bit").read_bytes() != initial_bitstream
    run_shell(report)
    assert Path("artifacts/index.html").read_text().count("/report/") == 3


@pytest.mark.parametrize(
    ("page", "struct_type"), [("settings", Settings), ("nightly", Settings), ("sharing", BuildOptions)]
)
def test_settings_examples_are_valid(page, struct_type):
    documents = [parse_yaml(example.encode()) for example in extract_doc_examples(page, "yaml")]
    required = {"model": "digits.onnx"} if struct_type is Settings else {}
    assert [convert_document(required | document, struct_type) for document in documents]


@pytest.mark.parametrize("page", ["boards", "amd"])
def test_board_examples_are_valid(page):
    for example in extract_doc_examples(page, "yaml"):
        Path("mine.yaml").write_text(example)
        assert load_board("mine", Path()).clock_mhz == parse_yaml(example.encode())["clock_mhz"]


def test_every_relative_link_resolves():
    for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, page.name
