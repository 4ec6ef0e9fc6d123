// Bounds on a mask's values over a whole tile, which settle most tiles without a look at each pair.
#pragma once

#include "nk/primitives/warp.cuh"

namespace nk::attention {

// Holds every value that an integer or a bool takes, and maybe more.
struct Range {
  int64_t low, high;

  static NK_DEVICE Range only(int64_t value) { return {value, value}; }

  // Exactly, by a whole warp.
  template <class Term>
  static NK_DEVICE Range over(int first, int end, Term term) {
    using Value = decltype(+term(0));
    Value low = term(min(first + lane_index(), end - 1)), high = low;
#pragma unroll 3
    for (int x = first + kWarpSize; x < end; x += kWarpSize) {
      const Value value = term(min(x + lane_index(), end - 1));
      low = ::min(low, value);
      high = ::max(high, value);
    }
    if constexpr (sizeof(Value) == 4) {
      return {__reduce_min_sync(kAllLanes, low), __reduce_max_sync(kAllLanes, high)};
    } else {
      const auto smaller = [](Value a, Value b) { return ::min(a, b); };
      return {join_lanes(low, smaller), join_lanes(high, Larger())};
    }
  }

  // Of a tensor's elements at these indices, if they are few, as in a table of blocks.
  template <class Read, class... Ranges>
  static NK_DEVICE Range of_table(Range anything, Read read, Ranges... indices) {
    const auto size = [](Range r) { return int(::min(uint64_t(r.high) - r.low, 32ull)) + 1; };
    const int64_t count = (int64_t{1} * ... * size(indices));
    if (count > kWarpSize) return anything;
    return over(0, count, [&](int entry) {
      const auto next = [&](Range r) {
        const int64_t index = r.low + entry % size(r);
        entry /= size(r);
        return index;
      };
      return read(next(indices)...);
    });
  }

  // These three are only used where they cannot overflow.
  static NK_DEVICE Range add(Range a, Range b) { return {a.low + b.low, a.high + b.high}; }
  static NK_DEVICE Range subtract(Range a, Range b) { return {a.low - b.high, a.high - b.low}; }
  static NK_DEVICE Range magnitude(Range a) {
    return {::max(::max(a.low, -a.high), int64_t{0}), ::max(-a.low, a.high)};
  }

  static NK_DEVICE Range least(Range a, Range b) {
    return {::min(a.low, b.low), ::min(a.high, b.high)};
  }
  static NK_DEVICE Range most(Range a, Range b) {
    return {::max(a.low, b.low), ::max(a.high, b.high)};
  }
  static NK_DEVICE Range opposite(Range a) { return {!a.high, !a.low}; }
  static NK_DEVICE Range less(Range a, Range b) { return {a.high < b.low, a.low < b.high}; }
  static NK_DEVICE Range equal(Range a, Range b) { return opposite(most(less(a, b), less(b, a))); }
};

}  // namespace nk::attention
