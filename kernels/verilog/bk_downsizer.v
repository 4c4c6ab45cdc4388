// Splits each input beat into COUNT output beats. While out_ready is high, it accepts an input every COUNT cycles.
module bk_downsizer #(
    parameter WIDTH = 1,
    parameter COUNT = 2
) (
    input clk,
    input resetn,
    input [WIDTH*COUNT-1:0] in_data,
    input in_valid,
    output in_ready,
    output [WIDTH-1:0] out_data,
    output reg out_valid,
    input out_ready
);
  reg [WIDTH*COUNT-1:0] shift_register;
  wire last;

  assign in_ready = !out_valid || (out_ready && last);
  assign out_data = shift_register[WIDTH-1:0];
  bk_counter #(.COUNT(COUNT)) beat_counter (
      .clk(clk), .resetn(resetn), .step(out_valid && out_ready), .value(), .last(last));
  always @(posedge clk) begin
    if (!out_valid || out_ready) shift_register <= !out_valid || last ? in_data : shift_register >> WIDTH;
    out_valid <= resetn && (in_valid || !in_ready);
  end
endmodule
