// An accumulator for nested loops. A `step` adds the DELTAS entry that `level` selects, and `increment` adds one.
module bk_address_generator #(
    parameter BITS = 8,
    parameter LEVELS = 1,
    parameter [31:0] START = 0,
    parameter [32*(LEVELS+1)-1:0] DELTAS = 0
) (
    input clk,
    input resetn,
    input step,
    input [LEVELS:0] level,
    input increment,
    output reg [BITS-1:0] value
);
  reg [BITS-1:0] delta;
  integer i;

  always @* begin
    delta = 0;
    for (i = 0; i <= LEVELS; i = i + 1) delta = delta | (DELTAS[32*i+:BITS] & {BITS{level[i] && step}});
  end
  always @(posedge clk) value <= resetn ? value + delta + {{BITS - 1{1'b0}}, increment} : START[BITS-1:0];
endmodule
