// Counts the thresholds <= x (two's complement), by binary search in the channel's 2^DEPTH - 1 ascending thresholds.
//
// The first ROM, {FILE_PREFIX}a.hex, has up to three thresholds, and a flag that inverts x for a descending channel.
// Each further ROM ({FILE_PREFIX}b.hex and so on) halves the remaining interval.
module bk_threshold_search #(
    parameter BITS = 2,
    parameter ROWS = 2,
    parameter DEPTH = 1,
    parameter FILE_PREFIX = "",
    parameter ROW_BITS = $clog2(ROWS)
) (
    input clk,
    input resetn,
    input in_valid,
    input [BITS-1:0] x,
    output out_valid,
    output [ROW_BITS+DEPTH-1:0] index  // {row, count}
);
  localparam FIRST_BITS = DEPTH > 1 ? 2 : 1, STAGES = DEPTH - FIRST_BITS + 1, INDEX_BITS = ROW_BITS + DEPTH;
  wire [ROW_BITS-1:0] row;
  wire [BITS*(STAGES+1)-1:0] values;
  wire [INDEX_BITS*(STAGES+1)-1:0] indices;  // each stage's prefix of the index, in the low bits

  bk_counter #(.COUNT(ROWS)) row_counter (.clk(clk), .resetn(resetn), .step(in_valid), .value(row), .last());
  bk_delay #(.CYCLES(3 * STAGES)) valid_delay (.clk(clk), .resetn(resetn), .in(in_valid), .out(out_valid));
  assign values[BITS-1:0] = x;
  assign indices[INDEX_BITS-1:0] = {{DEPTH{1'b0}}, row};
  assign index = indices[INDEX_BITS*STAGES+:INDEX_BITS];

  genvar s, k;
  for (s = 0; s < STAGES; s = s + 1) begin : stages
    localparam PREFIX_BITS = s == 0 ? 0 : FIRST_BITS + s - 1, RESULT_BITS = s == 0 ? FIRST_BITS : 1,
        COUNT = 2 ** RESULT_BITS - 1;
    localparam WORD_BITS = COUNT * BITS + (s == 0 ? 1 : 0), ADDRESS_BITS = ROW_BITS + PREFIX_BITS;
    localparam [31:0] LETTER = 97 + s;
    wire [WORD_BITS-1:0] word;
    wire [BITS-1:0] delayed_value;
    wire [ADDRESS_BITS-1:0] address = indices[INDEX_BITS*s+:ADDRESS_BITS];
    wire [ADDRESS_BITS-1:0] delayed_address;
    wire signed [BITS-1:0] value = delayed_value ^ {BITS{s == 0 && word[WORD_BITS-1]}};
    wire [2:0] at_least;
    wire [1:0] result = {at_least[1], at_least[1] ? at_least[2] : at_least[0]};
    wire [INDEX_BITS+ADDRESS_BITS+RESULT_BITS-1:0] next_index =
        {{INDEX_BITS{1'b0}}, delayed_address, result[RESULT_BITS-1:0]};

    bk_rom #(.WIDTH(WORD_BITS), .DEPTH((ROWS * 2 ** PREFIX_BITS + 63) / 64 * 64), .ADDRESS_BITS(ADDRESS_BITS),
        .FILE({FILE_PREFIX, LETTER[7:0], ".hex"})) rom (
        .clk(clk), .address(address), .data(word));
    bk_delay #(.WIDTH(BITS + ADDRESS_BITS), .CYCLES(2)) input_delay (
        .clk(clk), .resetn(1'b1), .in({values[BITS*s+:BITS], address}), .out({delayed_value, delayed_address}));
    for (k = 0; k < 3; k = k + 1) begin : comparisons
      assign at_least[k] = k < COUNT && value >= $signed(word[k%COUNT*BITS+:BITS]);
    end
    bk_delay #(.WIDTH(BITS + INDEX_BITS), .CYCLES(1)) output_register (
        .clk(clk), .resetn(1'b1), .in({value, next_index[INDEX_BITS-1:0]}),
            .out({values[BITS*(s+1)+:BITS], indices[INDEX_BITS*(s+1)+:INDEX_BITS]}));
  end
endmodule
