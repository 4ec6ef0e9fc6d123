// Before the passes of attention's gradient: writes each query's stats, and clears the counters.
#pragma once

#include "nk/attention/backward/common/row_stats.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/global.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/mma.cuh"

namespace nk::attention::backward {

// A block takes kPaddedQueries of one head, a warp 16 of those, and a quad of lanes two.
template <class Traits>
class Preprocess {
  using Params = typename Traits::Params;
  using Element = typename Traits::Element;
  using Stats = RowPair<Traits>;
  enum Tensor { kDo, kO, kQ, kK };
  static constexpr int kPerUnit = sizeof(uint4) / sizeof(Element);
  static constexpr float kHugeLse = 0x1p14f;  // rounding a smaller one moves P by under 0.1%

 public:
  static constexpr int kThreads = kPaddedQueries / kWarpRows * kWarpSize;

  static NK_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      for (uint32_t* const claimed : p.claims) {
        if (claimed) *claimed = 0;
      }
    }
    const uint32_t tiles = p.padded_rows / kPaddedQueries;
    for (uint32_t index = blockIdx.x; index < tiles * p.heads; index += gridDim.x) {
      int query;
      const Segment at = Segments<Traits>::holding(p, kQueries, kPaddedQueries, index % tiles,
                                                   index / tiles, query);
      if (query >= at.room[kQueries]) continue;
      query += warp_index() * kWarpRows;
      write_stats(p, at, query);
      if constexpr (Traits::kFusesDq) prepare_dq(p, at, query);
    }
  }

 private:
  static NK_DEVICE const Element* row_of(const Params& p, Tensor which, const Segment& at,
                                         int row) {
    const int64_t* const strides = p.row_strides + 3 * which;
    const int h = which == kK ? at.sequence.h / p.heads_per_k : at.sequence.h;
    return p.rows[which] + at.entry * strides[0] + h * strides[1] +
           (at.first[which == kK ? kKeys : kQueries] + row) * strides[2];
  }

  static NK_DEVICE float read(const float* stats, const int64_t (&strides)[3], const Segment& at,
                              int query) {
    return stats[at.entry * strides[0] + at.sequence.h * strides[1] +
                 (at.first[kQueries] + query) * strides[2]];
  }

  static NK_DEVICE void write_stats(const Params& p, const Segment& at, int first) {
    const int row = lane_index() / 4;
    const bool holds_diagonal = lane_index() % 4 == row / 2;
    float lses[2], dlses[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first + row + 8 * half;
      const bool is_live = holds_diagonal && query < at.sequence.len_q;
      lses[half] = is_live ? read(p.lse, p.lse_strides, at, query) : -kInfinity;
      dlses[half] = is_live && p.dlse ? read(p.dlse, p.dlse_strides, at, query) : 0;
    }

    // The diagonal of dO @ O.T. By MMA, it rounds as dP does, so with one key dS is exactly 0.
    Accumulator<kWarpRows> products = {};
    uint32_t used[2] = {};  // whether any of dO is not 0
#pragma unroll 4
    for (int d = 0; d < Traits::kHeadDimV; d += 16) {
      uint2 of_do[2] = {}, of_o[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = first + products.row(2 * half), column = d + lane_index() % 4 * 4;
        if (query >= at.sequence.len_q || column >= p.head_dims[kValues]) continue;
        of_do[half] = load_8_bytes(row_of(p, kDo, at, query) + column);
        of_o[half] = load_8_bytes(row_of(p, kO, at, query) + column);
        used[half] |= (of_do[half].x | of_do[half].y) & 0x7fff7fff;
      }
      warp_mma<typename Traits::Atom>(products.values,
                                      {of_do[0].x, of_do[1].x, of_do[0].y, of_do[1].y},
                                      {of_o[0].x, of_o[0].y, of_o[1].x, of_o[1].y});
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first + row + 8 * half;
      const float lse = lses[half], dlse = dlses[half];
      float delta = (row % 2 ? products[6 * half + 1] : products[6 * half]) - dlse;
      if constexpr (Traits::kHasDropout) delta *= p.keep_share;

      const auto write = [&](int which, float value) {
        Stats* const pair = row_pairs<Traits>(p, at, at.sequence.h, query);
        if (holds_diagonal) (&pair->stats[which].x)[query % 2] = value;
      };
      const bool sees_none = lse == -kInfinity;
      write(Stats::kLse, sees_none ? kInfinity : Traits::kHasScore ? lse : lse * kLog2E);
      write(Stats::kDelta, sees_none ? 0 : delta);
      if constexpr (Traits::kHasExcess) {
        const bool matters = join_lanes<4>(used[half], Larger()) || dlse != 0;
        write(Stats::kExcess,
              find_excesses(p, at, query, lse, matters && !sees_none && fabsf(lse) > kHugeLse));
      }
    }
  }

  // Where a row's bias is all finfo.min, its LSE is just that, and every key would get a P of 1. So
  // the warp sums such a row's P again. That is slow, but those rows seldom have a gradient.
  static NK_DEVICE float find_excesses(const Params& p, const Segment& at, int query, float lse,
                                       bool is_wanted) {
    float excess = 0;
    for (uint32_t lanes = __ballot_sync(kAllLanes, is_wanted); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const float sum =
          sum_row(p, at, __shfl_sync(kAllLanes, query, lane), __shfl_sync(kAllLanes, lse, lane));
      // A sum under 1 is of a part of the keys, whose stats were merged with others.
      if (lane == lane_index() && sum > 1) excess = log2f(sum);
    }
    return excess;
  }

  static NK_DEVICE float sum_row(const Params& p, const Segment& segment, int i, float lse) {
    using Unit = AlignedArray<Element, kPerUnit>;
    const Sequence& at = segment.sequence;
    const KeyRange keys = keys_seen<Traits>(p, at, i, 1);
    float sum = 0;
#pragma unroll 1
    for (int j = keys.first + lane_index(); j < keys.end; j += kWarpSize) {
      if (!Traits::mask(p, at, i, j, Traits::query_terms(p, at, i), Traits::key_terms(p, at, j)))
        continue;
      float product = 0;
#pragma unroll 2
      for (int d = 0; d < p.head_dims[kScores]; d += kPerUnit) {
        const Unit q = *reinterpret_cast<const Unit*>(row_of(p, kQ, segment, i) + d);
        const Unit k = *reinterpret_cast<const Unit*>(row_of(p, kK, segment, j) + d);
#pragma unroll
        for (int n = 0; n < kPerUnit; ++n)
          product = fmaf(to_float(q.values[n]), to_float(k.values[n]), product);
      }
      sum += fast_exp2((Traits::score_and_slope(p, at, i, j, product * p.scale).x - lse) * kLog2E);
    }
    return join_lanes(sum, Add());
  }

  // A pass over keys never comes to a tile of queries that sees none, so its dQ is written here.
  static NK_DEVICE void prepare_dq(const Params& p, const Segment& at, int first) {
    constexpr int kTileM = Traits::kTileM;
    const int h = at.sequence.h, query = first / kTileM * kTileM;
    const uint32_t tile = padded_row<Traits>(p, at, query) / kTileM;
    if (first == query && lane_index() == 0)
      p.dq_counters[uint64_t(h) * (p.padded_rows / kTileM) + tile] = 0;
    if constexpr (Traits::kBlockSparse) {
      if (listed_visits<Traits>(p, tile, h)[-1] > 0) return;
    } else {
      if (!keys_seen<Traits>(p, at.sequence, query, kTileM).empty()) return;
    }
    const int end = min(first + kWarpRows, at.room[kQueries]);
    for (int row = first + lane_index() / 8; row < end; row += kWarpSize / 8) {
      for (int d = lane_index() % 8 * kPerUnit; d < p.head_dims[kScores]; d += 8 * kPerUnit) {
        store_16_bytes(gradient_row<Element>(p, kDq, at, h, row) + d, {});
      }
    }
  }
};

}  // namespace nk::attention::backward
