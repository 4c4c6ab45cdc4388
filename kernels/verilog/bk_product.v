// Computes the low BITS bits of the two's complement product a * b.
module bk_product #(
    parameter A_BITS = 2,
    parameter B_BITS = 2,
    parameter BITS = 4,
    parameter USE_DSP = 1
) (
    input signed [A_BITS-1:0] a,
    input signed [B_BITS-1:0] b,
    output [BITS-1:0] y
);
  localparam FULL_BITS = A_BITS + B_BITS;

  // A Baugh-Wooley multiplier: partial products with one sign bit are inverted, and a constant compensates.
  // It is explicit because synthesis maps every `*` to a DSP block.
  function [FULL_BITS-1:0] multiply_baugh_wooley(input [A_BITS-1:0] x, input [B_BITS-1:0] y);
    integer row;
    reg [FULL_BITS-1:0] one;
    reg [A_BITS-1:0] inversion_mask;
    begin
      one = 1;
      multiply_baugh_wooley = (one << (FULL_BITS - 1)) + (one << (A_BITS - 1)) + (one << (B_BITS - 1));
      for (row = 0; row < B_BITS; row = row + 1) begin
        inversion_mask = (one[A_BITS-1:0] << (A_BITS - 1)) ^ {A_BITS{row == B_BITS - 1}};
        multiply_baugh_wooley =
            multiply_baugh_wooley + ({{B_BITS{1'b0}}, (x & {A_BITS{y[row]}}) ^ inversion_mask} << row);
      end
    end
  endfunction

  wire signed [FULL_BITS-1:0] full_product;
  wire [BITS+FULL_BITS-1:0] extended = {{BITS{full_product[FULL_BITS-1]}}, full_product};

  if (USE_DSP != 0) begin : dsp
    assign full_product = a * b;
  end else begin : fabric
    assign full_product = multiply_baugh_wooley(a, b);
  end
  assign y = extended[BITS-1:0];
endmodule
