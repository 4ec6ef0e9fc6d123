// Writes the results straight from registers, which leaves all of shared memory to the operands.
#pragma once

#include "nk/attention/rows.cuh"
#include "nk/attention/softmax.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/global.cuh"

namespace nk::attention {

// A part of a split tile goes to its slot instead, in fp32, as a result of its own with stats.
template <class Traits>
class Output {
  using Params = typename Traits::Params;
  using Result = typename Traits::Result;

 public:
  // Writes the stats of a thread's two rows, and gives what their sums are to be multiplied by.
  // That is 0 for a padded row, or one that saw no key. `first_row` is the warp's, within the tile.
  template <class Softmax>
  static NK_DEVICE void close_rows(const Params& p, const Work& work, int first_row,
                                   const Softmax& softmax, float scale, float (&shares)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const ExpSum of_keys = softmax.total(half, scale);
      const Row row = own_row(p, work, first_row, half);
      const bool live = row.query < work.sequence.len_q && of_keys.weight != 0;
      ExpSum total = live ? of_keys : ExpSum{-kInfinity, 0};
      float kept = (Traits::kHasScales ? work.scales.of_values : 1) / Softmax::kUnit;
      if constexpr (Traits::kHasSinks) kept *= add_sink(total, sink(p, work, row));
      if (exists(p, work, row) && lane_index() % 4 == 0) store_stat(p, work, row, total);
      shares[half] = live ? __fdividef(kept, total.weight) : 0;
    }
  }

  // A share of 0 gives zeros even if the sums are NaN.
  template <class Sums>
  static NK_DEVICE void store(const Params& p, const Work work, int first_row, const Sums& sums,
                              const float (&shares)[2]) {
    if constexpr (Traits::kIsPlanned) {
      if (work.slot != Work::kWhole) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Row row = own_row(p, work, first_row, half);
          store_row(p, p.parts + row_in_slots(p, work, row) * p.head_dim_v, exists(p, work, row),
                    sums.values + 2 * half, shares[half] != 0, shares[half]);
        }
        return;
      }
    }
    if (p.amax) record_amax(p.amax, sums, shares);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = Traits::kHasScales ? shares[half] * work.scales.of_result : shares[half];
      const Row row = own_row(p, work, first_row, half);
      store_row(p, p.o + offset(p.o_strides, work, row), exists(p, work, row),
                sums.values + 2 * half, shares[half] != 0, share);
    }
  }

  // A whole tile that sees no key, by one warp.
  static NK_DEVICE void store_empty(const Params& p, const Work& work) {
    constexpr int kLanesPerRow = 8, kPerStore = sizeof(uint4) / sizeof(Result);
    const int part = lane_index() % kLanesPerRow;
    if (work.first_query >= Rows<Traits>::end_query(p, work)) return;
#pragma unroll 1
    for (int i = lane_index() / kLanesPerRow; i < Traits::kTileM; i += kWarpSize / kLanesPerRow) {
      const Row row = Rows<Traits>::locate(p, work, i);
      if (!exists(p, work, row)) continue;
      if (p.stats && part == 0) p.stats[offset(p.stats_strides, work, row)] = sink(p, work, row);
      Result* const to = p.o + offset(p.o_strides, work, row) + part * kPerStore;
#pragma unroll
      for (int column = 0; column < Traits::kWidthV; column += kLanesPerRow * kPerStore) {
        if (column + part * kPerStore < p.head_dim_v) store_16_bytes(to + column, {});
      }
    }
  }

 private:
  static NK_DEVICE Row own_row(const Params& p, const Work& work, int first_row, int half) {
    return Rows<Traits>::locate(p, work, first_row + lane_index() / 4 + half * 8);
  }

  static NK_DEVICE bool exists(const Params& p, const Work& work, Row row) {
    return row.query < Rows<Traits>::end_query(p, work);
  }

  // It counts as a key of the first part.
  static NK_DEVICE float sink(const Params& p, const Work& work, Row row) {
    if (row.query >= work.sequence.len_q || (Traits::kIsPlanned && work.part > 0))
      return -kInfinity;
    return Traits::sink(p, Rows<Traits>::sequence(work, row));
  }

  static NK_DEVICE void store_stat(const Params& p, const Work& work, Row row, ExpSum total) {
    if constexpr (Traits::kIsPlanned) {
      if (work.slot != Work::kWhole) {
        p.part_stats[row_in_slots(p, work, row)] = total;
        return;
      }
    }
    if (p.stats) p.stats[offset(p.stats_strides, work, row)] = total.log();
  }

  // Returns the factor by which the keys' weights shrink.
  static NK_DEVICE float add_sink(ExpSum& total, float sink) {
    const float top = fmaxf(total.reference, sink);
    const float shrink = ExpSum{total.reference, 1}.beside(top);
    total = {top, total.weight * shrink + ExpSum{sink, 1}.beside(top)};
    return shrink;
  }

  // As integers, magnitudes keep their order and NaN comes above them all.
  template <class Sums>
  static NK_DEVICE void record_amax(uint32_t* amax, const Sums& sums, const float (&shares)[2]) {
    float tops[2] = {};
#pragma unroll
    for (int i = 0; i < Sums::kSize; ++i)
      tops[Sums::half(i)] = maximum(tops[Sums::half(i)], fabsf(sums[i]));
    uint32_t top = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (shares[half] != 0) top = max(top, __float_as_uint(tops[half] * fabsf(shares[half])));
    }
    top = __reduce_max_sync(kAllLanes, top);
    if (lane_index() == 0) atomicMax(amax, top);
  }

  // `values` starts at the row's first in an Accumulator.
  template <class To>
  static NK_DEVICE void store_row(const Params& p, To* to, bool exists, const float* values,
                                  bool live, float share) {
    const int quad_lane = lane_index() % 4;
    if constexpr (sizeof(To) == 4) {
#pragma unroll
      for (int column = 0; column < Traits::kWidthV; column += 8, values += 4) {
        const float2 pair = live ? float2{values[0] * share, values[1] * share} : float2{};
        if (exists && column < p.head_dim_v) {
          *reinterpret_cast<float2*>(to + column + 2 * quad_lane) = pair;
        }
      }
    } else {
#pragma unroll
      for (int column = 0; column < Traits::kWidthV; column += 32, values += 16) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[i] = live ? pack<To>(values[4 * i] * share, values[4 * i + 1] * share) : 0;
        }
        transpose_in_quad(pairs);
        if (!exists || column + 8 * quad_lane >= p.head_dim_v) continue;
        if constexpr (sizeof(To) == 2) {
          store_16_bytes(to + column + 8 * quad_lane, pairs);
        } else {
          *reinterpret_cast<uint2*>(to + column + 8 * quad_lane) = {join_pairs(pairs[0], pairs[1]),
                                                                    join_pairs(pairs[2], pairs[3])};
        }
      }
    }
  }

  static NK_DEVICE int64_t offset(const int64_t (&strides)[3], const Work& work, Row row) {
    const int token = row.query + (Traits::kIsPlanned ? work.tokens.first_query : 0);
    return work.sequence.b * strides[0] + row.h * strides[1] + token * strides[2];
  }

  static NK_DEVICE uint32_t row_in_slots(const Params& p, const Work& work, Row row) {
    return work.slot * p.slot_rows + (row.query - work.first_query) * p.group_heads + row.h -
           work.sequence.h;
  }

  // Lane i's word j becomes lane j's word i, so that each lane holds 8 neighbouring values.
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
