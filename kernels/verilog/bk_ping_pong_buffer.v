// Stores two samples of DEPTH words: one is written sequentially while the other is read at any address.
// `last_issue` marks a sample's last issue. `address` follows each issue by two cycles, and `data` by four.
module bk_ping_pong_buffer #(
    parameter WIDTH = 1,
    parameter DEPTH = 2,
    parameter ADDRESS_BITS = DEPTH > 1 ? $clog2(DEPTH) : 1
) (
    input clk,
    input resetn,
    input [WIDTH-1:0] in_data,
    input in_valid,
    output in_ready,
    output available,
    input last_issue,
    input [ADDRESS_BITS-1:0] address,
    output reg [WIDTH-1:0] data
);
  (* no_rw_check *) reg [WIDTH-1:0] memory[0:(DEPTH > 1 ? 2 * DEPTH : 4)-1];
  reg [WIDTH-1:0] read_data;
  reg [1:0] samples_written, samples_issued, samples_read;  // modulo 4
  wire [ADDRESS_BITS-1:0] write_pointer;
  wire push = in_valid && in_ready;
  wire last_write, last_read;

  assign in_ready  = samples_written != (samples_read ^ 2'b10);
  assign available = samples_written != samples_issued;
  bk_counter #(.COUNT(DEPTH)) write_counter (
      .clk(clk), .resetn(resetn), .step(push), .value(write_pointer), .last(last_write));
  bk_delay #(.CYCLES(2)) last_issue_delay (.clk(clk), .resetn(resetn), .in(last_issue), .out(last_read));
  always @(posedge clk) begin
    if (push) memory[{write_pointer, samples_written[0]}] <= in_data;
    read_data <= memory[{address, samples_read[0]}];
    data <= read_data;
    if (push && last_write) samples_written <= samples_written + 1'b1;
    if (last_issue) samples_issued <= samples_issued + 1'b1;
    if (last_read) samples_read <= samples_read + 1'b1;
    if (!resetn) {samples_written, samples_issued, samples_read} <= 0;
  end
endmodule
