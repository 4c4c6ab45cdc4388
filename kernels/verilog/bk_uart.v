// A UART with eight data bits, no parity and one stop bit.
module bk_uart #(
    parameter CYCLES_PER_BIT = 16
) (
    input clk,
    input resetn,
    input rx,
    output tx,
    output reg [7:0] rx_data,
    output reg rx_valid,
    input [7:0] tx_data,
    input tx_valid,
    output tx_ready
);
  localparam TIMER_BITS = $clog2(CYCLES_PER_BIT) + 1;
  // The timers count down, and expire when they become negative.
  localparam [31:0] FULL_BIT = CYCLES_PER_BIT - 2, HALF_BIT = CYCLES_PER_BIT / 2 - 2;
  (* async_reg = "true" *) reg [1:0] synchronized;
  reg [TIMER_BITS-1:0] rx_timer, tx_timer;
  reg [3:0] rx_bits_left, tx_bits_left;
  reg [8:0] tx_inverted;  // inverted so that tx is idle at power-up, when registers are zero
  wire rx_level = synchronized[1];

  assign tx = !tx_inverted[0];
  assign tx_ready = tx_bits_left == 0;

  always @(posedge clk) begin
    synchronized <= {synchronized[0], rx};
    rx_valid <= 1'b0;
    rx_timer <= rx_timer - 1'b1;
    if (rx_bits_left == 0) begin
      rx_timer <= HALF_BIT[TIMER_BITS-1:0];
      if (!rx_level) rx_bits_left <= 10;
    end else if (rx_timer[TIMER_BITS-1]) begin
      rx_timer <= FULL_BIT[TIMER_BITS-1:0];
      rx_bits_left  <= rx_bits_left == 10 && rx_level ? 4'd0 : rx_bits_left - 1'b1;  // reject a glitch as a start bit
      if (rx_bits_left == 1) rx_valid <= rx_level;
      else rx_data <= {rx_level, rx_data[7:1]};
    end

    tx_timer <= tx_ready || tx_timer[TIMER_BITS-1] ? FULL_BIT[TIMER_BITS-1:0] : tx_timer - 1'b1;
    if (tx_ready) begin
      if (tx_valid) {tx_inverted, tx_bits_left} <= {~tx_data, 1'b1, 4'd10};
    end else if (tx_timer[TIMER_BITS-1]) {tx_inverted, tx_bits_left} <= {tx_inverted >> 1, tx_bits_left - 1'b1};

    if (!resetn) {synchronized, rx_bits_left, tx_bits_left, tx_inverted, rx_valid} <= {2'b11, 18'b0};
  end
endmodule
