// Rearrange: copies elements with nested strided loops, for pad, slice, concat, transpose and resize.
#pragma once

#include "vector.h"

namespace bk {

template <ptrdiff_t Count, ptrdiff_t SourceStride, ptrdiff_t DestinationStride>
struct Loop {};

template <class Source, class Destination>
BK_INLINE void copy_elements(const Source* source, Destination* destination) {
  *destination = *source;
}

template <class Source, class Destination, ptrdiff_t Count, ptrdiff_t SourceStride, ptrdiff_t DestinationStride,
          class... Inner>
BK_INLINE void copy_elements(const Source* __restrict source, Destination* __restrict destination,
                             Loop<Count, SourceStride, DestinationStride>, Inner... inner) {
  if constexpr (sizeof...(Inner) > 0) {
    for (ptrdiff_t i = 0; i < Count; ++i) {
      copy_elements(source + i * SourceStride, destination + i * DestinationStride, inner...);
    }
  } else if constexpr (DestinationStride == 1) {
    const auto gather_vector = [&](ptrdiff_t i, int valid_lanes) {
      if constexpr (SourceStride == 1) return convert<Destination>(load(source + i));
      if constexpr (SourceStride == 0) return splat<Destination>(*source);
      Vec<Destination> v{};
      BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        v[lane] = lane < valid_lanes ? source[(i + lane) * SourceStride] : Destination{};
      }
      return v;
    };
    constexpr ptrdiff_t kVectorizedLength = Count / kLanes * kLanes;
    for (ptrdiff_t i = 0; i != kVectorizedLength; i += kLanes) store<kLanes>(destination + i, gather_vector(i, kLanes));
    if constexpr (kVectorizedLength != Count) {
      store<Count - kVectorizedLength>(destination + kVectorizedLength,
                                       gather_vector(kVectorizedLength, Count - kVectorizedLength));
    }
  } else {
    for (ptrdiff_t i = 0; i < Count; ++i) destination[i * DestinationStride] = source[i * SourceStride];
  }
}

// Runs Loops once for each of the StartCount (source, destination) offset pairs at StartsOffset in the layer's data.
template <int InputIndex, class Source, size_t InputSize, size_t StartsOffset, int StartCount, class... Loops>
struct StridedCopy {
  template <class Destination>
  static BK_INLINE void copy_sample(const void* const* inputs, size_t sample, Destination* destination,
                                    const uint8_t* data) {
    const Source* source = static_cast<const Source*>(inputs[InputIndex]) + sample * InputSize;
    const int32_t* starts = get_pointer<int32_t>(data, StartsOffset);
    for (int pair = 0; pair < StartCount; ++pair) {
      copy_elements(source + starts[2 * pair], destination + starts[2 * pair + 1], Loops{}...);
    }
  }
};

template <class... Copies>
struct CopySequence {
  template <class Destination>
  static BK_INLINE void copy_sample(const void* const* inputs, size_t sample, Destination* destination,
                                    const uint8_t* data) {
    const int evaluation_order[] = {(Copies::copy_sample(inputs, sample, destination, data), 0)...};
    (void)evaluation_order;
  }
};

template <class L>
BK_INLINE int run_rearrange(const void* const* inputs, void* output, const uint8_t* data, uint8_t*, int sample_count) {
  using Output = typename L::Output;
  for (size_t sample = 0; sample < size_t(sample_count); ++sample) {
    Output* destination = static_cast<Output*>(output) + sample * L::kOutputSize;
    if constexpr (L::kPadValueCount > 0) {
      copy_elements(get_pointer<Output>(data, L::kPadValueOffset), destination,
                    Loop<L::kOutputSize, (L::kPadValueCount > 1 ? 1 : 0), 1>{});
    }
    L::Copies::copy_sample(inputs, sample, destination, data);
  }
  return 0;
}

}  // namespace bk
