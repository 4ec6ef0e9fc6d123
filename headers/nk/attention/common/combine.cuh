// Adds up one row's partial results by their LSE, always in one order. A whole warp runs this.
#pragma once

#include "nk/attention/common/exp_sum.cuh"
#include "nk/primitives/global.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::attention {

// A run is so many of a row's columns, of which each lane has four neighbours.
constexpr int kLaneColumns = 4, kRunColumns = kWarpSize * kLaneColumns;
using RunShare = AlignedArray<float, kLaneColumns>;

// Reads `Batch` partials at a time. `lse_of(i)` is partial i's, and `share_of(i, run)` its values.
template <int Batch, bool AreNormalised, int Runs, class LseOf, class ShareOf>
NK_DEVICE ExpSum add_partials(RunShare (&sums)[Runs], int count, LseOf lse_of, ShareOf share_of) {
  ExpSum total = {-kInfinity, 0};
#pragma unroll 1
  for (int first = 0; first < count; first += Batch) {
    ExpSum lses[Batch];
    RunShare shares[Batch][Runs];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      // Adding a negative zero changes no bit.
      const bool exists = first + i < count;
      lses[i] = exists ? lse_of(first + i) : ExpSum{-kInfinity, 0};
#pragma unroll
      for (int run = 0; run < Runs; ++run)
        shares[i][run] = exists ? share_of(first + i, run) : RunShare{-0.f, -0.f, -0.f, -0.f};
    }
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const Blend blend = total.take_in<AreNormalised>(lses[i]);
#pragma unroll
      for (int j = 0; j < Runs * kLaneColumns; ++j) {
        float& sum = sums[j / kLaneColumns].values[j % kLaneColumns];
        sum = blend(sum, shares[i][j / kLaneColumns].values[j % kLaneColumns]);
      }
    }
  }
  return total;
}

// Returns the largest magnitude before `scale`, as an integer: those keep their order, and NaN
// comes above them all.
template <class Result>
NK_DEVICE uint32_t store_share(Result* to, const RunShare& sums, float norm, float scale) {
  AlignedArray<Result, kLaneColumns> results;
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    const float value = normalise(sums.values[i], norm);
    amax = max(amax, __float_as_uint(fabsf(value)));
    results.values[i] = round_to<Result>(norm == 0 ? 0 : value * scale);
  }
  store_vector(to, results);
  return amax;
}

NK_DEVICE void record_amax(uint32_t* amax, uint32_t own) {
  own = __reduce_max_sync(kAllLanes, own);
  if (lane_index() == 0) atomicMax(amax, own);
}

}  // namespace nk::attention
