// Appends SHIFT fractional bits to x, which is already Y_BITS wide, and adds a per-channel bias.
module bk_bias #(
    parameter SHIFT = 0,
    parameter ROWS = 2,
    parameter Y_BITS = 2,
    parameter FILE = ""
) (
    input clk,
    input resetn,
    input in_valid,
    input [Y_BITS-1:0] x,
    output out_valid,
    output reg [Y_BITS-1:0] y
);
  wire [Y_BITS-1:0] delayed_x, bias;

  bk_sequential_rom #(.WIDTH(Y_BITS), .ROWS(ROWS), .FILE(FILE)) bias_rom (
      .clk(clk), .resetn(resetn), .step(in_valid), .data(bias));
  bk_delay #(.WIDTH(Y_BITS), .CYCLES(2)) x_delay (.clk(clk), .resetn(1'b1), .in(x), .out(delayed_x));
  bk_delay #(.CYCLES(3)) valid_delay (.clk(clk), .resetn(resetn), .in(in_valid), .out(out_valid));
  always @(posedge clk) y <= (delayed_x << SHIFT) + bias;
endmodule
