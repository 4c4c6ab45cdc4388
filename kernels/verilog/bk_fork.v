// Broadcasts each beat to COUNT consumers, and accepts the input once all of them have accepted it.
module bk_fork #(
    parameter COUNT = 2
) (
    input clk,
    input resetn,
    input in_valid,
    output in_ready,
    output [COUNT-1:0] out_valid,
    input [COUNT-1:0] out_ready
);
  reg [COUNT-1:0] accepted;

  assign out_valid = {COUNT{in_valid}} & ~accepted;
  assign in_ready  = &(accepted | out_ready);
  always @(posedge clk) accepted <= resetn && in_valid && !in_ready ? accepted | out_ready : {COUNT{1'b0}};
endmodule
