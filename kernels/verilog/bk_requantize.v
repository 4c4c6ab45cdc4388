// Requantizes by a multiplication and a shift, as bitkiln.ir.activations.Requantize defines.
// A ROM row has, from the lowest bit: multiplier, bias, rounding correction, shift, lo - offset, hi - offset, offset.
module bk_requantize #(
    parameter BITS = 2,
    parameter PRE_SHIFT = 0,
    parameter CONDITION = 0,  // for the rounding correction: 0 never, 1 odd, 2 negative, 3 not negative
    parameter ROWS = 2,
    parameter Y_BITS = 2,
    parameter BOUND_BITS = 3,
    parameter USE_DSP = 1,
    parameter FILE = ""
) (
    input clk,
    input resetn,
    input in_valid,
    input [BITS-1:0] x,
    output out_valid,
    output reg [Y_BITS-1:0] y
);
  localparam CORRECTION_BITS = CONDITION == 0 ? 1 : 62, CLAMP_BITS = 2 * BOUND_BITS + Y_BITS;
  wire [BITS-1:0] delayed_x;
  wire [31:0] multiplier;
  wire [63:0] bias, delayed_bias;
  wire [CORRECTION_BITS-1:0] correction, delayed_correction;
  wire [5:0] shift, condition_shift, final_shift;
  wire [CLAMP_BITS-1:0] clamp_constants;
  wire signed [BOUND_BITS-1:0] lo, hi;
  wire [Y_BITS-1:0] offset;
  wire [63+PRE_SHIFT:0] product;
  wire [63:0] extended_correction;

  bk_sequential_rom #(.WIDTH(32 + 64 + CORRECTION_BITS + 6 + CLAMP_BITS), .ROWS(ROWS), .FILE(FILE)) constant_rom (
      .clk(clk), .resetn(resetn), .step(in_valid), .data({clamp_constants, shift, correction, bias, multiplier}));
  bk_delay #(.WIDTH(BITS), .CYCLES(2)) x_delay (.clk(clk), .resetn(1'b1), .in(x), .out(delayed_x));
  bk_multiply #(.A_BITS(BITS), .B_BITS(32), .BITS(64 + PRE_SHIFT), .USE_DSP(USE_DSP)) multiply (
      .clk(clk), .a(delayed_x), .b(multiplier), .product(product));
  bk_delay #(.WIDTH(64), .CYCLES(1)) bias_delay (.clk(clk), .resetn(1'b1), .in(bias), .out(delayed_bias));
  bk_delay #(.WIDTH(6), .CYCLES(2)) condition_shift_delay (.clk(clk), .resetn(1'b1), .in(shift), .out(condition_shift));
  bk_delay #(.WIDTH(6), .CYCLES(2)) final_shift_delay (
      .clk(clk), .resetn(1'b1), .in(condition_shift), .out(final_shift));
  bk_delay #(.WIDTH(CORRECTION_BITS), .CYCLES(3)) correction_delay (
      .clk(clk), .resetn(1'b1), .in(correction), .out(delayed_correction));
  bk_extend #(.IN_BITS(CORRECTION_BITS), .ENCODING(1), .OUT_BITS(64)) extend_correction (
      .in(delayed_correction), .out(extended_correction));
  bk_delay #(.WIDTH(CLAMP_BITS), .CYCLES(5)) clamp_delay (
      .clk(clk), .resetn(1'b1), .in(clamp_constants), .out({offset, hi, lo}));
  bk_delay #(.CYCLES(8)) valid_delay (.clk(clk), .resetn(resetn), .in(in_valid), .out(out_valid));

  reg [63:0] biased, delayed_biased;
  reg signed [63:0] corrected;
  reg condition, overflow, negative;
  reg signed [BOUND_BITS-1:0] shifted;
  wire [63:0] full_shifted = corrected >>> final_shift;
  wire [63:0] sign_mask = {64{1'b1}} << (BOUND_BITS - 1) << final_shift;  // without overflow, these bits equal the sign
  wire [BOUND_BITS-1:0] clamped = (overflow ? negative : shifted < lo) ? lo : (overflow || shifted > hi) ? hi : shifted;

  always @(posedge clk) begin
    biased <= product[PRE_SHIFT+:64] + delayed_bias;
    delayed_biased <= biased;
    condition <= CONDITION == 1 ? biased[condition_shift] : CONDITION != 0 && biased[63] == (CONDITION == 2);
    corrected <= delayed_biased + (condition ? extended_correction : 64'b0);
    shifted <= full_shifted[BOUND_BITS-1:0];
    overflow <= |((corrected ^ {64{corrected[63]}}) & sign_mask);
    negative <= corrected[63];
    y <= clamped[Y_BITS-1:0] + offset;
  end
endmodule
