// A ROM for values that retraining changes. It is always block RAM, which can be patched after place and route.
// `data` is valid two cycles after `address`. DEPTH is a multiple of 64.
module bk_rom #(
    parameter WIDTH = 1,
    parameter DEPTH = 64,
    parameter ADDRESS_BITS = 6,
    parameter FILE = ""
) (
    input clk,
    input [ADDRESS_BITS-1:0] address,
    output reg [WIDTH-1:0] data
);
  localparam DEPTH_BITS = $clog2(DEPTH);
  (* rom_style = "block" *) reg [WIDTH-1:0] memory[0:DEPTH-1];
  reg [WIDTH-1:0] read_data;
  wire [DEPTH_BITS+ADDRESS_BITS-1:0] extended_address = {{DEPTH_BITS{1'b0}}, address};

  initial $readmemh(FILE, memory);
  always @(posedge clk) begin
    read_data <= memory[extended_address[DEPTH_BITS-1:0]];
    data <= read_data;
  end
endmodule
