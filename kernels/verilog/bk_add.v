// One adder of a shift-add graph. It is a separate module so that synthesis does not merge it with adjacent adders.
module bk_add #(
    parameter BITS = 1,
    parameter SUBTRACT = 0
) (
    input [BITS-1:0] a,
    input [BITS-1:0] b,
    input carry,  // ignored if SUBTRACT is set
    output [BITS-1:0] y
);
  // A carry cell covers two bits. An odd top bit uses one LUT instead, which derives its carry from the bit below.
  localparam CHAIN_BITS = BITS > 1 ? BITS / 2 * 2 : 1;
  wire [CHAIN_BITS:0] extended_carry = {{CHAIN_BITS{1'b0}}, carry};
  wire [CHAIN_BITS-1:0] chain_sum =
      SUBTRACT != 0 ? a[CHAIN_BITS-1:0] - b[CHAIN_BITS-1:0] : a[CHAIN_BITS-1:0] + b[CHAIN_BITS-1:0]
      + extended_carry[CHAIN_BITS-1:0];

  if (CHAIN_BITS == BITS) begin : even_width
    assign y = chain_sum;
  end else begin : odd_width
    wire [1:0] a_top = a[BITS-1-:2], b_top = b[BITS-1-:2] ^ {2{SUBTRACT != 0}};
    assign y = {a_top[1] ^ b_top[1] ^ (a_top[0] == b_top[0] ? a_top[0] : !chain_sum[CHAIN_BITS-1]), chain_sum};
  end
endmodule
