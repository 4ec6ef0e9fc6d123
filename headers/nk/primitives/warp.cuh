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

}  // namespace nk
