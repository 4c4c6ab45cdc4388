// Computes the per-lane sum or maximum of each CYCLES_PER_RESULT beats, in two's complement.
// With IS_MAX, a lane whose `select_min` bit is set computes the minimum.
module bk_pool #(
    parameter LANES = 1,
    parameter BITS = 2,
    parameter CYCLES_PER_RESULT = 1,
    parameter IS_MAX = 0
) (
    input clk,
    input resetn,
    input in_valid,
    input [LANES*BITS-1:0] x,
    input skip,  // the beat is padding, which a maximum excludes
    input [LANES-1:0] select_min,
    output reg out_valid,
    output reg [LANES*BITS-1:0] results
);
  reg is_empty;  // no beat has contributed to the current results
  wire last;

  bk_counter #(.COUNT(CYCLES_PER_RESULT)) beat_counter (
      .clk(clk), .resetn(resetn), .step(in_valid), .value(), .last(last));
  always @(posedge clk) begin
    is_empty <= !resetn || (in_valid ? last || (is_empty && skip) : is_empty);
    out_valid <= resetn && in_valid && last;
  end

  genvar lane;
  for (lane = 0; lane < LANES; lane = lane + 1) begin : lanes
    wire signed [BITS-1:0] value = x[lane*BITS+:BITS], current = results[lane*BITS+:BITS];
    always @(posedge clk)
      if (IS_MAX == 0) begin
        if (in_valid) results[lane*BITS+:BITS] <= (is_empty ? {BITS{1'b0}} : current) + value;
      end else if (in_valid && !skip && (is_empty || (value > current) != select_min[lane]))
          results[lane*BITS+:BITS] <= value;
  end
endmodule
