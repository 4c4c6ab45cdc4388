"""The dataflow graph, structural netlist and block RAM formats that the FPGA stages share."""
