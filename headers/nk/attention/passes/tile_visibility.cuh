// How much of a tile a user's mask leaves. Where bounds do not settle that, a whole warp evaluates
// the mask, so the answer is always exact.
#pragma once

#include "nk/attention/common/work.cuh"
#include "nk/attention/passes/ranges.cuh"
#include "nk/primitives/functions.cuh"

namespace nk::attention {

template <class Traits, class Params>
NK_DEVICE void look_at_pairs(const Params& p, const Sequence& at, int first, int end, int key,
                             bool& any, bool& all) {
  constexpr int kTileN = Traits::kTileN, kRowsBetweenVotes = 8;
  constexpr int kOwnKeys = (kTileN + kWarpSize - 1) / kWarpSize;
  const auto own_key = [&](int n) { return key + min(n * kWarpSize + lane_index(), kTileN - 1); };
  typename Traits::KeyTerms of_keys[kOwnKeys];
#pragma unroll
  for (int n = 0; n < kOwnKeys; ++n) of_keys[n] = Traits::key_terms(p, at, own_key(n));
#pragma unroll 1
  for (int rows = first; rows < end && (all || !any); rows += kRowsBetweenVotes) {
#pragma unroll
    for (int row = 0; row < kRowsBetweenVotes; ++row) {
      const int i = min(rows + row, end - 1);
      const auto of_query = Traits::query_terms(p, at, i);
#pragma unroll
      for (int n = 0; n < kOwnKeys; ++n) {
        const bool visible = Traits::mask(p, at, i, own_key(n), of_query, of_keys[n]);
        any |= visible;
        all &= visible;
      }
    }
    any = __any_sync(kAllLanes, any);
    all = __all_sync(kAllLanes, all);
  }
}

// Adds the queries from `first` to `end`, on a tile of keys, to whether `any` and `all` are
// visible.
template <class Traits, class Params>
NK_DEVICE void judge_tile(const Params& p, const Sequence& at, int first, int end, int key,
                          bool& any, bool& all) {
  const Range range = Traits::mask_range(p, at, first, end, key, key + Traits::kTileN);
  any |= range.low;
  all &= range.high;
  if (range.low < range.high) look_at_pairs<Traits>(p, at, first, end, key, any, all);
}

}  // namespace nk::attention
