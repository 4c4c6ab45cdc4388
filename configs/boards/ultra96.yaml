# Avnet Ultra96, version 1. Avnet has withdrawn its board files, and a PYNQ overlay needs none.
device: {family: xcup, part: xczu3eg-sbva484-1-e}
resources: {luts: 70560, brams: 432, dsps: 360}
clock_mhz: 100
system: {kind: zynqmp}
