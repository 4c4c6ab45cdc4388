# Arm MPS3 with the AN547 Cortex-M55 image, which QEMU also emulates. Code is in the ITCM, and data in the DTCM.
cpu: cortex-m55
clock_mhz: 25
flash: {origin: 0x00000000, bytes: 0x80000}
ram: {origin: 0x20000000, bytes: 0x80000}
uart: {kind: cmsdk, address: 0x49303000}
