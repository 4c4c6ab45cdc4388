// The Lookup activation: a per-channel table over the entire input range. If Shift > 0, the table has one entry per
// 2^Shift inputs, and is interpolated linearly.
#pragma once

#include "vector.h"

namespace bk {

template <class Y, class Entry, int64_t InputMin, int EntryCount, int Shift, class V, class Constants>
BK_INLINE Vec<Y> apply_lookup(V x, Constants constants, size_t table_offset) {
#ifdef __AVX512VBMI__
  if constexpr (Constants::kPeriod == 1 && Shift == 0 && sizeof(Entry) == 1 && EntryCount <= 256) {
    const auto position = Vec<int32_t>(x - int32_t(InputMin));
    const auto lookup_half = [&](int start) {  // each lane's low byte indexes 128 entries
      const int32_t* entries = get_pointer<int32_t>(constants.data, table_offset + start);
      Vec<int32_t> selected = position;
      asm("vpermi2b %2, %1, %0" : "+v"(selected) : "v"(load(entries)), "v"(load(entries + kLanes)));
      return selected;
    };
    return convert<Y>(
        convert<Entry>(EntryCount > 128 ? (position >= 128 ? lookup_half(128) : lookup_half(0)) : lookup_half(0)));
  }
#elif defined(__AVX2__) && BK_LANES > 1
  if constexpr (Constants::kPeriod == 1 && Shift == 0 && sizeof(Entry) == 1 && EntryCount <= 64) {
    const auto position = Vec<int32_t>(x - int32_t(InputMin));
    Vec<int32_t> selected{};
    BK_UNROLL for (int start = 0; start < EntryCount; start += 16) {  // each lane's low byte indexes 16 entries
      const int32_t* words = get_pointer<int32_t>(constants.data, table_offset + start);
      Vec<int32_t> entries;
      BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) entries[lane] = words[lane % 4];
      asm("vpshufb %2, %1, %0" : "=v"(entries) : "v"(entries), "v"(position));
      selected = start == 0 ? entries : position >= start ? entries : selected;
    }
    return convert<Y>(convert<Entry>(selected));
  }
#endif
  Vec<Y> y{};
  BK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    const uint64_t position = x[lane] - InputMin;
    // The index is clamped because an unused lane may hold any value.
    const size_t index = min<uint64_t>(position >> Shift, EntryCount - (Shift > 0 ? 2 : 1));
    const Entry* entry =
        get_pointer<Entry>(constants.data, table_offset) + constants.get_channel(lane) * EntryCount + index;
    y[lane] = interpolate_table<Shift>(entry, position);
  }
  return y;
}

}  // namespace bk
