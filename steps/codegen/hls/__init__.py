"""Generates a Vitis HLS project for the core, with the same folding as its Verilog."""
