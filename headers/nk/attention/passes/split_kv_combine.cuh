// After split-KV attention: combines each row's partial results by their LSE, always in one order.
#pragma once

#include "nk/attention/common/exp_sum.cuh"
#include "nk/attention/common/split_kv_plan.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

// A tile's rows are dealt to the blocks of its splits, and then to their warps.
template <class Params, class Result>
class SplitKvCombine {
  static constexpr int kWidth = 4, kBatch = 16;  // columns for a lane, and splits in flight

  template <class Element>
  using Vector = AlignedArray<Element, kWidth>;

 public:
  static NK_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int warps = blockDim.x / kWarpSize;
    for (uint32_t partial = blockIdx.x; partial < p.max_partials; partial += gridDim.x) {
      const PartialInfo place = p.partial_infos[partial];  // on its way beside the count
      if (partial >= p.plan->total.partials) return;
      const int rows = place.queries * p.group_heads;
      for (int row = place.split + warp_index() * place.splits; row < rows;
           row += warps * place.splits) {
        combine_row(p, place, (partial - place.split) * p.partial_rows + row, row);
      }
    }
  }

 private:
  static NK_DEVICE void combine_row(const Params& p, const PartialInfo& place, uint32_t first,
                                    int row) {
    ExpSum total = {};
    const int h = place.h + row % p.group_heads, token = place.first_token + row / p.group_heads;
    const auto offset = [&](const int64_t (&strides)[3]) {
      return place.b * strides[0] + h * strides[1] + token * strides[2];
    };
    uint32_t amax = 0;  // as integers, magnitudes keep their order and NaN comes above them all
    for (int column = lane_index() * kWidth; column < p.head_dim_v; column += kWarpSize * kWidth) {
      Vector<float> acc_o = {};
      total = add_up(p, place.splits, first, column, acc_o);
      const float norm = total.weight == 0 ? 0 : 1 / total.weight;
      Vector<Result> results;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float value = acc_o.values[i] * norm;
        amax = max(amax, __float_as_uint(value) & 0x7fffffff);
        results.values[i] = round_to<Result>(total.weight == 0 ? 0 : value * place.result_scale);
      }
      *reinterpret_cast<Vector<Result>*>(p.o + offset(p.o_strides) + column) = results;
    }
    amax = __reduce_max_sync(kAllLanes, amax);
    if (lane_index() > 0) return;
    if (p.lse) p.lse[offset(p.lse_strides)] = total.log();
    if (p.amax) atomicMax(p.amax, amax);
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
        vectors[i] =
            *reinterpret_cast<const Vector<float>*>(p.partial_o + row * p.head_dim_v + column);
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
