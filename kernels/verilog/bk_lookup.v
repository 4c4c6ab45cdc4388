// A per-channel lookup table indexed by x - MIN_INPUT. If SHIFT > 0, the output is interpolated linearly, and each
// entry has its value in the low bits and its slope in the high bits.
module bk_lookup #(
    parameter BITS = 2,
    parameter [63:0] MIN_INPUT = 0,
    parameter INDEX_BITS = 1,
    parameter SHIFT = 0,
    parameter ROWS = 1,
    parameter Y_BITS = 2,
    parameter USE_DSP = 1,
    parameter FILE = ""
) (
    input clk,
    input resetn,
    input in_valid,
    input [BITS-1:0] x,
    output out_valid,
    output [Y_BITS-1:0] y
);
  localparam ROW_BITS = ROWS > 1 ? $clog2(ROWS) : 1, ENTRY_BITS = SHIFT > 0 ? 2 * Y_BITS + 1 : Y_BITS;
  wire [ROW_BITS-1:0] row;
  reg [ROW_BITS+INDEX_BITS+SHIFT-1:0] address;
  wire [BITS-1:0] x_offset = x - MIN_INPUT[BITS-1:0];
  wire [ENTRY_BITS-1:0] entry;

  bk_counter #(.COUNT(ROWS)) row_counter (.clk(clk), .resetn(resetn), .step(in_valid), .value(row), .last());
  always @(posedge clk) address <= {row, x_offset[INDEX_BITS+SHIFT-1:0]};
  bk_rom #(.WIDTH(ENTRY_BITS), .DEPTH((ROWS * 2 ** INDEX_BITS + 63) / 64 * 64), .ADDRESS_BITS(ROW_BITS + INDEX_BITS),
      .FILE(FILE)) rom (
      .clk(clk), .address(address[SHIFT+:ROW_BITS+INDEX_BITS]), .data(entry));
  bk_delay #(.CYCLES(SHIFT > 0 ? 5 : 3)) valid_delay (.clk(clk), .resetn(resetn), .in(in_valid), .out(out_valid));

  if (SHIFT > 0) begin : interpolated
    wire [SHIFT-1:0] fraction;
    wire [Y_BITS+SHIFT-1:0] increment;
    reg [Y_BITS-1:0] base, sum;
    bk_delay #(.WIDTH(SHIFT), .CYCLES(2)) fraction_delay (
        .clk(clk), .resetn(1'b1), .in(address[SHIFT-1:0]), .out(fraction));
    bk_multiply #(.A_BITS(Y_BITS + 1), .B_BITS(SHIFT + 1), .BITS(Y_BITS + SHIFT), .USE_DSP(USE_DSP)) multiply (
        .clk(clk), .a(entry[ENTRY_BITS-1:Y_BITS]), .b({1'b0, fraction}), .product(increment));
    always @(posedge clk) begin
      base <= entry[Y_BITS-1:0];
      sum  <= base + increment[SHIFT+:Y_BITS] + {{Y_BITS - 1{1'b0}}, increment[SHIFT-1]};
    end
    assign y = sum;
  end else begin : direct
    assign y = entry;
  end
endmodule
