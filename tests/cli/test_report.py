"""Tests the HTML report, also as Chromium renders it, the notebook summary, and `bitkiln watch`."""

import os
import re
import signal
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest

import bitkiln
from support.models import ModelBuilder, create_mlp_model
from support.projects import BITKILN

MARKUP_NAME = '</td></svg><script>document.title="ran"</script><img src=x>&amp;'


class ParsedPage(HTMLParser):
    """Collects a page's tag names, and the cell texts of each table by the table's id."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.tables, self._rows = set(), {}, None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "table":
            self._rows = self.tables.setdefault(dict(attributes).get("id"), [])
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")

    def handle_endtag(self, tag):
        if tag == "table":
            self._rows = None

    def handle_data(self, data):
        if self._rows and self._rows[-1]:
            self._rows[-1][-1] += data.strip("\n")

    def get_rows(self, table_id):
        """Return each row as a dict by column name, keyed by its first cell."""
        header, *rows = self.tables[table_id]
        return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def read_report_page(name):
    return ParsedPage(Path(f"artifacts/{name}/report/{name}.html").read_text())


def create_model_with_markup_names():
    builder = ModelBuilder()
    hidden = builder.add_node(
        "Relu",
        builder.add_node(
            "MatMul",
            builder.add_input(builder.draw_normal(50, 9), MARKUP_NAME[:9]),
            builder.draw_normal(9, 30),
            name=MARKUP_NAME,
        ),
    )
    return builder, builder.to_model(builder.add_node("MatMul", hidden, builder.draw_normal(30, 2), name="small"))


def test_report_shows_the_last_rebuild(project):
    project.write_design("net", create_mlp_model(), board="mps2-an386")
    project.run_doit()
    assert not Path("artifacts/net/report").exists()
    project.write_design("net", create_mlp_model((0, 1, 0)), board="mps2-an386")
    project.run_doit()
    executed_steps = project.read_step_names("ran")
    assert "artifacts/net/report/net.html" in project.run_doit("report:net")
    timeline = read_report_page("net").get_rows("timeline")
    assert timeline.keys() == executed_steps and "layer.bin changed" in timeline["codegen:host/fc2"]["reason"]
    design = bitkiln.build("configs/net.yaml")
    design.make("firmware")
    layers = read_report_page("net").get_rows("layers")
    assert {name: int(row["instructions"].replace(",", "")) for name, row in layers.items()} == (
        design.report()["firmware"]["layers"]
    )
    assert (layers["fc2"]["error"], layers["fc2"]["output"], layers["fc2"]["weights"]) == ("0", "uint2", "48 x int3")
    project.run_doit("report:net", "reuse=require")
    assert project.read_step_names("ran") == set()
    project.run_doit("clean")
    assert project.read_outputs() == {} and not Path("artifacts/index.html").exists()


def test_failed_design_has_a_report(project):
    builder, model = create_model_with_markup_names()
    project.write_design("coarse", model, data=builder.save_data("configs/data.npz").removeprefix("configs/"), bits=4)
    project.write_design("swept", model="coarse.onnx", data="data.npz", sweep={"bits": [12, 16]})
    project.run_doit("report", expect_failure=True)
    assert "1.00% of their element" in Path("artifacts/coarse/report/coarse.html").read_text()
    errors = [
        read_report_page(name).get_rows("layers")["small"]["error"]
        for name in ("coarse", "swept@12bits", "swept@16bits")
    ]
    assert [float(error[:-1]) for error in errors] == sorted((float(error[:-1]) for error in errors), reverse=True)
    index = ParsedPage(Path("artifacts/index.html").read_text())
    assert list(index.get_rows("designs")) == ["coarse failed", "swept@12bits", "swept@16bits"] and "img" in index.tags


def test_notebook_summary_escapes_names():
    page = ParsedPage(bitkiln.build(create_model_with_markup_names()[1])._repr_html_())
    assert MARKUP_NAME in [row[0] for row in page.tables[None]] and "script" not in page.tags


@pytest.mark.slow
@pytest.mark.parametrize("board", ["mps2-an386", "pynq-z2"])
def test_report_renders_in_chromium_with_escaped_names(find_executable, tmp_path, board):
    builder, model = create_model_with_markup_names()
    path = bitkiln.build(model, board=board, data=builder.save_data(), bits=12).make("report")[0]
    options = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    options += " --disable-component-update --window-size=1200,1800"
    if os.geteuid() == 0:
        options += " --no-sandbox"
    command = [find_executable("chromium"), *options.split(), f"--user-data-dir={tmp_path}/profile", path.as_uri()]
    document = subprocess.run([*command, "--dump-dom", "--screenshot=page.png"], capture_output=True, text=True).stdout
    page = ParsedPage(document)
    assert "<title>model: bitkiln</title>" in document and page.tags.isdisjoint({"script", "img"})
    assert MARKUP_NAME in page.get_rows("layers") and MARKUP_NAME in page.tables["results"][-1][1]
    assert set(re.findall(r'<(?:svg|table) id="(\w+)"', document)) >= {"network", "memory", "steps", "timeline"}
    assert Path("page.png").stat().st_size > 50_000  # a blank screenshot has about 5,000 bytes


def test_watch_rebuilds_after_each_change(project):
    project.write_design("net", create_mlp_model(), data="data.npy")
    with project.start_process("watch", "csim:net", program=BITKILN) as process:

        def read_next_build_output():
            lines = []
            while not (line := process.stdout.readline()).startswith("Watching"):
                assert line, lines
                lines.append(line)
            return "".join(lines)

        try:
            assert "cannot read" in read_next_build_output()
            np.save("configs/data.npy", np.ones((3, 12)))
            assert "3 rows of data" in read_next_build_output()
            onnx.save(create_mlp_model((0, 1, 0)), "configs/net.onnx")
            assert "'fc2': file layer.bin changed" in read_next_build_output()
        finally:
            os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 130
