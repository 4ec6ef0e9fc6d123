// After split-KV attention: combines each row's partial results by their LSE, always in one order.
#pragma once

#include "nk/attention/common/exp_sum.cuh"
#include "nk/attention/common/split_kv_plan.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

// A warp combines a run of one row's columns at a time. A tile's runs are dealt to its partials,
// and a section's warps to those.
template <class Params, class Result>
class SplitKvCombine {
  static constexpr int kWidth = 4, kBatch = 16;  // columns for a lane, and splits in flight
  static constexpr int kRun = kWarpSize * kWidth;

  template <class Element>
  using Vector = AlignedArray<Element, kWidth>;

 public:
  static NK_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    const uint32_t blocks = gridDim.x / p.sections, section = blockIdx.x / blocks;
    const uint32_t warps = blocks * (blockDim.x / kWarpSize);
    const uint32_t warp = blockIdx.x % blocks * (blockDim.x / kWarpSize) + warp_index();
    const uint32_t runs = divide_up(p.head_dim_v, kRun);
    wait_for_previous_kernel();
    const uint32_t partials = p.partial_counts[section],
                   sharers = max(warps / max(partials, 1u), 1u);
    for (uint32_t i = warp; i < partials * sharers; i += warps) {
      const uint32_t partial = section * p.section_partials + i % partials;
      const PartialInfo place = p.partial_infos[partial];
      for (uint32_t run = place.split + i / partials * place.splits;
           run < place.queries * p.group_heads * runs; run += sharers * place.splits) {
        const int row = run / runs, column = run % runs * kRun + lane_index() * kWidth;
        combine(p, place, (partial - place.split) * p.partial_rows + row, row, column);
      }
    }
  }

 private:
  static NK_DEVICE void combine(const Params& p, const PartialInfo& place, uint32_t first, int row,
                                int column) {
    const int h = place.h + row % p.group_heads, token = place.first_token + row / p.group_heads;
    const auto offset = [&](const int64_t (&strides)[3]) {
      return place.b * strides[0] + h * strides[1] + token * strides[2];
    };
    uint32_t amax = 0;  // as integers, magnitudes keep their order and NaN comes above them all
    if (column < p.head_dim_v) {
      Vector<float> acc_o = {};
      const ExpSum total = add_up(p, place.splits, first, column, acc_o);
      const float norm = total.weight == 0 ? 0 : 1 / total.weight;
      Vector<Result> results;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float value = acc_o.values[i] * norm;
        amax = max(amax, __float_as_uint(value) & 0x7fffffff);
        results.values[i] = round_to<Result>(total.weight == 0 ? 0 : value * place.result_scale);
      }
      *reinterpret_cast<Vector<Result>*>(p.o + offset(p.o_strides) + column) = results;
      if (p.lse && column == 0) p.lse[offset(p.lse_strides)] = total.log();
    }
    if (!p.amax) return;
    amax = __reduce_max_sync(kAllLanes, amax);
    if (lane_index() == 0) atomicMax(p.amax, amax);
  }

  static NK_DEVICE ExpSum add_up(const Params& p, int splits, uint32_t first_row, int column,
                                 Vector<float>& acc_o) {
    ExpSum total = {-kInfinity, 0};
#pragma unroll 1
    for (int first = 0; first < splits; first += kBatch) {
      ExpSum lse[kBatch];
      Vector<float> vectors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t row = first_row + min(first + i, splits - 1) * p.partial_rows;
        lse[i] = p.partial_lse[row];
        vectors[i] = *reinterpret_cast<const Vector<float>*>(p.partial_o +
                                                             uint64_t{row} * p.head_dim_v + column);
      }
      float top = total.reference;
#pragma unroll
      for (const ExpSum& split : lse) top = fmaxf(top, split.reference);
      const float rescale = ExpSum{total.reference, 1}.beside(top);
      total = {top, total.weight * rescale};
#pragma unroll
      for (float& sum : acc_o.values) sum *= rescale;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = first + i < splits ? lse[i].beside(top) : 0;
        total.weight += weight;
#pragma unroll
        for (int j = 0; j < kWidth; ++j) acc_o.values[j] += weight * vectors[i].values[j];
      }
    }
    return total;
  }
};

}  // namespace nk::attention
