// The device side of the serial protocol (docs/boards.md): a UART, and SLIP frames that end in a CRC-16.
//
// Payload bytes are forwarded before the CRC is checked. The core is reset after each reply, so a corrupt frame
// that it has partly received leaves no state.
module bk_slip_uart #(
    parameter CYCLES_PER_BIT = 16,
    parameter REQUEST_BYTES = 1,
    parameter REPLY_BYTES = 1,
    parameter INDEX_BITS = $clog2((REQUEST_BYTES > REPLY_BYTES ? REQUEST_BYTES : REPLY_BYTES) + 4)
) (
    input clk,
    input resetn,
    input rx,
    output tx,
    output reg core_resetn,
    input saturated,
    output reg [INDEX_BITS-1:0] byte_index,  // within the request or the reply
    output reg [7:0] request_data,
    output reg request_valid,
    input [7:0] reply_data,
    input reply_valid,
    output reply_ready
);
  localparam [7:0] END = 8'hC0, ESCAPE = 8'hDB, ESCAPED_END = 8'hDC, ESCAPED_ESCAPE = 8'hDD;
  localparam [31:0] FRAME_BYTES = REQUEST_BYTES + 2, LAST_REPLY_INDEX = REPLY_BYTES - 1;
  localparam [2:0] RECEIVE = 0, TURNAROUND = 1, PAYLOAD = 2, STATUS = 3, CRC_HIGH = 4, CRC_LOW = 5, FINISH = 6;

  function [15:0] update_crc(input [15:0] crc, input [7:0] data);
    integer i;
    begin
      update_crc = crc ^ {data, 8'b0};
      for (i = 0; i < 8; i = i + 1) update_crc = {update_crc[14:0], 1'b0} ^ (update_crc[15] ? 16'h1021 : 16'b0);
    end
  endfunction

  wire [7:0] rx_data;
  wire rx_valid, tx_ready;
  reg [2:0] state;
  reg [15:0] crc;
  reg [7:0] pending_byte, tx_data;
  reg escaped, overrun, frame_error, is_pending, is_delimiter, needs_crc, tx_valid;
  wire idle = !is_pending && !needs_crc;
  wire needs_escape = !is_delimiter && (pending_byte == END || pending_byte == ESCAPE);

  bk_uart #(.CYCLES_PER_BIT(CYCLES_PER_BIT)) uart (
      .clk(clk), .resetn(resetn), .rx(rx), .tx(tx), .rx_data(rx_data), .rx_valid(rx_valid),
      .tx_data(tx_data), .tx_valid(tx_valid), .tx_ready(tx_ready));
  assign reply_ready = state == PAYLOAD && idle;

  always @(posedge clk) begin
    {request_valid, needs_crc, core_resetn} <= 3'b001;
    if (request_valid || needs_crc) crc <= update_crc(crc, needs_crc ? pending_byte : request_data);
    if (request_valid)
        {overrun, byte_index} <= {overrun || byte_index == FRAME_BYTES[INDEX_BITS-1:0], byte_index + 1'b1};

    if (tx_ready) tx_valid <= 1'b0;
    if (is_pending && !tx_valid) begin
      tx_data <= needs_escape ? ESCAPE : pending_byte;
      pending_byte <= pending_byte == END ? ESCAPED_END : ESCAPED_ESCAPE;
      {tx_valid, is_pending} <= {1'b1, needs_escape};
    end

    case (state)
      RECEIVE:
      if (rx_valid) begin
        escaped <= rx_data == ESCAPE && !escaped;
        request_data <= !escaped ? rx_data : rx_data == ESCAPED_END ? END : ESCAPE;
        request_valid <= rx_data != END && (escaped || rx_data != ESCAPE);
        if (rx_data == END && (byte_index != 0 || overrun)) begin  // an empty frame only resynchronizes
          frame_error <= overrun || byte_index != FRAME_BYTES[INDEX_BITS-1:0] || crc != 0;
          {state, crc, byte_index} <= {TURNAROUND, 16'hFFFF, {INDEX_BITS{1'b0}}};
        end
      end
      TURNAROUND: state <= frame_error ? STATUS : PAYLOAD;  // the shell registers its port selection
      PAYLOAD:
      if (idle && reply_valid) begin
        {pending_byte, is_pending, needs_crc, byte_index} <= {reply_data, 2'b11, byte_index + 1'b1};
        if (byte_index == LAST_REPLY_INDEX[INDEX_BITS-1:0]) state <= STATUS;
      end
      STATUS:
      if (idle)
        {pending_byte, is_pending, needs_crc, state} <= {6'b0, frame_error, !frame_error && saturated, 2'b11, CRC_HIGH};
      CRC_HIGH: if (idle) {pending_byte, is_pending, state} <= {crc[15:8], 1'b1, CRC_LOW};
      CRC_LOW: if (idle) {pending_byte, is_pending, state} <= {crc[7:0], 1'b1, FINISH};
      default:
      if (idle && !is_delimiter) {pending_byte, is_pending, is_delimiter} <= {END, 2'b11};
      else if (idle)
          {state, crc, byte_index, escaped, overrun, is_delimiter, core_resetn} <= {RECEIVE, 16'hFFFF, {INDEX_BITS
          + 4{1'b0}}};
    endcase

    if (!resetn) begin
      {state, crc, byte_index, escaped, overrun, is_delimiter, core_resetn} <=
          {RECEIVE, 16'hFFFF, {INDEX_BITS + 4{1'b0}}};
      {is_pending, needs_crc, tx_valid, request_valid} <= 4'b0;
    end
  end
endmodule
