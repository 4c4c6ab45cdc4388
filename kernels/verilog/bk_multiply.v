// bk_product with an output register.
module bk_multiply #(
    parameter A_BITS = 2,
    parameter B_BITS = 2,
    parameter BITS = 4,
    parameter USE_DSP = 1
) (
    input clk,
    input [A_BITS-1:0] a,
    input [B_BITS-1:0] b,
    output reg [BITS-1:0] product
);
  wire [BITS-1:0] y;

  bk_product #(.A_BITS(A_BITS), .B_BITS(B_BITS), .BITS(BITS), .USE_DSP(USE_DSP)) multiply (.a(a), .b(b), .y(y));
  always @(posedge clk) product <= y;
endmodule
