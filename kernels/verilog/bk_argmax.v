// Outputs the index of the maximum of each LENGTH consecutive two's complement values.
module bk_argmax #(
    parameter BITS = 2,
    parameter LENGTH = 2,
    parameter SELECT_LAST_INDEX = 0,
    parameter INDEX_BITS = LENGTH > 1 ? $clog2(LENGTH) : 1
) (
    input clk,
    input resetn,
    input in_valid,
    input signed [BITS-1:0] x,
    output reg out_valid,
    output reg [INDEX_BITS-1:0] max_index
);
  reg signed [BITS-1:0] max_value;
  wire [INDEX_BITS-1:0] index;
  wire last;

  bk_counter #(.COUNT(LENGTH)) index_counter (.clk(clk), .resetn(resetn), .step(in_valid), .value(index), .last(last));
  always @(posedge clk) begin
    if (in_valid && (index == 0 || (SELECT_LAST_INDEX != 0 ? x >= max_value : x > max_value)))
        {max_value, max_index} <= {x, index};
    out_valid <= resetn && in_valid && last;
  end
endmodule
