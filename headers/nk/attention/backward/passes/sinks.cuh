// The gradient of each head's sink, in each sequence. A sink is a key whose dP is 0.
#pragma once

#include "nk/attention/backward/common/row_stats.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention::backward {

// A block is one warp.
template <class Traits>
NK_DEVICE void sum_sinks(const typename Traits::Params& p) {
  using Stats = RowPair<Traits>;
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (uint32_t index = blockIdx.x; index < p.batch * p.heads; index += gridDim.x) {
    const uint32_t b = index / p.heads, h = index % p.heads;
    const Segment at = Segments<Traits>::read(p, Segments<Traits>::of_sequence(b), h);
    const float sink = Traits::sink(p, at.sequence);
    const auto weight = [&](float lse) {
      return fast_exp2(Traits::kHasScore ? (sink - lse) * kLog2E : fmaf(sink, kLog2E, -lse));
    };
    float sum = 0;
#pragma unroll 4
    for (int query = 2 * lane_index(); query < at.sequence.len_q; query += 2 * kWarpSize) {
      const Stats pair = *row_pairs<Traits>(p, at, h, query);
      const float2 lse = pair.stats[Stats::kLse], delta = pair.stats[Stats::kDelta];
      sum -= weight(lse.x) * delta.x + weight(lse.y) * delta.y;
    }
    sum = join_lanes(sum, Add());
    if constexpr (Traits::kHasDropout) sum /= p.keep_share;
    if (lane_index() == 0) p.sums[b * p.sums_strides[0] + h * p.sums_strides[1]] = sum;
  }
}

}  // namespace nk::attention::backward
