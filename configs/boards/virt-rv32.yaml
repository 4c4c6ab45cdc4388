# QEMU's `virt` machine for 32-bit RISC-V, started with `-bios none`. Its RAM is split into `flash` and `ram`.
cpu: rv32imc
clock_mhz: 3.6864
flash: {origin: 0x80000000, bytes: 0x1000000}
ram: {origin: 0x81000000, bytes: 0x1000000}
uart: {kind: ns16550, address: 0x10000000}
