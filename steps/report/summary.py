"""`bitkiln summary`: the last run as JUnit XML and as Markdown, with its metrics compared with the previous run's."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec

from ..engine.files import write_files_atomically
from ..engine.records import RunRecord, create_run_record, group_records
from ..engine.step import Step
from ..engine.workspace import Workspace
from ..errors import Error
from .last_run import read_last_run
from .markdown import escape_markdown, format_table
from .metrics import MAXIMIZED_METRICS, KeyMetrics, format_metric, list_metric_columns

HISTORY_FILE = "history.json"


class History(msgspec.Struct):
    """Each design's key metrics up to the last summarized run, and up to the one before it."""

    format: int = 1
    timestamp: float = msgspec.field(default=0, name="run")  # of that run, so that it is never compared with itself
    previous: dict[str, KeyMetrics] = msgspec.field(default_factory=dict, name="before")
    latest: dict[str, KeyMetrics] = {}


def write_summary(workspace: Workspace, output_directory: Path) -> str:
    """Write junit.xml, summary.md and history.json to ``output_directory``, and return the Markdown."""
    last_run = read_last_run(workspace)
    records = last_run.records or []
    history = _read_history(output_directory / HISTORY_FILE)
    if history.timestamp != last_run.timestamp:
        updates = {design: history.latest.get(design, {}) | metrics for design, metrics in last_run.key_metrics.items()}
        history = History(timestamp=last_run.timestamp, previous=history.latest, latest=history.latest | updates)
    markdown = "\n".join(_format_markdown_blocks(records, last_run.key_metrics, history.previous, last_run.error))
    files = {
        "junit.xml": _format_junit(records, last_run.error),
        "summary.md": markdown.encode(),
        HISTORY_FILE: msgspec.json.encode(history),
    }
    write_files_atomically({output_directory / name: content for name, content in files.items()}, output_directory)
    return markdown


def _read_history(path: Path) -> History:
    try:
        return msgspec.json.decode(path.read_bytes(), type=History) if path.exists() else History()
    except msgspec.DecodeError as error:
        raise Error(f"{path} is corrupt ({error}). Delete it to start a new history.") from None


def _format_markdown_blocks(
    records: Sequence[RunRecord], current: Mapping[str, KeyMetrics], previous: Mapping[str, KeyMetrics], error: str
) -> Iterator[str]:
    """Yield the heading, the step counts, the failures, and a table of each design's ``current`` metrics."""
    records_by_design = group_records(records, "design")
    failures = [record for record in records if record["status"] == "failed"]
    if error:
        yield f"## bitkiln: the run failed\n\n{escape_markdown(error)}\n"
    else:
        yield f"## bitkiln: {len(group_records(failures, 'design'))} of {len(records_by_design)} designs failed\n"
    totals = (f"{count:,} {status}" for status, count in _count_statuses(records).most_common())
    yield f"Steps: {', '.join(totals) or 'none'}.\n"
    if failures:
        yield "".join(
            f"- **{escape_markdown(record['step'])}**: {escape_markdown(record['why'])}\n" for record in failures
        )
    columns = list_metric_columns([current.get(design, {}) for design in records_by_design])
    rows = []
    for design, design_records in records_by_design.items():
        status_counts = _count_statuses(design_records)
        result = next((status for status in ("failed", "skipped") if status_counts[status]), "passed")
        metrics, previous_metrics = current.get(design, {}), previous.get(design, {})
        cells = (_format_metric_change(name, metrics.get(name), previous_metrics.get(name)) for name in columns)
        rows.append([design, result, f"{status_counts['ran']:,} of {len(design_records):,}", *cells])
    if rows:
        yield format_table(["design", "result", "steps run", *columns], rows)


def _count_statuses(records: Sequence[RunRecord]) -> Counter[str]:
    return Counter(record["status"] for record in records)


def _format_metric_change(name: str, value: float | None, previous_value: float | None) -> str:
    if value is None or previous_value is None or value == previous_value:
        return format_metric(name, value)
    direction = "better" if (value > previous_value) == (name in MAXIMIZED_METRICS) else "worse"
    return f"{format_metric(name, value)} ({direction}; was {format_metric(name, previous_value)})"


def _format_junit(records: Sequence[RunRecord], error: str) -> bytes:
    """Return XML with a test suite for each design and a test case for each stage. ``error`` gets its own suite."""
    if error:
        records = [create_run_record(Step("doit", "run", "", "", {}), "failed", error) | {"step": "doit"}, *records]
    root = Element("testsuites", name="bitkiln")
    for design, design_records in group_records(records, "design").items():
        suite = SubElement(root, "testsuite", name=design)
        for stage, stage_records in group_records(design_records, "stage").items():
            seconds = sum(record["seconds"] for record in stage_records)
            case = SubElement(suite, "testcase", classname=design, name=stage, time=f"{seconds:.3f}")
            records_by_status = group_records(stage_records, "status")
            if failures := records_by_status.get("failed"):
                messages = [_sanitize_xml_text(f"{record['step']}: {record['why']}") for record in failures]
                SubElement(case, "failure", message=messages[0].partition("\n")[0]).text = "\n".join(messages)
            elif skipped_records := records_by_status.get("skipped"):
                SubElement(case, "skipped", message=skipped_records[0]["why"])
        for attribute, path in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
            suite.set(attribute, str(len(suite.findall(path))))
    indent(root)
    content: bytes = tostring(root, "utf-8", xml_declaration=True)
    return content


def _sanitize_xml_text(text: str) -> str:
    """Return ``text`` with "?" for each character that XML cannot represent, even as an escape."""
    return re.sub("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", "?", text)
