// Writes o and stats straight from registers, which leaves all of shared memory to the operands.
#pragma once

#include "nk/attention/softmax.cuh"
#include "nk/attention/work.cuh"
#include "nk/primitives/global.cuh"

namespace nk::attention {

template <class Traits>
class Output {
  using Params = typename Traits::Params;
  using Result = typename Traits::Result;

 public:
  // Writes a row's stats, and returns what its sums are to be multiplied by. That is 0 for a padded
  // row, or one that saw no key.
  static NK_DEVICE float close_row(const Params& p, const Work& work, int row_in_tile,
                                   RowTotal total, float scale) {
    const int query = work.first_query + row_in_tile;
    const bool live = query < work.sequence.len_q && total.sum != 0;
    if (p.stats && query < p.seq_q && lane_index() % 4 == 0) {
      stat(p, work, query) = live ? fmaf(total.reference, scale, __logf(total.sum)) : -kInfinity;
    }
    return live ? __fdividef(1, total.sum) : 0;
  }

  // One of a thread's two rows. A share of 0 gives zeros even if the sums are NaN.
  template <class Sums>
  static NK_DEVICE void store_row(const Params& p, const Work& work, int row_in_tile, int half,
                                  const Sums& sums, float share) {
    const int query = work.first_query + row_in_tile, quad_lane = lane_index() % 4;
    const bool exists = query < p.seq_q, live = share != 0;
    const float* values = sums.values + 2 * half;
    Result* const to = row(p, work, query);
    if constexpr (sizeof(Result) == 4) {
#pragma unroll
      for (int column = 0; column < 2 * Sums::kSize; column += 8, values += 4) {
        const float2 pair = live ? float2{values[0] * share, values[1] * share} : float2{};
        if (exists && column < p.head_dim_v) {
          *reinterpret_cast<float2*>(to + column + 2 * quad_lane) = pair;
        }
      }
    } else {
#pragma unroll
      for (int column = 0; column < 2 * Sums::kSize; column += 32, values += 16) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          words[i] = live ? pack<Result>(values[4 * i] * share, values[4 * i + 1] * share) : 0;
        }
        transpose_in_quad(words);
        if (exists && column + 8 * quad_lane < p.head_dim_v) {
          store_16_bytes(to + column + 8 * quad_lane, words);
        }
      }
    }
  }

  // A whole tile that sees no key, by one warp.
  static NK_DEVICE void store_empty(const Params& p, const Work& work) {
    constexpr int kLanesPerRow = 8, kPerStore = sizeof(uint4) / sizeof(Result);
    const int end = min(work.first_query + Traits::kTileM, p.seq_q),
              part = lane_index() % kLanesPerRow;
#pragma unroll 1
    for (int query = work.first_query + lane_index() / kLanesPerRow; query < end;
         query += kWarpSize / kLanesPerRow) {
      if (p.stats && part == 0) stat(p, work, query) = -kInfinity;
      Result* const to = row(p, work, query) + part * kPerStore;
#pragma unroll
      for (int column = 0; column < Traits::kWidthV; column += kLanesPerRow * kPerStore) {
        if (column + part * kPerStore < p.head_dim_v) store_16_bytes(to + column, {});
      }
    }
  }

 private:
  static NK_DEVICE int64_t offset(const int64_t (&strides)[3], const Work& work, int query) {
    return work.sequence.b * strides[0] + work.sequence.h * strides[1] + query * strides[2];
  }

  static NK_DEVICE Result* row(const Params& p, const Work& work, int query) {
    return p.o + offset(p.o_strides, work, query);
  }

  static NK_DEVICE float& stat(const Params& p, const Work& work, int query) {
    return p.stats[offset(p.stats_strides, work, query)];
  }

  // Lane i's word j becomes lane j's word i, so that each lane holds 16 neighbouring bytes.
  static NK_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool upper = lane_index() & bit;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i & bit) continue;
        const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
        words[i] = upper ? got : words[i];
        words[i + bit] = upper ? words[i + bit] : got;
      }
    }
  }
};

}  // namespace nk::attention
