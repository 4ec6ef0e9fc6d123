// After split-KV attention: combines each row's partial results.
#pragma once

#include "nk/attention/common/combine.cuh"
#include "nk/attention/common/split_kv_plan.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

// A warp takes one run of one row at a time. A tile's runs are dealt to its partials, and the
// grid's warps to those. `AreChained` says that other tiles' splits may have been chained.
template <class Params, bool AreChained>
class SplitKvCombine {
  static constexpr int kInFlight = 8;

 public:
  static NK_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    const uint32_t warps = gridDim.x * (blockDim.x / kWarpSize);
    const uint32_t warp = blockIdx.x * (blockDim.x / kWarpSize) + warp_index();
    const uint32_t runs = divide_up(p.head_dim_v, kRunColumns);
    wait_for_previous_kernel();
    const uint32_t partials = p.plan->total.partials;
    if (partials == 0) return;
    const uint32_t sharers = max(warps / partials, 1u);
    for (uint32_t i = warp; i < partials * sharers; i += warps) {
      const uint32_t partial = i % partials;
      const PartialInfo place = p.partial_infos[partial];
      for (uint32_t run = place.split + i / partials * place.splits;
           run < place.queries * p.group_heads * runs; run += sharers * place.splits) {
        const int row = run / runs, column = run % runs * kRunColumns + lane_index() * kLaneColumns;
        combine(p, place, (partial - place.split) * p.partial_rows + row, row, column);
      }
    }
  }

 private:
  static NK_DEVICE void combine(const Params& p, const PartialInfo& place, uint32_t first, int row,
                                int column) {
    const bool exists = column < p.head_dim_v;
    const float* const values = p.partial_o + uint64_t{first} * p.head_dim_v + exists * column;
    const uint32_t stride = p.partial_rows * p.head_dim_v;
    const auto lse_of = [&](uint32_t i) { return p.partial_lse[first + i * p.partial_rows]; };
    const auto share_of = [&](uint32_t i, int) {
      return *reinterpret_cast<const RunShare*>(values + i * stride);
    };
    RunShare sums[1] = {};
    const ExpSum total = AreChained
                             ? add_in_turn<kInFlight / 2>(sums[0], place.splits, lse_of, share_of)
                             : add_partials<kInFlight, true>(sums, place.splits, lse_of, share_of);

    const int h = place.h + row % p.group_heads, token = place.first_token + row / p.group_heads;
    const auto offset = [&](const int64_t (&strides)[3]) {
      return place.b * strides[0] + h * strides[1] + token * strides[2];
    };
    uint32_t amax = 0;
    if (exists)
      amax = store_share(p.o + offset(p.o_strides) + column, sums[0], total.norm(),
                         place.result_scale);
    if (p.lse && column == 0) p.lse[offset(p.lse_strides)] = total.log();
    if (p.amax) record_amax(p.amax, amax);
  }
};

}  // namespace nk::attention
