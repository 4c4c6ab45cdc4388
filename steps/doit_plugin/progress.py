"""Shows which steps are running during a build."""

import threading
import time
from typing import Any, TextIO

from ..engine.records import BuildListener, RunRecord
from ..engine.step import Step

SLOW_STEP_SECONDS = 2.0  # faster steps are not logged, except in verbose mode


class ProgressDisplay(BuildListener):
    """Shows a live list of the running steps on a terminal, and otherwise logs a line for each slow step."""

    def __init__(self, stream: TextIO, verbose: bool = False) -> None:
        self._stream = stream
        self._verbose = verbose
        self._start_times: dict[Step, float] = {}  # replaced on each change, since rich's thread iterates over it
        self._timers: dict[Step, threading.Timer] = {}
        self._finished_count = 0
        self._live_display: Any = None
        self._lock = threading.Lock()

    def on_step_started(self, step: Step) -> None:
        with self._lock:
            self._start_times = self._start_times | {step: time.monotonic()}
            if not self._stream.isatty():
                timer = threading.Timer(SLOW_STEP_SECONDS, self._print_line, [f"running {step.name} ..."])
                timer.daemon = True
                self._timers[step] = timer
                timer.start()
            elif self._live_display is None:
                from rich.console import Console
                from rich.live import Live

                console = Console(file=self._stream)
                self._live_display = Live(console=console, get_renderable=self._render_frame, transient=True)
                self._live_display.start()

    def on_step_finished(self, step: Step, record: RunRecord) -> None:
        with self._lock:
            self._start_times = {other: start for other, start in self._start_times.items() if other is not step}
            self._finished_count += 1
            if timer := self._timers.pop(step, None):
                timer.cancel()
        if record["status"] != "failed" and (self._verbose or record["seconds"] > SLOW_STEP_SECONDS):
            self._print_line(f"{record['status']} {step.name} in {record['seconds']:.2f} s: {record['why']}")

    def close(self) -> None:
        """Remove the live list from the terminal."""
        if self._live_display:
            self._live_display.stop()
            self._live_display = None

    def _print_line(self, line: str) -> None:
        if self._live_display:
            self._live_display.console.print(line, markup=False, highlight=False)
        else:
            self._stream.write(line + "\n")
            self._stream.flush()

    def _render_frame(self) -> Any:
        from rich.text import Text

        lines = [f"  {step.name}  {time.monotonic() - start:.0f} s" for step, start in self._start_times.items()]
        return Text("\n".join([f"Building: {self._finished_count} steps done", *lines]))
