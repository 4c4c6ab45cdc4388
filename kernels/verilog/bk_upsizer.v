// Concatenates each COUNT input beats into one output beat, the first in the lowest bits.
module bk_upsizer #(
    parameter WIDTH = 1,
    parameter COUNT = 2
) (
    input clk,
    input resetn,
    input [WIDTH-1:0] in_data,
    input in_valid,
    output in_ready,
    output reg [WIDTH*COUNT-1:0] out_data,
    output reg out_valid,
    input out_ready
);
  wire push = in_valid && in_ready;
  wire [WIDTH*(COUNT+1)-1:0] concatenated = {in_data, out_data};
  wire last;

  assign in_ready = !out_valid || out_ready;
  bk_counter #(.COUNT(COUNT)) beat_counter (.clk(clk), .resetn(resetn), .step(push), .value(), .last(last));
  always @(posedge clk) begin
    if (push) out_data <= concatenated[WIDTH+:WIDTH*COUNT];
    out_valid <= resetn && (in_ready ? push && last : 1'b1);
  end
endmodule
