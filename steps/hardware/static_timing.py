"""Static timing analysis of a routed design with one clock, from the SDF file that nextpnr writes.

nextpnr ignores each path through a pin for which it has no timing data. A family with such pins completes the cells'
timing, and this analysis finds the critical path again. Delays are in nanoseconds.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import NamedTuple

from ..errors import Error

CellPin = tuple[str, str]  # a cell's name and one of its pins

_MAX_PICOSECONDS = r"\([^:]*:[^:]*:([-\d.e+]+)\)"  # of (min:typical:max). nextpnr does not distinguish rise and fall.


@dataclass
class CellTiming:
    """A cell's connected pins, and the timing data for them."""

    cell_type: str
    inputs: set[str] = field(default_factory=set)
    outputs: set[str] = field(default_factory=set)
    arcs: dict[tuple[str, str], float] = field(default_factory=dict)  # by input or clock pin, and output pin
    setups: dict[str, tuple[str, float]] = field(default_factory=dict)  # by input pin: the clock pin and setup time

    def list_untimed_inputs(self) -> set[str]:
        """Return the inputs that start no arc, have no setup time and are no clock."""
        return self.inputs - {pin for pin, _ in self.arcs} - self.setups.keys() - self.list_clocks()

    def list_untimed_outputs(self) -> set[str]:
        """Return the outputs at which no arc ends."""
        return self.outputs - {pin for _, pin in self.arcs}

    def list_clocks(self) -> set[str]:
        """Return the pins that setup times refer to."""
        return {clock for clock, _ in self.setups.values()}


class CriticalPath(NamedTuple):
    """The register-to-register path that limits the clock."""

    fmax_mhz: float
    cell_names: list[str]


@dataclass
class TimingGraph:
    """The cells of a routed design, and the routing delay to each input pin."""

    cells: dict[str, CellTiming]
    drivers: dict[CellPin, tuple[CellPin, float]]

    @classmethod
    def from_sdf(cls, text: str) -> TimingGraph:
        """Return the graph that the SDF ``text`` describes."""
        _, top, *sections = text.replace("\\", "").split("(CELL\n")
        graph = cls({}, {})
        for section in sections:
            ((cell_type, name),) = re.findall(r'\(CELLTYPE "(\w+)"\)\s*\(INSTANCE (.*)\)', section)
            graph.cells[name] = cell = CellTiming(cell_type)
            for source, sink, delay in re.findall(rf"IOPATH (\S+) (\S+) {_MAX_PICOSECONDS}", section):
                cell.arcs[source, sink] = float(delay) / 1000
            for pin, clock, setup in re.findall(rf"SETUPHOLD \(\w+ (\S+)\) \(\w+ (\S+)\) {_MAX_PICOSECONDS}", section):
                cell.setups[pin] = clock, float(setup) / 1000
        for match in re.finditer(rf"INTERCONNECT (\S+)/(\S+) (\S+)/(\S+) {_MAX_PICOSECONDS}", top):
            driver, output_pin, load, input_pin, delay = match.groups()
            graph.cells[driver].outputs.add(output_pin)
            graph.cells[load].inputs.add(input_pin)
            graph.drivers[load, input_pin] = (driver, output_pin), float(delay) / 1000
        return graph

    def find_critical_path(self) -> CriticalPath:
        """Return the slowest path between registers."""
        arrivals = self._compute_arrivals()
        period, pin = max(
            (arrivals[name, pin][0] + setup - self._get_clock_delay((name, clock)), (name, pin))
            for name, cell in self.cells.items()
            for pin, (clock, setup) in cell.setups.items()
            if (name, pin) in arrivals
        )
        path = [pin]
        while predecessor := arrivals[path[-1]][1]:
            path.append(predecessor)
        return CriticalPath(1000 / period, list(dict.fromkeys(name for name, _ in reversed(path))))

    def _get_clock_delay(self, pin: CellPin) -> float:
        return self.drivers[pin][1] if pin in self.drivers else 0

    def _compute_arrivals(self) -> dict[CellPin, tuple[float, CellPin | None]]:
        """Return the latest arrival time, and the preceding pin, of each pin that a register's output reaches."""
        fan_in = defaultdict[CellPin, dict[CellPin, float]](dict)
        arrivals: dict[CellPin, tuple[float, CellPin | None]] = {}
        for name, cell in self.cells.items():
            arrivals |= {(name, pin): (self._get_clock_delay((name, pin)), None) for pin in cell.list_clocks()}
            for (source, sink), delay in cell.arcs.items():
                fan_in[name, sink][name, source] = delay
        for load, (driver, delay) in self.drivers.items():
            if load not in arrivals:
                fan_in[load][driver] = delay
        for pin in TopologicalSorter(fan_in).static_order():
            sources = fan_in.get(pin, {}).items()
            if times := [(arrivals[source][0] + delay, source) for source, delay in sources if source in arrivals]:
                arrivals[pin] = max(times)
        return arrivals

    def require_complete_timing(self) -> None:
        """Raise Error if a pin on a path from a register has no timing data.

        Constants, the clock's own source and output buffers are on no path between registers.
        """
        arrivals = self._compute_arrivals()
        for name, cell in self.cells.items():
            active_inputs = {pin for pin in cell.inputs if (name, pin) in arrivals}
            untimed_pins = (cell.list_untimed_inputs() & active_inputs) | cell.list_untimed_outputs()
            if active_inputs and cell.outputs and untimed_pins:
                raise Error(
                    f"internal error: Fmax cannot be computed, since the pins {', '.join(sorted(untimed_pins))} of the "
                    f"{cell.cell_type} cell {name} have no timing data."
                )
