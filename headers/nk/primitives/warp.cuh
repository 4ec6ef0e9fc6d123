// Joins the values of a warp's lanes. The whole warp takes part.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk {

struct Add {
  template <class Number>
  NK_DEVICE Number operator()(Number a, Number b) const {
    return a + b;
  }
};

struct Larger {
  template <class Number>
  NK_DEVICE Number operator()(Number a, Number b) const {
    return max(a, b);
  }
};

// Each of `Lanes` neighbours gets the join of all their values.
template <int Lanes = kWarpSize, class Value, class Join>
NK_DEVICE Value join_lanes(Value value, Join join) {
#pragma unroll
  for (int bit = 1; bit < Lanes; bit *= 2) {
    value = join(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

// Each lane gets the join of its own value and all those below it.
template <class Value, class Join>
NK_DEVICE Value scan_lanes(Value value, Join join) {
#pragma unroll
  for (int reach = 1; reach < kWarpSize; reach *= 2) {
    const Value below = __shfl_up_sync(kAllLanes, value, reach);
    if (lane_index() >= reach) value = join(value, below);
  }
  return value;
}

template <class Value>
NK_DEVICE Value from_lane_below(Value value, Value for_first_lane) {
  const Value below = __shfl_up_sync(kAllLanes, value, 1);
  return lane_index() ? below : for_first_lane;
}

// A whole struct, word by word.
template <class Value>
NK_DEVICE Value from_lane(Value value, int lane) {
  auto words = words_of(value);
#pragma unroll
  for (uint32_t& word : words.values) word = __shfl_sync(kAllLanes, word, lane);
  return __builtin_bit_cast(Value, words);
}

// Takes the next number from a counter.
NK_DEVICE uint32_t claim(uint32_t* counter) {
  return uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0);
}

// The first index below `end` at which a condition holds, or else `end`. Once it holds, it holds
// from there on. Each round tries 32 places.
template <class Condition>
NK_DEVICE uint32_t first_where(uint32_t end, Condition holds) {
  uint32_t first = 0;
  while (first < end) {
    const uint32_t stride = divide_up(end - first, kWarpSize);
    const uint32_t tried = first + (lane_index() + 1) * stride - 1;
    first += stride * __popc(__ballot_sync(kAllLanes, tried < end && !holds(tried)));
    end = min(end, first + stride - 1);
  }
  return first;
}

}  // namespace nk
