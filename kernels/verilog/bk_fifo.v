// Stores DEPTH beats (a power of two), plus one in the output register. The latency is two cycles.
module bk_fifo #(
    parameter WIDTH = 1,
    parameter DEPTH = 2
) (
    input clk,
    input resetn,
    input [WIDTH-1:0] in_data,
    input in_valid,
    output in_ready,
    output reg [WIDTH-1:0] out_data,
    output reg out_valid,
    input out_ready
);
  localparam ADDRESS_BITS = $clog2(DEPTH);
  (* no_rw_check *) reg [WIDTH-1:0] memory[0:DEPTH-1];
  reg [ADDRESS_BITS-1:0] read_pointer, write_pointer;
  reg [ADDRESS_BITS:0] count;
  reg empty;
  wire push = in_valid && in_ready;
  wire pop = !empty && (!out_valid || out_ready);

  assign in_ready = !count[ADDRESS_BITS];
  always @(posedge clk) begin
    if (push) memory[write_pointer] <= in_data;
    if (pop) out_data <= memory[read_pointer];
    if (push) write_pointer <= write_pointer + 1'b1;
    if (pop) read_pointer <= read_pointer + 1'b1;
    if (push != pop) begin
      count <= count + {{ADDRESS_BITS{pop}}, 1'b1};
      empty <= pop && count == 1;
    end
    out_valid <= pop || (out_valid && !out_ready);
    if (!resetn) {read_pointer, write_pointer, count, out_valid, empty} <= 1;
  end
endmodule
