// After attention over split keys: joins each row's parts by their stats, always in one order.
#pragma once

#include "nk/attention/plan.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

// A tile's rows are dealt to the blocks of its slots, and then to their warps.
template <class Params, class Result>
class PartMerger {
  static constexpr int kRun = 4, kBatch = 16;  // columns for a lane, and parts in flight

  template <class Element>
  struct alignas(kRun * sizeof(Element)) Run {
    Element values[kRun];
  };

 public:
  static NK_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int warps = blockDim.x / kWarpSize;
    for (uint32_t slot = blockIdx.x; slot < p.plan->total.slots; slot += gridDim.x) {
      const PartPlace place = p.part_places[slot];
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
    const float* const stats = p.part_stats + first;
    float top = -kInfinity, total = 0;
    for (int part = lane_index(); part < place.parts; part += kWarpSize) {
      top = fmaxf(top, stats[part * p.slot_rows]);
    }
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2)
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, bit));
    if (top == -kInfinity) top = 0;

    const int h = place.h + row % p.group_heads, token = place.first_token + row / p.group_heads;
    const auto offset = [&](const int64_t (&strides)[3]) {
      return place.b * strides[0] + h * strides[1] + token * strides[2];
    };
    uint32_t amax = 0;  // as integers, magnitudes keep their order and NaN comes above them all
    for (int column = lane_index() * kRun; column < p.head_dim_v; column += kWarpSize * kRun) {
      Run<float> sums = {};
      total = add_up(p, place.parts, stats, p.parts + first * p.head_dim_v + column, top, sums);
      const float share = total == 0 ? 0 : 1 / total;
      Run<Result> results;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float value = sums.values[i] * share;
        amax = max(amax, __float_as_uint(value) & 0x7fffffff);
        results.values[i] = round_to<Result>(total == 0 ? 0 : value * place.result_scale);
      }
      *reinterpret_cast<Run<Result>*>(p.o + offset(p.o_strides) + column) = results;
    }
    amax = __reduce_max_sync(kAllLanes, amax);
    if (lane_index() > 0) return;
    if (p.stats) p.stats[offset(p.stats_strides)] = top + __logf(total);
    if (p.amax) atomicMax(p.amax, amax);
  }

  // Returns the sum of the weights.
  static NK_DEVICE float add_up(const Params& p, int parts, const float* stats, const float* values,
                                float top, Run<float>& sums) {
    float total = 0;
#pragma unroll 1
    for (int first = 0; first < parts; first += kBatch) {
      float logs[kBatch];
      Run<float> runs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t row = min(first + i, parts - 1) * p.slot_rows;
        logs[i] = stats[row];
        runs[i] = *reinterpret_cast<const Run<float>*>(values + row * p.head_dim_v);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = first + i < parts ? __expf(logs[i] - top) : 0;
        total += weight;
#pragma unroll
        for (int j = 0; j < kRun; ++j) sums.values[j] += weight * runs[i].values[j];
      }
    }
    return total;
  }
};

}  // namespace nk::attention
