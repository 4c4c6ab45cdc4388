"""The files that only the simulators' own steps exchange, and the templates that they render."""

from ..artifact import Artifact

SIMULATOR = Artifact("simulator", bytes)
ROM_PATHS = Artifact("roms.json", list[str])  # the .hex files of the ROMs that the simulator numbers 1, 2, ...
GATE_LIST = Artifact("gates.bin", bytes)
HLS_TESTBENCH = Artifact("testbench", bytes)
VERILOG_PREFIX = "verilog/"  # of the modules' files among a simulator's

HARNESS_TEMPLATE = "harness.cpp.j2"
INTERPRETER_TEMPLATE = "gates.cpp.j2"
CELLS_TEMPLATE = "cells.v.j2"
