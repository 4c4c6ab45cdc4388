# ST's NUCLEO-G0B1RE, a Cortex-M0+. USART2 is connected to the ST-LINK's serial port.
cpu: cortex-m0plus
clock_mhz: 64
flash: {origin: 0x08000000, bytes: 0x80000}
ram: {origin: 0x20000000, bytes: 0x20000}
uart: {kind: stm32, address: 0x40004400}
setup:
  - {address: 0x40022000, set: 0x2, until: 0x2}  # FLASH_ACR: two wait states
  - {address: 0x4002100C, clear: 0xE0007F73, set: 0x30000802}  # RCC_PLLCFGR: HSI16 * 8 / 2
  - {address: 0x40021000, set: 0x01000000, until: 0x02000000}  # RCC_CR: enable the PLL and wait for lock
  - {address: 0x40021008, set: 0x2, until: 0x10}  # RCC_CFGR: select the PLL as the system clock
  - {address: 0x40021034, set: 0x1}  # RCC_IOPENR: enable the clock of GPIO port A
  - {address: 0x4002103C, set: 0x20000}  # RCC_APBENR1: enable the clock of USART2
  - {address: 0x50000020, set: 0x1100}  # GPIOA_AFRL: select alternate function 1 for PA2 and PA3
  - {address: 0x50000000, clear: 0xF0, set: 0xA0}  # GPIOA_MODER: set both pins to alternate function mode
