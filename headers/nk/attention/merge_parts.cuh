// After attention over split keys: joins each row's parts by their stats, always in one order.
#pragma once

#include "nk/attention/exp_sum.cuh"
#include "nk/attention/plan.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

// A tile's rows are dealt to the blocks of its slots, and then to their warps.
template <class Params, class Result>
class PartMerger {
  static constexpr int kRun = 4, kBatch = 16;  // columns for a lane, and parts in flight

  template <class Element>
  using Run = AlignedRun<Element, kRun>;

 public:
  static NK_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int warps = blockDim.x / kWarpSize;
    for (uint32_t slot = blockIdx.x; slot < p.slots; slot += gridDim.x) {
      const PartPlace place = p.part_places[slot];  // on its way beside the count
      if (slot >= p.plan->total.slots) return;
      const int rows = place.queries * p.group_heads;
      for (int row = place.part + warp_index() * place.parts; row < rows;
           row += warps * place.parts) {
        merge_row(p, place, (slot - place.part) * p.slot_rows + row, row);
      }
    }
  }

 private:
  static NK_DEVICE void merge_row(const Params& p, const PartPlace& place, uint32_t first,
                                  int row) {
    ExpSum total = {};
    const int h = place.h + row % p.group_heads, token = place.first_token + row / p.group_heads;
    const auto offset = [&](const int64_t (&strides)[3]) {
      return place.b * strides[0] + h * strides[1] + token * strides[2];
    };
    uint32_t amax = 0;  // as integers, magnitudes keep their order and NaN comes above them all
    for (int column = lane_index() * kRun; column < p.head_dim_v; column += kWarpSize * kRun) {
      Run<float> sums = {};
      total = add_up(p, place.parts, first, column, sums);
      const float share = total.weight == 0 ? 0 : 1 / total.weight;
      Run<Result> results;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float value = sums.values[i] * share;
        amax = max(amax, __float_as_uint(value) & 0x7fffffff);
        results.values[i] = round_to<Result>(total.weight == 0 ? 0 : value * place.result_scale);
      }
      *reinterpret_cast<Run<Result>*>(p.o + offset(p.o_strides) + column) = results;
    }
    amax = __reduce_max_sync(kAllLanes, amax);
    if (lane_index() > 0) return;
    if (p.stats) p.stats[offset(p.stats_strides)] = total.log();
    if (p.amax) atomicMax(p.amax, amax);
  }

  static NK_DEVICE ExpSum add_up(const Params& p, int parts, uint32_t first_row, int column,
                                 Run<float>& sums) {
    ExpSum total = {-kInfinity, 0};
#pragma unroll 1
    for (int first = 0; first < parts; first += kBatch) {
      ExpSum stats[kBatch];
      Run<float> runs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t row = first_row + min(first + i, parts - 1) * p.slot_rows;
        stats[i] = p.part_stats[row];
        runs[i] = *reinterpret_cast<const Run<float>*>(p.parts + row * p.head_dim_v + column);
      }
      float top = total.reference;
#pragma unroll
      for (const ExpSum& part : stats) top = fmaxf(top, part.reference);
      const float shrink = ExpSum{total.reference, 1}.beside(top);
      total = {top, total.weight * shrink};
#pragma unroll
      for (float& sum : sums.values) sum *= shrink;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = first + i < parts ? stats[i].beside(top) : 0;
        total.weight += weight;
#pragma unroll
        for (int j = 0; j < kRun; ++j) sums.values[j] += weight * runs[i].values[j];
      }
    }
    return total;
  }
};

}  // namespace nk::attention
