# Colorlight i5 v7.0, on its extension board. The UART is connected to that board's DAPLink.
device: {family: ecp5, size: 25k, package: CABGA381, speed: 6}
resources: {luts: 24288, brams: 56, dsps: 28}
clock_mhz: 25
pins: {clock: P3, rx: H18, tx: J17}
programmer: colorlight-i5
