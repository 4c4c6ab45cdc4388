// SIMD vectors of BK_LANES elements. With one lane, as on most microcontrollers, they compile to scalar code.
//
// In all kernels the template parameter L is the generated struct with a layer's types and constants. A constant named
// k...Offset is a byte offset into the layer's `data` or `scratch`. A kernel returns 1 if it saturated, else 0.
//
// Kernels write exactly their outputs. With several lanes they may read up to 16 * kLanes bytes past the end of an
// input, and write as far past the end of their scratch memory. Lanes past the end hold arbitrary, unused values.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "arithmetic.h"

#define BK_INLINE_LAMBDA __attribute__((always_inline))
#ifndef BK_KERNEL
#define BK_KERNEL extern "C"
#endif

namespace bk {

constexpr int kLanes = BK_LANES;

// A compile-time integer that a generic lambda can use as a template argument.
template <int N>
struct IntConstant {
  constexpr int operator()() const { return N; }
};

// Calls function(start, IntConstant<lane count>) for each full or partial vector of Count elements.
template <int Count, class F>
BK_INLINE void for_each_vector(F function) {
  BK_UNROLL for (int i = 0; i < Count / kLanes * kLanes; i += kLanes) function(i, IntConstant<kLanes>{});
  if constexpr (Count % kLanes != 0) function(Count / kLanes * kLanes, IntConstant<Count % kLanes>{});
}

template <class T, int N>
struct VectorType {
  typedef T type __attribute__((vector_size(sizeof(T) * N)));
};

template <class T, int N = kLanes>
using Vec = typename VectorType<T, N>::type;

template <class T, int N = kLanes>
BK_INLINE Vec<T, N> load(const T* source) {
  Vec<T, N> v;
  __builtin_memcpy(&v, source, sizeof v);
  return v;
}

// Stores the first Count lanes of v.
template <int Count, class T, class V>
BK_INLINE void store(T* destination, const V& v) {
  __builtin_memcpy(destination, &v, Count * sizeof(T));
}

template <class T, int N = kLanes>
BK_INLINE Vec<T, N> splat(T value) {
  return value - Vec<T, N>{};
}

template <class To, int N = kLanes, class V>
BK_INLINE Vec<To, N> convert(const V& v) {
  if constexpr (N == 1) {  // clang fails on some conversions of single-lane vectors
    return Vec<To, 1>{To(v[0])};
  } else {
#if defined(__clang__) || __GNUC__ >= 9
    return __builtin_convertvector(v, Vec<To, N>);
#else
    Vec<To, N> converted{};
    for (int lane = 0; lane < N; ++lane) converted[lane] = To(v[lane]);
    return converted;
#endif
  }
}

BK_INLINE Vec<int32_t> gather(const int32_t* table, Vec<int32_t> indices) {
  Vec<int32_t> v{};
#if defined(__ARM_FEATURE_MVE) && BK_LANES == 4
  asm("vldrw.u32 %q0, [%1, %q2, uxtw #2]" : "=&w"(v) : "r"(table), "w"(indices));
#elif defined(__AVX512F__) && BK_LANES == 16
  uint16_t lane_mask = 0xFFFF;
  asm("vpgatherdd (%2,%3,4), %0%{%1%}" : "+&v"(v), "+Yk"(lane_mask) : "r"(table), "v"(indices));
#else
  BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) v[lane] = table[indices[lane]];
#endif
  return v;
}

template <class T>
BK_INLINE const T* get_pointer(const uint8_t* data, size_t offset) {
  return reinterpret_cast<const T*>(data + offset);
}

// A cursor into a layer's per-channel constants. Each row is extended cyclically, so that a vector load can start at
// any channel.
template <int Period>
struct ChannelConstants {
  static constexpr int kPeriod = Period, kRowLength = (Period + 2 * kLanes - 2) / kLanes * kLanes;
  const uint8_t* data;
  int first_channel;  // the channel of lane 0

  template <class T>
  BK_INLINE Vec<T> load_row(size_t offset, int index = 0) const {
    return load(get_pointer<T>(data, offset) + index * kRowLength + (Period > 1 ? first_channel : 0));
  }

  template <class T>
  BK_INLINE Vec<T> load_scalar(size_t offset) const {
    return splat(*get_pointer<T>(data, offset));
  }

  BK_INLINE int get_channel(int lane) const { return unsigned(first_channel + lane) % Period; }

  BK_INLINE void advance(int element_count) {
    first_channel += element_count % Period;
    if (first_channel >= Period) first_channel -= Period;
  }
};

}  // namespace bk
