# Radiona ULX3S with an LFE5U-85F. The UART is connected to the FTDI chip on the US1 connector.
device: {family: ecp5, size: 85k, package: CABGA381, speed: 6}
resources: {luts: 83640, brams: 208, dsps: 156}
clock_mhz: 25
pins: {clock: G2, rx: M1, tx: L4, high: [L2]}  # L2 is wifi_gpio0; unless it is high, the ESP32 may reset the FPGA
programmer: ulx3s
