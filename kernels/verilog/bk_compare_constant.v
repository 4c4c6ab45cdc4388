// Computes x >= BOUND in two's complement. As gates, it needs a third of the LUTs of a carry chain.
module bk_compare_constant #(
    parameter BITS = 2,
    parameter [BITS-1:0] BOUND = 0
) (
    input  [BITS-1:0] x,
    output            y
);
  function is_at_least(input [BITS-1:0] value);
    integer i;
    begin
      is_at_least = 1'b1;
      for (i = 0; i < BITS - 1; i = i + 1) is_at_least = BOUND[i] ? value[i] && is_at_least : value[i] || is_at_least;
      is_at_least = BOUND[BITS-1] ? !value[BITS-1] || is_at_least : !value[BITS-1] && is_at_least;
    end
  endfunction

  assign y = is_at_least(x);
endmodule
