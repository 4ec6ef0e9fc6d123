// Writes the results straight from registers, which leaves all of shared memory to the operands.
#pragma once

#include "nk/attention/common/combine.cuh"
#include "nk/attention/common/rows.cuh"
#include "nk/attention/common/softmax.cuh"
#include "nk/attention/common/store_row.cuh"
#include "nk/primitives/accumulator.cuh"
#include "nk/primitives/functions.cuh"

namespace nk::attention {

// A split of a tile writes a partial result instead, in fp32, with an LSE of its own.
template <class Traits>
class Epilogue {
  using Params = typename Traits::Params;
  using Result = typename Traits::Result;

 public:
  // Writes the LSE of a thread's two rows, and gives the factors that normalise their output.
  // `first_row` is the warp's, within the tile.
  template <class Softmax>
  static NK_DEVICE void close_rows(const Params& p, const Work& work, int first_row,
                                   const Softmax& softmax, float scale, float (&norms)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = own_row(p, work, first_row, half);
      ExpSum total = softmax.total(half, scale, Softmax::kLift);
      norms[half] = close_row(p, work, row, total, Softmax::kLift);
      if (exists(p, work, row) && lane_index() % 4 == 0) store_lse(p, work, row, total);
    }
  }

  // Stores the columns from `first` on. A norm of 0 gives zeros even if the accumulators are NaN.
  template <int Width>
  static NK_DEVICE void store(const Params& p, const Work work, int first_row,
                              const Accumulator<Width>& acc_o, const float (&norms)[2],
                              int first = 0) {
    if constexpr (Traits::kSplitKv) {
      if (work.partial != Work::kWhole) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Row row = own_row(p, work, first_row, half);
          store_row<Width>(partial_row(p, work, row) + first, p.head_dim_v - first,
                           exists(p, work, row), acc_o.values + 2 * half, norms[half] != 0,
                           norms[half]);
        }
        return;
      }
    }
    if (p.amax) record_amax(p.amax, largest_magnitude(acc_o, norms));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float norm = Traits::kHasScales ? norms[half] * work.scales.of_result : norms[half];
      const Row row = own_row(p, work, first_row, half);
      store_row<Width>(p.o + offset(p.o_strides, work, row) + first, p.head_dim_v - first,
                       exists(p, work, row), acc_o.values + 2 * half, norms[half] != 0, norm);
    }
  }

  // Stores the LSE and the values of a row that exists, and that a whole warp holds.
  template <int Runs>
  static NK_DEVICE void store_whole_row(const Params& p, const Work& work, Row row,
                                        const RunShare (&sums)[Runs], ExpSum total, float norm) {
    if (lane_index() == 0) store_lse(p, work, row, total);
    const bool is_whole = work.partial == Work::kWhole;
    uint32_t amax = 0;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const int column = run * kRunColumns + lane_index() * kLaneColumns;
      if (column >= p.head_dim_v) break;
      if (is_whole) {
        const float scale = Traits::kHasScales ? work.scales.of_result : 1;
        Result* const to = p.o + offset(p.o_strides, work, row);
        amax = max(amax, store_share(to + column, sums[run], norm, scale));
      } else {
        store_share(partial_row(p, work, row) + column, sums[run], norm, 1);
      }
    }
    if (is_whole && p.amax) record_amax(p.amax, amax);
  }

  // A whole tile that sees no key, by one warp.
  static NK_DEVICE void store_empty(const Params& p, const Work& work) {
    constexpr int kLanesPerRow = 8, kPerStore = sizeof(uint4) / sizeof(Result);
    const int piece = lane_index() % kLanesPerRow;
    if (work.first_query >= Rows<Traits>::end_query(p, work)) return;
#pragma unroll 1
    for (int i = lane_index() / kLanesPerRow; i < Traits::kTileM; i += kWarpSize / kLanesPerRow) {
      const Row row = Rows<Traits>::locate(p, work, i);
      if (!exists(p, work, row)) continue;
      if (p.lse && piece == 0) p.lse[offset(p.lse_strides, work, row)] = sink(p, work, row);
      Result* const to = p.o + offset(p.o_strides, work, row) + piece * kPerStore;
#pragma unroll
      for (int column = 0; column < Traits::kHeadDimV; column += kLanesPerRow * kPerStore) {
        if (column + piece * kPerStore < p.head_dim_v) store_16_bytes(to + column, {});
      }
    }
  }

  // Adds any sink to the keys' `total`. Returns the factor that normalises the row's output, which
  // is 0 for a padded row, or one that saw no key.
  static NK_DEVICE float close_row(const Params& p, const Work& work, Row row, ExpSum& total,
                                   int lift) {
    const bool live = row.query < work.sequence.len_q && total.weight != 0;
    if (!live) total = {-kInfinity, 0};
    float kept = (Traits::kHasScales ? work.scales.of_values : 1) / (1 << lift);
    if constexpr (Traits::kHasDropout) kept = __fdividef(kept, p.keep_share);
    if constexpr (Traits::kHasSinks) kept *= total.take_in({sink(p, work, row), 1}).earlier;
    return live ? __fdividef(kept, total.weight) : 0;
  }

  static NK_DEVICE void store_final_lse(const Params& p, const Work& work, Row row, ExpSum total) {
    if (p.lse) p.lse[offset(p.lse_strides, work, row)] = total.log();
  }

  static NK_DEVICE Row own_row(const Params& p, const Work& work, int first_row, int half) {
    return Rows<Traits>::locate(p, work, first_row + lane_index() / 4 + half * 8);
  }

  static NK_DEVICE bool exists(const Params& p, const Work& work, Row row) {
    return row.query < Rows<Traits>::end_query(p, work);
  }

 private:
  // It counts as a key of the first split.
  static NK_DEVICE float sink(const Params& p, const Work& work, Row row) {
    if (row.query >= work.sequence.len_q || (Traits::kSplitKv && work.split > 0)) return -kInfinity;
    return Traits::sink(p, Rows<Traits>::sequence(work, row));
  }

  static NK_DEVICE void store_lse(const Params& p, const Work& work, Row row, ExpSum total) {
    if constexpr (Traits::kSplitKv) {
      if (work.partial != Work::kWhole) {
        p.partial_lse[row_in_partials(p, work, row)] = total;
        return;
      }
    }
    store_final_lse(p, work, row, total);
  }

  // As integers, magnitudes keep their order and NaN comes above them all.
  template <class AccO>
  static NK_DEVICE uint32_t largest_magnitude(const AccO& acc_o, const float (&norms)[2]) {
    float tops[2] = {};
#pragma unroll
    for (int i = 0; i < AccO::kSize; ++i)
      tops[AccO::half(i)] = maximum(tops[AccO::half(i)], fabsf(acc_o[i]));
    uint32_t top = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (norms[half] != 0) top = max(top, __float_as_uint(tops[half] * fabsf(norms[half])));
    }
    return top;
  }

  static NK_DEVICE int64_t offset(const int64_t (&strides)[3], const Work& work, Row row) {
    const int token = row.query + (Traits::kSplitKv ? work.tokens.first_query : 0);
    return work.sequence.b * strides[0] + row.h * strides[1] + token * strides[2];
  }

  static NK_DEVICE float* partial_row(const Params& p, const Work& work, Row row) {
    return p.partial_o + uint64_t{row_in_partials(p, work, row)} * p.head_dim_v;
  }

  static NK_DEVICE uint32_t row_in_partials(const Params& p, const Work& work, Row row) {
    return work.partial * p.partial_rows + (row.query - work.first_query) * p.group_heads + row.h -
           work.sequence.h;
  }
};

}  // namespace nk::attention
