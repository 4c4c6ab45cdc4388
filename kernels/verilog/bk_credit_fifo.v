// A layer's output FIFO, with credit-based flow control. `reserve` allocates BEATS_PER_RESULT entries before a
// result enters the pipeline, so the pipeline never stalls.
module bk_credit_fifo #(
    parameter WIDTH = 1,
    parameter DEPTH = 2,
    parameter BEATS_PER_RESULT = 1
) (
    input clk,
    input resetn,
    input reserve,
    output has_credit,
    input [WIDTH-1:0] in_data,
    input in_valid,
    output [WIDTH-1:0] out_data,
    output out_valid,
    input out_ready
);
  localparam CREDIT_BITS = $clog2(DEPTH) + 1;
  localparam [31:0] INITIAL_CREDITS = DEPTH - BEATS_PER_RESULT, RESERVE_DELTA = -BEATS_PER_RESULT;
  reg [CREDIT_BITS-1:0] credits;  // free entries minus BEATS_PER_RESULT; negative if no further result fits
  reg credit_return;

  assign has_credit = !credits[CREDIT_BITS-1];
  always @(posedge clk) begin
    credit_return <= resetn && out_valid && out_ready;
    credits <=
        !resetn ? INITIAL_CREDITS[CREDIT_BITS-1:0] : credits
        + (reserve ? RESERVE_DELTA[CREDIT_BITS-1:0] : {CREDIT_BITS{1'b0}}) + {{CREDIT_BITS - 1{1'b0}}, credit_return};
  end
  bk_fifo #(.WIDTH(WIDTH), .DEPTH(DEPTH)) fifo (
      .clk(clk), .resetn(resetn), .in_data(in_data), .in_valid(in_valid), .in_ready(),
      .out_data(out_data), .out_valid(out_valid), .out_ready(out_ready));
endmodule
