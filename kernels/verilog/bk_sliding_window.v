// A circular buffer that is written sequentially and read by nested loops: the line buffer of a sliding window.
//
// Addresses count words of the stream, and may point into padding. For each level of bk_loops, the *_DELTAS have the
// change per step of the read address, the oldest live address, the row and the column.
// `data` is valid two cycles after `issue`.
module bk_sliding_window #(
    parameter WIDTH = 1,
    parameter DEPTH = 2,  // a power of two
    parameter DISTANCE_BITS = 4,  // width of a signed difference of addresses
    parameter LEVELS = 1,
    parameter [32*LEVELS-1:0] TRIP_COUNTS = 2,
    parameter START_ADDRESS = 0,
    parameter [32*(LEVELS+1)-1:0] ADDRESS_DELTAS = 0,
    parameter START_OLDEST = 0,
    parameter [32*(LEVELS+1)-1:0] OLDEST_DELTAS = 0,
    parameter COORDINATE_BITS = 0,  // width of a signed row or column; 0 if there is no padding
    parameter ROWS = 1,
    parameter START_ROW = 0,
    parameter [32*(LEVELS+1)-1:0] ROW_DELTAS = 0,
    parameter COLUMNS = 1,
    parameter START_COLUMN = 0,
    parameter [32*(LEVELS+1)-1:0] COLUMN_DELTAS = 0
) (
    input clk,
    input resetn,
    input [WIDTH-1:0] in_data,
    input in_valid,
    output in_ready,
    output available,
    input issue,
    output reg [WIDTH-1:0] data,
    output is_padding
);
  localparam ADDRESS_BITS = $clog2(DEPTH);

  function [32*(LEVELS+1)-1:0] negate_deltas(input [32*(LEVELS+1)-1:0] deltas);
    integer i;
    for (i = 0; i <= LEVELS; i = i + 1) negate_deltas[32*i+:32] = -deltas[32*i+:32];
  endfunction

  (* no_rw_check *) reg [WIDTH-1:0] memory[0:DEPTH-1];
  reg [WIDTH-1:0] read_data;
  reg [ADDRESS_BITS-1:0] write_pointer;
  wire [ADDRESS_BITS-1:0] address;
  wire [DISTANCE_BITS-1:0] write_distance;  // words written after the addressed one; negative until that is written
  wire [DISTANCE_BITS-1:0] excess_words;  // live words minus DEPTH; negative unless the buffer is full
  wire [LEVELS:0] level;
  wire push = in_valid && in_ready;
  wire out_of_bounds, unused;

  assign in_ready  = excess_words[DISTANCE_BITS-1];
  assign available = out_of_bounds || !write_distance[DISTANCE_BITS-1];

  bk_loops #(.LEVELS(LEVELS), .TRIP_COUNTS(TRIP_COUNTS)) loops (
      .clk(clk), .resetn(resetn), .step(issue), .level(level));
  bk_address_generator #(.BITS(ADDRESS_BITS + 1), .LEVELS(LEVELS), .START(START_ADDRESS),
      .DELTAS(ADDRESS_DELTAS)) address_generator (
      .clk(clk), .resetn(resetn), .step(issue), .level(level), .increment(1'b0), .value({unused, address}));
  bk_address_generator #(.BITS(DISTANCE_BITS), .LEVELS(LEVELS), .START(-START_ADDRESS - 1),
      .DELTAS(negate_deltas(ADDRESS_DELTAS))) distance_generator (
      .clk(clk), .resetn(resetn), .step(issue), .level(level), .increment(push), .value(write_distance));
  bk_address_generator #(.BITS(DISTANCE_BITS), .LEVELS(LEVELS), .START(-START_OLDEST - DEPTH),
      .DELTAS(negate_deltas(OLDEST_DELTAS))) excess_generator (
      .clk(clk), .resetn(resetn), .step(issue), .level(level), .increment(push), .value(excess_words));

  if (COORDINATE_BITS > 0) begin : padded
    localparam [31:0] HEIGHT = ROWS, ROW_LENGTH = COLUMNS;
    wire [COORDINATE_BITS-1:0] row, column;
    bk_address_generator #(.BITS(COORDINATE_BITS), .LEVELS(LEVELS), .START(START_ROW),
        .DELTAS(ROW_DELTAS)) row_generator (
        .clk(clk), .resetn(resetn), .step(issue), .level(level), .increment(1'b0), .value(row));
    bk_address_generator #(.BITS(COORDINATE_BITS), .LEVELS(LEVELS), .START(START_COLUMN),
        .DELTAS(COLUMN_DELTAS)) column_generator (
        .clk(clk), .resetn(resetn), .step(issue), .level(level), .increment(1'b0), .value(column));
    // The comparison is unsigned, so it also detects negative coordinates.
    assign out_of_bounds = row >= HEIGHT[COORDINATE_BITS-1:0] || column >= ROW_LENGTH[COORDINATE_BITS-1:0];
  end else begin : unpadded
    assign out_of_bounds = 1'b0;
  end

  bk_delay #(.CYCLES(2)) padding_delay (.clk(clk), .resetn(1'b1), .in(out_of_bounds), .out(is_padding));
  always @(posedge clk) begin
    if (push) memory[write_pointer] <= in_data;
    if (push) write_pointer <= write_pointer + 1'b1;
    if (!resetn) write_pointer <= 0;
    read_data <= memory[address];
    data <= read_data;
  end
endmodule
