// The microkernel of im2col_gemm.h for any element type and any CPU. A block consists of one tile.
#pragma once

#include "register_tile.h"

namespace bk {

template <class L>
class PortableMicrokernel {
 public:
  using Input = typename L::Input0;

  BK_INLINE PortableMicrokernel(const Input* const* windows, uint8_t*) : windows_(windows) {}

  template <int>
  BK_INLINE void accumulate_tiles(const typename L::Weight* weights) {
    struct {
      const Input* const* window;
      BK_INLINE const Input* next_window() { return *window++; }
    } windows{windows_};
    accumulate_tile<L, L::kTileRows>(windows, weights, nullptr, results_);
  }

  BK_INLINE Vec<typename L::Accumulator> get_result(int, int row, int i) const { return results_[row][i / kLanes]; }

 private:
  const Input* const* windows_;
  Vec<typename L::Accumulator> results_[L::kTileRows][L::kTileVectors];
};

}  // namespace bk
