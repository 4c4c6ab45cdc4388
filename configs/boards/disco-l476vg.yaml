# ST's 32L476GDISCOVERY. USART2 is connected to the ST-LINK's serial port.
# The 32 KB of SRAM2 are not contiguous with `ram`, and are not used.
cpu: cortex-m4f
clock_mhz: 80
flash: {origin: 0x08000000, bytes: 0x100000}
ram: {origin: 0x20000000, bytes: 0x18000}
uart: {kind: stm32, address: 0x40004400}
setup:
  - {address: 0x40022000, set: 0x704, until: 0x4}  # FLASH_ACR: four wait states, prefetch, caches
  - {address: 0x40021000, set: 0x100, until: 0x400}  # RCC_CR: enable HSI16
  - {address: 0x4002100C, clear: 0x06007F73, set: 0x01000A02}  # RCC_PLLCFGR: HSI16 * 10 / 2
  - {address: 0x40021000, set: 0x01000000, until: 0x02000000}  # RCC_CR: enable the PLL and wait for lock
  - {address: 0x40021008, set: 0x3, until: 0xC}  # RCC_CFGR: select the PLL as the system clock
  - {address: 0x4002104C, set: 0x8}  # RCC_AHB2ENR: enable the clock of GPIO port D
  - {address: 0x40021058, set: 0x20000}  # RCC_APB1ENR1: enable the clock of USART2
  - {address: 0x48000C20, set: 0x07700000}  # GPIOD_AFRL: select alternate function 7 for PD5 and PD6
  - {address: 0x48000C00, clear: 0x3C00, set: 0x2800}  # GPIOD_MODER: set both pins to alternate function mode
