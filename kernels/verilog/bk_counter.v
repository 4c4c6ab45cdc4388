// Counts the cycles in which `step` is high, modulo COUNT. `last` is high while value == COUNT - 1.
module bk_counter #(
    parameter COUNT = 2,
    parameter BITS = COUNT > 1 ? $clog2(COUNT) : 1
) (
    input clk,
    input resetn,
    input step,
    output reg [BITS-1:0] value,
    output reg last
);
  localparam [31:0] PENULTIMATE_VALUE = COUNT - 2;

  always @(posedge clk)
    if (!resetn || (step && last)) begin
      value <= 0;
      last  <= COUNT == 1;
    end else if (step) begin
      value <= value + 1'b1;
      last  <= value == PENULTIMATE_VALUE[BITS-1:0];
    end
endmodule
