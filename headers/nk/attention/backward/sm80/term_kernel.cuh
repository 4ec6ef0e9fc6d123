// The gradient of one tensor that the scores read: a bias, ALiBi's slopes, or an input.
#pragma once

#include "nk/attention/backward/sm80/steps.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention::backward {

// Adds to an element of a strided tensor, unless the index lies outside it.
template <int Rank, class... Index>
NK_DEVICE void add_to_element(float* data, const int (&shape)[Rank], const int64_t (&strides)[Rank],
                              float value, Index... index) {
  if (move_to_element(data, shape, strides, index...)) atomicAdd(data, value);
}

// It adds into zeroed fp32 sums. A block takes all the batch entries and heads that share an
// element, one after another. So only one thread ever adds to each, and in a fixed order. The
// exception is an indexed input, whose elements any score may read.
template <class Traits>
class TermKernel {
  using Params = typename Traits::Params;
  using Steps = PortableSteps<Traits>;
  using Softmax = typename Steps::Softmax;
  using Scores = typename Steps::Scores;
  static constexpr int kRows = Traits::kOuterRows;

 public:
  static constexpr int kThreads = kWarpgroupSize, kSharedBytes = Steps::kSharedBytes;

  // A part is every `p.parts`th outer tile.
  static NK_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    const uint32_t own_heads = p.heads / p.summed_heads;
    for (uint32_t index = blockIdx.x; index < p.units; index += gridDim.x) {
      const uint32_t first_b = index / p.parts / own_heads, first_h = index / p.parts % own_heads;
#pragma unroll 1
      for (uint32_t n = 0; n < p.summed_batch * p.summed_heads; ++n) {
        const int b = first_b + n / p.summed_heads, h = first_h + n % p.summed_heads;
        Unit unit = {Segments<Traits>::read(p, Segments<Traits>::of_sequence(b), h),
                     int(index % p.parts * kRows), h};
#pragma unroll 1
        for (; unit.first < unit.at.room[Traits::kOuter]; unit.first += p.parts * kRows)
          run_unit(p, unit);
      }
    }
    let_next_kernel_start();
  }

 private:
  static NK_DEVICE void run_unit(const Params& p, const Unit& unit) {
    float totals[2] = {};  // of this thread's two rows, if the tensor does not vary along them
    Steps::each(
        p, unit,
        [&](const Step&, const Softmax& softmax, const Scores& scores, const Scores& dp, uint32_t) {
          softmax.each_score(
              scores, dp, [&](int n, const Sequence& at, int i, int j, float s, float ds) {
                if (ds == 0) return;
                if constexpr (Traits::kIsIndexed) {
                  Traits::scatter(p, at, i, j, s, ds);
                } else if (const float share = ds * Traits::term_slope(p, at, i, j, s);
                           p.sums_strides[3]) {
                  atomicAdd(sums_of_row(p, at, i) + j * p.sums_strides[3], share);
                } else {
                  totals[Scores::half(n)] += share;
                }
              });
        });
    if constexpr (!Traits::kIsIndexed) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float total = join_lanes<4>(totals[half], Add());
        const uint32_t row = unit.first + Steps::first_row() + Scores::row(2 * half);
        if (lane_index() % 4 == 0 && total != 0)
          atomicAdd(sums_of_row(p, unit.at.sequence, row % (p.parts * kRows)), total);
      }
    }
  }

  static NK_DEVICE float* sums_of_row(const Params& p, const Sequence& at, int row) {
    return p.sums + at.b * p.sums_strides[0] + at.h * p.sums_strides[1] + row * p.sums_strides[2];
  }
};

}  // namespace nk::attention::backward
