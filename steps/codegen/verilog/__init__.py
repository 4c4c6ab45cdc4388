"""Generates the Verilog of a streaming FPGA core, with its shell and its testbench."""
