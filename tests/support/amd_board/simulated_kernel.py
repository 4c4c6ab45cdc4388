"""The kernel's Verilog in Icarus, from the directory that $VERILOG names. This directory runs on Python 3.10."""

import os
import re
import subprocess
from pathlib import Path

BENCH = """
module bench;
  reg clk = 0, resetn = 0, input_valid = 0, output_ready = 0;
  reg [63:0] words[0:WORDS - 1];
  integer sent_count = 0, reply_count = 0;
  wire [63:0] data;
  wire ready, valid, last;
  bitkiln_kernel kernel (
    clk, resetn, words[sent_count], input_valid && sent_count < WORDS, ready, data, valid, last, output_ready);
  initial $readmemh("words.hex", words);
  initial #40 resetn = 1;
  initial #9000000 $finish;
  always #5 clk = !clk;
  always @(posedge clk) if (resetn) begin
    if (input_valid && ready && sent_count < WORDS) sent_count <= sent_count + 1;
    if (!input_valid || ready) input_valid <= $random;
    output_ready <= $random;
    if (valid && output_ready) begin
      $display("word %h", data);
      if (last) $display("end of batch");
      reply_count = reply_count + last;
      if (reply_count == BATCHES) $finish;
    end
  end
endmodule
"""
batches = []


def exchange_words(request):
    """Return the reply to a batch. Each simulation replays the earlier batches, so that the kernel keeps its state."""
    batches.append(request.tolist())
    directory, words = Path(os.environ["VERILOG"]), [word for batch in batches for word in batch]
    (directory / "words.hex").write_text("".join(f"{word:x}\n" for word in words))
    (directory / "bench.v").write_text(BENCH.replace("WORDS", str(len(words))).replace("BATCHES", str(len(batches))))
    kernels = Path(__file__).parents[3] / "kernels/verilog"
    subprocess.run(["iverilog", "-y", kernels, "bench.v", "shell/top.v", "core.v"], cwd=directory, check=True)
    output = subprocess.check_output(["vvp", "a.out"], cwd=directory, text=True)
    return [int(word, 16) for word in re.findall(r"word (\w+)", output.split("end of batch")[-2])]
