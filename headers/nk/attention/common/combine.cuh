// Adds up one row's partial results by their LSE, always in one order. A whole warp runs this.
#pragma once

#include "nk/attention/common/exp_sum.cuh"
#include "nk/primitives/global.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::attention {

// A run is so many of a row's columns, of which each lane has four neighbours.
constexpr int kLaneColumns = 4, kRunColumns = kWarpSize * kLaneColumns;
using RunShare = AlignedArray<float, kLaneColumns>;

// Each lane weighs one partial, and then all read `Batch` of them at a time. `lse_of(i)` is partial
// i's, and `share_of(i, run)` its values. Those may have been divided by its weight. The roundings
// are spelled out, so that every kernel gives the same bits.
template <int Batch, bool AreNormalised, int Runs, class LseOf, class ShareOf>
NK_DEVICE ExpSum add_partials(RunShare (&sums)[Runs], int count, LseOf lse_of, ShareOf share_of) {
  ExpSum total = {-kInfinity, 0};
#pragma unroll 1
  for (int first = 0; first < count; first += kWarpSize) {
    const int left = min(count - first, kWarpSize);
    const ExpSum own = lane_index() < left ? lse_of(first + lane_index()) : ExpSum{-kInfinity, 0};
    const float top = fmaxf(total.reference, join_lanes(own.reference, Larger()));
    const float rescale = ExpSum{total.reference, 1}.beside(top), weight = own.beside(top);
    const float factor = AreNormalised ? weight : ExpSum{own.reference, 1}.beside(top);
    total = {top, fmaf(total.weight, rescale, join_lanes(weight, Add()))};
#pragma unroll
    for (int i = 0; i < Runs * kLaneColumns; ++i) sums[i / 4].values[i % 4] *= rescale;

#pragma unroll 1
    for (int done = 0; done < left; done += Batch) {
      RunShare shares[Batch][Runs] = {};
#pragma unroll
      for (int i = 0; i < Batch * Runs; ++i) {
        const int partial = done + i / Runs;
        if (partial < left) shares[i / Runs][i % Runs] = share_of(first + partial, i % Runs);
      }
#pragma unroll
      for (int partial = 0; partial < Batch; ++partial) {
        const float its_factor = __shfl_sync(kAllLanes, factor, done + partial);
#pragma unroll
        for (int i = 0; i < Runs * kLaneColumns; ++i) {
          float& sum = sums[i / 4].values[i % 4];
          sum = fmaf(its_factor, shares[partial][i / 4].values[i % 4], sum);
        }
      }
    }
  }
  return total;
}

// The same for one run of normalised partials, as a chain adds them: one after another.
template <int Batch, class LseOf, class ShareOf>
NK_DEVICE ExpSum add_in_turn(RunShare& sums, int count, LseOf lse_of, ShareOf share_of) {
  ExpSum total = {-kInfinity, 0};
#pragma unroll 1
  for (int first = 0; first < count; first += Batch) {
    ExpSum lses[Batch];
    RunShare shares[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      lses[i] = lse_of(min(first + i, count - 1));
      shares[i] = share_of(min(first + i, count - 1), 0);
    }
#pragma unroll
    for (int i = 0; i < Batch && first + i < count; ++i) {
      const Blend blend = total.take_in(lses[i]);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j)
        sums.values[j] = blend(sums.values[j], shares[i].values[j]);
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
