// Frames batches on a pair of 64-bit streams. A request is the sample count, then each sample's words.
// The reply is each sample's words, then a status word: 1 if a layer saturated. Only that word has `out_last` set.
module bk_dma_framing #(
    parameter REQUEST_WORDS = 1,
    parameter REPLY_WORDS = 1,
    parameter FLUSH_CYCLES = 1  // upper bound on the cycles from the last result until `saturated` rises
) (
    input clk,
    input resetn,
    input [63:0] in_data,
    input in_valid,
    output in_ready,
    output [63:0] out_data,
    output out_valid,
    output out_last,
    input out_ready,
    output reg core_resetn,
    input saturated,
    output reg [31:0] request_index,
    output request_valid,
    input request_ready,
    output reg [31:0] reply_index,
    input [63:0] reply_data,
    input reply_valid,
    output reply_ready
);
  localparam IDLE = 2'd0, RUNNING = 2'd1, REPORTING = 2'd2;
  reg [1:0] state;
  reg [31:0] requests_left, replies_left, flush_timer;  // down-counters
  reg status;
  wire is_receiving = state == RUNNING && core_resetn && requests_left != 0;
  wire is_sending = state == RUNNING && core_resetn && replies_left != 0;
  wire is_last_request_word = request_index == REQUEST_WORDS - 1, is_last_reply_word = reply_index == REPLY_WORDS - 1;

  assign request_valid = is_receiving && in_valid;
  assign in_ready = state == IDLE ? !core_resetn : is_receiving && request_ready;
  assign reply_ready = is_sending && out_ready;
  assign out_last = state == REPORTING;
  assign out_valid = out_last || (is_sending && reply_valid);
  assign out_data = out_last ? {63'd0, status} : reply_data;

  always @(posedge clk) begin
    core_resetn <= resetn && state == RUNNING;
    if (request_valid && request_ready) begin
      request_index <= is_last_request_word ? 32'd0 : request_index + 1;
      requests_left <= requests_left - {31'd0, is_last_request_word};
    end
    if (reply_valid && reply_ready) begin
      reply_index <= is_last_reply_word ? 32'd0 : reply_index + 1;
      replies_left <= replies_left - {31'd0, is_last_reply_word};
    end
    case (state)
      IDLE: begin
        {requests_left, replies_left, request_index, reply_index} <= {in_data[31:0], in_data[31:0], 64'd0};
        flush_timer <= FLUSH_CYCLES;
        if (in_valid && in_ready) state <= RUNNING;
      end
      RUNNING:
      if (requests_left == 0 && replies_left == 0) begin
        flush_timer <= flush_timer - 1;
        status <= saturated;
        if (flush_timer == 0) state <= REPORTING;
      end
      default: if (out_ready) state <= IDLE;
    endcase
    if (!resetn) state <= IDLE;
  end
endmodule
