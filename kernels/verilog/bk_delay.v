// Delays `in` by CYCLES registers. Tie resetn high for data, which needs no reset.
module bk_delay #(
    parameter WIDTH  = 1,
    parameter CYCLES = 1
) (
    input clk,
    input resetn,
    input [WIDTH-1:0] in,
    output [WIDTH-1:0] out
);
  reg  [  WIDTH*CYCLES-1:0] stages;
  wire [WIDTH*(CYCLES+1)-1:0] taps = {stages, in};

  always @(posedge clk) stages <= resetn ? taps[WIDTH*CYCLES-1:0] : {WIDTH * CYCLES{1'b0}};
  assign out = taps[WIDTH*CYCLES+:WIDTH];
endmodule
