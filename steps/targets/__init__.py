"""The devices that code is generated for: FPGA families, microcontroller CPUs and host instruction sets."""
