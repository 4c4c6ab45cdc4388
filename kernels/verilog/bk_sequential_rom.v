// A ROM that is read cyclically, one row per `step`. `data` is valid two cycles after its `step`.
module bk_sequential_rom #(
    parameter WIDTH = 1,
    parameter ROWS = 2,
    parameter FILE = ""
) (
    input clk,
    input resetn,
    input step,
    output [WIDTH-1:0] data
);
  localparam ROW_BITS = $clog2(ROWS);
  wire [ROW_BITS-1:0] row;

  bk_counter #(.COUNT(ROWS)) row_counter (.clk(clk), .resetn(resetn), .step(step), .value(row), .last());
  bk_rom #(.WIDTH(WIDTH), .DEPTH((ROWS + 63) / 64 * 64), .ADDRESS_BITS(ROW_BITS), .FILE(FILE)) rom (
      .clk(clk), .address(row), .data(data));
endmodule
