# Sipeed Tang Nano 20K. The UART is connected to the second channel of its USB debugger.
device: {family: gowin, part: GW2AR-LV18QN88C8/I7, die: GW2A-18C}
resources: {luts: 20736, brams: 46, dsps: 0}  # nextpnr cannot time the multipliers, so they are not used
clock_mhz: 27
pins: {clock: 4, rx: 70, tx: 69}
programmer: tangnano20k
