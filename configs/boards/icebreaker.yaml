# 1BitSquared iCEBreaker. The UART is connected to the FTDI chip's second channel.
device: {family: ice40, size: up5k, package: sg48, clock_on_pll_pad: true}
resources: {luts: 5280, brams: 30, dsps: 8}
clock_mhz: 12
pins: {clock: 35, rx: 6, tx: 9}
programmer: ice40_generic
