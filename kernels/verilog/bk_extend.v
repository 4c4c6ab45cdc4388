// Converts elements of any ENCODING to OUT_BITS of two's complement. A smaller OUT_BITS truncates the high bits.
module bk_extend #(
    parameter LANES = 1,
    parameter IN_BITS = 1,
    parameter ENCODING = 0,
    parameter OUT_BITS = 2
) (
    input  [LANES*IN_BITS-1:0] in,
    output [  LANES*OUT_BITS-1:0] out
);
  genvar lane;
  for (lane = 0; lane < LANES; lane = lane + 1) begin : lanes
    wire [IN_BITS-1:0] x = in[lane*IN_BITS+:IN_BITS];
    wire is_negative = ENCODING == 2 ? !x[0] : ENCODING == 1 && x[IN_BITS-1];
    wire [OUT_BITS+IN_BITS-1:0] extended = {{OUT_BITS{is_negative}}, ENCODING == 2 ? {IN_BITS{1'b1}} : x};
    assign out[lane*OUT_BITS+:OUT_BITS] = extended[OUT_BITS-1:0];
  end
endmodule
