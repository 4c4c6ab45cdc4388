// Counters for LEVELS nested loops, innermost first. `level` is one-hot: it selects the loop that the next `step`
// increments, or bit LEVELS if that step completes all loops.
module bk_loops #(
    parameter LEVELS = 1,
    parameter [32*LEVELS-1:0] TRIP_COUNTS = 2
) (
    input clk,
    input resetn,
    input step,
    output [LEVELS:0] level
);
  wire [LEVELS-1:0] last;
  wire [LEVELS:0] inner_last = {last, 1'b1};

  genvar i;
  for (i = 0; i < LEVELS; i = i + 1) begin : loops
    bk_counter #(.COUNT(TRIP_COUNTS[32*i+:32])) counter (
        .clk(clk), .resetn(resetn), .step(step && &inner_last[i:0]), .value(), .last(last[i]));
    assign level[i] = &inner_last[i:0] && !last[i];
  end
  assign level[LEVELS] = &last;
endmodule
