# Sipeed Tang Nano 9K. The UART is connected to the second channel of its USB debugger.
device: {family: gowin, part: GW1NR-LV9QN88PC6/I5, die: GW1N-9C}
resources: {luts: 8640, brams: 26, dsps: 0}  # nextpnr cannot time the multipliers, so they are not used
clock_mhz: 27
pins: {clock: 52, rx: 18, tx: 17}
programmer: tangnano9k
