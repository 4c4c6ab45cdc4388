// Computes PE dot products, each over CYCLES_PER_RESULT beats of SIMD inputs and weights.
//
// Each term is a product minus MIN_PRODUCT, so that the adder tree has narrow unsigned operands; INITIAL_SUM
// compensates for that. Terms of two bipolar operands are also halved, which makes the sum a popcount of XNORs.
module bk_dot #(
    parameter PE = 1,
    parameter SIMD = 1,
    parameter BROADCAST_X = 1,  // whether all PE lanes read the same inputs
    parameter CYCLES_PER_RESULT = 1,
    parameter X_BITS = 1,
    parameter X_ENCODING = 0,
    parameter W_BITS = 1,
    parameter W_ENCODING = 0,
    parameter signed [63:0] MIN_PRODUCT = 0,  // if X_BITS + W_BITS > 4: 0, or -2^(TERM_BITS - 1)
    parameter [63:0] MAX_TERM = 1,
    parameter TERM_BITS = 1,
    parameter SUM_BITS = 2,
    parameter TREE_STAGES = 1,
    parameter USE_DSP = 0
) (
    input clk,
    input resetn,
    input in_valid,
    input [(BROADCAST_X != 0 ? 1 : PE)*SIMD*X_BITS-1:0] x,
    input [PE*SIMD*W_BITS-1:0] w,
    output reg out_valid,
    output reg [PE*SUM_BITS-1:0] sums
);
  localparam TERM_SHIFT = X_ENCODING == 2 && W_ENCODING == 2 ? 1 : 0;
  localparam USE_TRUTH_TABLES = X_BITS + W_BITS <= 4;  // each bit of a term is then one LUT
  localparam [63:0] INITIAL_SUM = MIN_PRODUCT * SIMD * CYCLES_PER_RESULT;

  function integer decode_element(input integer code, input integer bits, input integer encoding);
    decode_element = encoding == 2 ? 2 * code - 1 : encoding == 1 && code >= 2 ** (bits - 1) ? code - 2 ** bits : code;
  endfunction

  function [15:0] build_truth_table(input integer bit_index);
    integer i, term;
    for (i = 0; i < 16; i = i + 1) begin
      term = decode_element(i % 2 ** X_BITS, X_BITS, X_ENCODING)
          * decode_element(i / 2 ** X_BITS % 2 ** W_BITS, W_BITS, W_ENCODING);
      term = (term - MIN_PRODUCT[31:0]) >> (bit_index + TERM_SHIFT);
      build_truth_table[i] = term[0];
    end
  endfunction

  wire [PE*SIMD*TERM_BITS-1:0] terms;
  wire valid, last;
  reg first;

  genvar i, bit_index;
  if (USE_TRUTH_TABLES) begin : truth_tables
    for (bit_index = 0; bit_index < TERM_BITS; bit_index = bit_index + 1) begin : term_bits
      localparam [15:0] TABLE = build_truth_table(bit_index);
      for (i = 0; i < PE * SIMD; i = i + 1) begin : products
        wire [X_BITS+W_BITS+3:0] operands =
            {4'b0, w[i*W_BITS+:W_BITS], x[(BROADCAST_X != 0 ? i % SIMD : i)*X_BITS+:X_BITS]};
        assign terms[i*TERM_BITS+bit_index] = TABLE[operands[3:0]];
      end
    end
  end else begin : multipliers
    localparam A_BITS = X_ENCODING == 1 ? X_BITS : X_BITS + 1, B_BITS = W_ENCODING == 1 ? W_BITS : W_BITS + 1;
    for (i = 0; i < PE * SIMD; i = i + 1) begin : products
      wire [A_BITS-1:0] a;
      wire [B_BITS-1:0] b;
      wire [TERM_BITS-1:0] product;
      bk_extend #(.IN_BITS(X_BITS), .ENCODING(X_ENCODING), .OUT_BITS(A_BITS)) extend_x (
          .in(x[(BROADCAST_X != 0 ? i % SIMD : i)*X_BITS+:X_BITS]), .out(a));
      bk_extend #(.IN_BITS(W_BITS), .ENCODING(W_ENCODING), .OUT_BITS(B_BITS)) extend_w (
          .in(w[i*W_BITS+:W_BITS]), .out(b));
      bk_multiply #(.A_BITS(A_BITS), .B_BITS(B_BITS), .BITS(TERM_BITS), .USE_DSP(USE_DSP)) multiply (
          .clk(clk), .a(a), .b(b), .product(product));
      assign terms[i*TERM_BITS+:TERM_BITS] = product ^ MIN_PRODUCT[TERM_BITS-1:0];
    end
  end

  bk_delay #(.CYCLES(TREE_STAGES + (USE_TRUTH_TABLES ? 0 : 1))) valid_delay (
      .clk(clk), .resetn(resetn), .in(in_valid), .out(valid));
  bk_counter #(.COUNT(CYCLES_PER_RESULT)) beat_counter (
      .clk(clk), .resetn(resetn), .step(valid), .value(), .last(last));
  always @(posedge clk) begin
    first <= !resetn || (valid ? last : first);
    out_valid <= resetn && valid && last;
  end

  for (i = 0; i < PE; i = i + 1) begin : lanes
    wire [SUM_BITS-1:0] partial_sum;
    bk_sum #(.COUNT(SIMD), .BITS(TERM_BITS), .MAX_TERM(MAX_TERM), .SUM_BITS(SUM_BITS)) adder_tree (
        .clk(clk), .terms(terms[i*SIMD*TERM_BITS+:SIMD*TERM_BITS]), .sum(partial_sum));
    always @(posedge clk)
      if (valid)
        sums[i*SUM_BITS+:SUM_BITS] <=
            (first || CYCLES_PER_RESULT == 1 ? INITIAL_SUM[SUM_BITS-1:0] : sums[i*SUM_BITS+:SUM_BITS])
            + (partial_sum << TERM_SHIFT);
  end
endmodule
