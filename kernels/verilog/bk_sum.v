// Adds COUNT unsigned terms, each at most MAX_TERM, in a tree with a register after each sum of FAN_IN operands.
module bk_sum #(
    parameter COUNT = 2,
    parameter BITS = 1,
    parameter [63:0] MAX_TERM = 1,
    parameter FAN_IN = 4,
    parameter SUM_BITS = 2
) (
    input clk,
    input [COUNT*BITS-1:0] terms,
    output [SUM_BITS-1:0] sum
);
  localparam GROUP_SIZE = COUNT < FAN_IN ? COUNT : FAN_IN, GROUPS = (COUNT + GROUP_SIZE - 1) / GROUP_SIZE;
  localparam [63:0] MAX_SUM = MAX_TERM * GROUP_SIZE;
  localparam MAX_SUM_BITS = $clog2(MAX_SUM + 1), GROUP_BITS = MAX_SUM_BITS < SUM_BITS ? MAX_SUM_BITS : SUM_BITS;

  function [GROUP_BITS-1:0] add_terms(input [GROUP_SIZE*BITS-1:0] group_terms);
    integer i;
    reg [GROUP_BITS+BITS-1:0] term;
    begin
      add_terms = 0;
      for (i = 0; i < GROUP_SIZE; i = i + 1) begin
        term  = {{GROUP_BITS{1'b0}}, group_terms[i*BITS+:BITS]};
        add_terms = add_terms + term[GROUP_BITS-1:0];
      end
    end
  endfunction

  wire [(COUNT+GROUP_SIZE)*BITS-1:0] padded = {{GROUP_SIZE * BITS{1'b0}}, terms};
  reg [GROUPS*GROUP_BITS-1:0] sums;
  integer group;

  always @(posedge clk)
    for (group = 0; group < GROUPS; group = group + 1)
        sums[group*GROUP_BITS+:GROUP_BITS] <= add_terms(padded[group*GROUP_SIZE*BITS+:GROUP_SIZE*BITS]);

  if (GROUPS > 1) begin : next_level
    bk_sum #(.COUNT(GROUPS), .BITS(GROUP_BITS), .MAX_TERM(MAX_SUM), .FAN_IN(FAN_IN), .SUM_BITS(SUM_BITS)) subtree (
        .clk(clk), .terms(sums), .sum(sum));
  end else begin : root
    bk_extend #(.IN_BITS(GROUP_BITS), .OUT_BITS(SUM_BITS)) extend_sum (.in(sums), .out(sum));
  end
endmodule
