// Orders the tokens' choices by expert, with a stable counting sort. Each choice becomes a row.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/numeric.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::moe {

// Each warp has a run of the choices. One more bin, after the experts', takes the ids that name
// none. If there are several blocks, a first launch only counts what each block has in each bin.
template <class Params, int Warps, int MostExperts>
class ChoiceSort {
  static constexpr int kThreads = Warps * kWarpSize, kMostBins = MostExperts + 1;
  static constexpr int kBatch = 4, kNoChoice = -1;
  using Counts = uint32_t[Warps][kMostBins];

  struct Choice {
    uint32_t index;
    int bin;
    float weight;
  };

 public:
  static NK_DEVICE void run(const Params& p) {
    __shared__ Counts counts;
    let_next_kernel_start();
    uint32_t* const own = counts[warp_index()];
    for (int bin = lane_index(); bin <= p.experts; bin += kWarpSize) own[bin] = 0;
    __syncwarp();
    wait_for_previous_kernel();

    for_each_choice(p, [&](Choice choice) {
      if (choice.bin != kNoChoice) atomicAdd(own + choice.bin, 1);
    });
    __syncthreads();
    if (p.only_counts) {
      for (int bin = threadIdx.x; bin <= p.experts; bin += kThreads) {
        p.block_counts[blockIdx.x * (p.experts + 1) + bin] = sum_of_warps(counts, bin);
      }
      return;
    }
    find_first_rows(p, counts);
    for_each_choice(p, [&](Choice choice) {
      const uint32_t alike = __match_any_sync(kAllLanes, choice.bin);
      const int rank = __popc(alike & (1u << lane_index()) - 1);
      const bool leads = rank == 0 && choice.bin != kNoChoice;
      const uint32_t first = leads ? atomicAdd(own + choice.bin, __popc(alike)) : 0;
      const uint32_t row = __shfl_sync(kAllLanes, first, __ffs(alike) - 1) + rank;
      if (choice.bin != kNoChoice) place(p, choice, row);
    });
  }

 private:
  // The whole warp visits its run in order, 32 choices at a time.
  template <class Visitor>
  static NK_DEVICE void for_each_choice(const Params& p, Visitor visit) {
    const uint32_t start = (blockIdx.x * Warps + warp_index()) * p.run;
    const uint32_t end = min(start + p.run, p.choices);
#pragma unroll 1
    for (uint32_t first = start; first < end; first += kBatch * kWarpSize) {
      Choice batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t index = first + i * kWarpSize + lane_index();
        batch[i] = index < end ? read(p, index) : Choice{index, kNoChoice};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kWarpSize < end) visit(batch[i]);
      }
    }
  }

  static NK_DEVICE Choice read(const Params& p, uint32_t index) {
    const uint32_t token = index / p.top, place = index % p.top;
    const int64_t id_at = token * p.id_strides[0] + place * p.id_strides[1];
    const int64_t weight_at = token * p.weight_strides[0] + place * p.weight_strides[1];
    const int64_t id = p.id_bits == 64 ? static_cast<const int64_t*>(p.ids)[id_at]
                                       : static_cast<const int*>(p.ids)[id_at];
    const float weight = p.weight_bits == 32 ? static_cast<const float*>(p.weights)[weight_at]
                         : p.weights_are_bf16
                             ? to_float(static_cast<const bf16*>(p.weights)[weight_at])
                             : to_float(static_cast<const fp16*>(p.weights)[weight_at]);
    return {index, id >= 0 && id < p.experts ? static_cast<int>(id) : p.experts, weight};
  }

  static NK_DEVICE void place(const Params& p, Choice choice, int row) {
    const bool is_chosen = choice.bin < p.experts;
    p.row_of_choice[choice.index] = is_chosen ? row : -1;
    p.token_of_row[row] = is_chosen ? int(choice.index / p.top) : -1;
    p.weight_of_row[row] = is_chosen ? choice.weight : 0;
  }

  static NK_DEVICE uint32_t sum_of_warps(const Counts& counts, int bin) {
    uint32_t total = 0;
#pragma unroll
    for (int warp = 0; warp < Warps; ++warp) total += counts[warp][bin];
    return total;
  }

  // Turns each count into the row of that warp's first choice in that bin.
  static NK_DEVICE void find_first_rows(const Params& p, Counts& counts) {
    __shared__ uint32_t warp_totals[Warps];
    const int own_warp = warp_index();
    uint32_t placed = 0;  // in the bins of earlier rounds
#pragma unroll 1
    for (int first = 0; first <= p.experts; first += kThreads) {
      const int bin = first + threadIdx.x;
      uint32_t total = 0, in_earlier_blocks = 0;
      if (bin <= p.experts && gridDim.x == 1) total = sum_of_warps(counts, bin);
      if (bin <= p.experts && gridDim.x > 1) {
#pragma unroll 16
        for (uint32_t block = 0; block < gridDim.x; ++block) {
          if (block == blockIdx.x) in_earlier_blocks = total;
          total += p.block_counts[block * (p.experts + 1) + bin];
        }
      }
      const uint32_t within_warp = scan_lanes(total, Add());
      if (lane_index() == kWarpSize - 1) warp_totals[own_warp] = within_warp;
      __syncthreads();
      uint32_t end = within_warp;
#pragma unroll
      for (int warp = 0; warp < Warps; ++warp) {
        if (warp == own_warp) end += placed;
        placed += warp_totals[warp];
      }
      if (bin < p.experts && blockIdx.x == 0) p.offsets[bin] = end;
      if (bin <= p.experts) {
        uint32_t row = end - total + in_earlier_blocks;
#pragma unroll
        for (int warp = 0; warp < Warps; ++warp) {
          const uint32_t count = counts[warp][bin];
          counts[warp][bin] = row;
          row += count;
        }
      }
      __syncthreads();
    }
  }
};

}  // namespace nk::moe
