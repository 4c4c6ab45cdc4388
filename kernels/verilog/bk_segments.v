// A piecewise linear function of 2^DEPTH segments per channel, as bitkiln.ir.activations.Segments defines.
// bk_threshold_search selects the segment.
// Each row of {FILE_PREFIX}.hex has the slope in the low bits, then the intercept.
module bk_segments #(
    parameter BITS = 2,
    parameter ROWS = 2,
    parameter DEPTH = 2,
    parameter SHIFT = 1,
    parameter Y_BITS = 2,
    parameter USE_DSP = 1,
    parameter FILE_PREFIX = ""
) (
    input clk,
    input resetn,
    input in_valid,
    input [BITS-1:0] x,
    output out_valid,
    output [Y_BITS-1:0] y
);
  localparam INDEX_BITS = $clog2(ROWS) + DEPTH, WIDTH = Y_BITS + SHIFT, SEARCH_CYCLES = 3 * (DEPTH - 1);
  wire index_valid;
  wire [INDEX_BITS-1:0] index;
  wire [BITS-1:0] delayed_x;
  wire [WIDTH-1:0] slope, intercept, product;
  reg [WIDTH-1:0] delayed_intercept, sum;

  bk_threshold_search #(.BITS(BITS), .ROWS(ROWS), .DEPTH(DEPTH), .FILE_PREFIX(FILE_PREFIX)) search (
      .clk(clk), .resetn(resetn), .in_valid(in_valid), .x(x), .out_valid(index_valid), .index(index));
  bk_rom #(.WIDTH(2 * WIDTH), .DEPTH((ROWS * 2 ** DEPTH + 63) / 64 * 64), .ADDRESS_BITS(INDEX_BITS),
      .FILE({FILE_PREFIX, ".hex"})) coefficient_rom (
      .clk(clk), .address(index), .data({intercept, slope}));
  bk_delay #(.WIDTH(BITS), .CYCLES(SEARCH_CYCLES + 2)) x_delay (.clk(clk), .resetn(1'b1), .in(x), .out(delayed_x));
  bk_multiply #(.A_BITS(WIDTH), .B_BITS(BITS), .BITS(WIDTH), .USE_DSP(USE_DSP)) multiply (
      .clk(clk), .a(slope), .b(delayed_x), .product(product));
  bk_delay #(.CYCLES(4)) valid_delay (.clk(clk), .resetn(resetn), .in(index_valid), .out(out_valid));
  always @(posedge clk) begin
    delayed_intercept <= intercept;
    sum <= product + delayed_intercept;
  end
  assign y = sum[SHIFT+:Y_BITS];
endmodule
