import pytest

from bitkiln import Error
from bitkiln.hardware.static_timing import TimingGraph

FLIP_FLOP = "(IOPATH CLK Q (100:200:300) (100:200:300)) (SETUPHOLD (posedge D) (posedge CLK) (10:20:50) (0:0:0))"
LUT = "(IOPATH I0 F (900:900:1000) (900:900:1000)) (IOPATH I1 F (400:400:500) (400:400:500))"


def create_graph(middle_timing, capture_clock_ps=0):
    """Return two flip-flops that feed a third through a cell with ``middle_timing``."""
    nets = [("a/Q", r"core\.middle\$/I0", 1000), ("b/Q", r"core\.middle\$/I1", 2000), (r"core\.middle\$/F", "c/D", 150)]
    nets += [("clock/O", "c/CLK", capture_clock_ps)]
    routing = "\n".join(
        f"(INTERCONNECT {source} {sink} ({ps}:{ps}:{ps}) ({ps}:{ps}:{ps}))" for source, sink, ps in nets
    )
    cells = [("top", "", routing), ("IBUF", "clock", ""), ("LUT4", r"core\.middle\$", middle_timing)]
    cells += [("DFF", name, FLIP_FLOP) for name in "abc"]
    sections = (f'(CELL\n(CELLTYPE "{cell_type}")\n(INSTANCE {name})\n{body}\n)' for cell_type, name, body in cells)
    return TimingGraph.from_sdf("(DELAYFILE\n" + "\n".join(sections))


def test_critical_path_sums_the_maximum_delays():
    path = create_graph(LUT).find_critical_path()
    assert path.cell_names == ["b", "core.middle$", "c"]
    assert path.fmax_mhz == pytest.approx(1e6 / (300 + 2000 + 500 + 150 + 50))


def test_late_capture_clock_shortens_the_period():
    assert create_graph(LUT, capture_clock_ps=1000).find_critical_path().fmax_mhz == pytest.approx(1e6 / 2000)


@pytest.mark.parametrize(("timing", "pins"), [("", "F, I0, I1"), (LUT.partition("(IOPATH I1")[0], "I1")])
def test_untimed_pins_are_reported(timing, pins):
    create_graph(LUT).require_complete_timing()
    with pytest.raises(Error, match=f"the pins {pins} of the LUT4 cell core.middle"):
        create_graph(timing).require_complete_timing()
