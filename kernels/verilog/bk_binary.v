// Applies FUNCTION (add, sub, max or min) to two BITS-wide two's complement values. The latency is one cycle.
module bk_binary #(
    parameter BITS = 2,
    parameter [23:0] FUNCTION = "add"
) (
    input clk,
    input signed [BITS-1:0] a,
    input signed [BITS-1:0] b,
    output reg [BITS-1:0] y
);
  always @(posedge clk)
    case (FUNCTION)
      "add": y <= a + b;
      "sub": y <= a - b;
      "max": y <= a < b ? b : a;
      default: y <= a < b ? a : b;
    endcase
endmodule
