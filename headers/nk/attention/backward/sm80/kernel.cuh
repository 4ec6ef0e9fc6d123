// A pass of attention's gradient for any GPU from Ampere on. One over keys gives dK and dV, and one
// over queries gives dQ, so no block adds to another's result.
#pragma once

#include "nk/attention/backward/common/epilogue.cuh"
#include "nk/attention/backward/sm80/steps.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention::backward {

template <class Traits>
class PortableKernel {
  using Params = typename Traits::Params;
  using Steps = PortableSteps<Traits>;
  using Softmax = typename Steps::Softmax;
  using Scores = typename Steps::Scores;
  static constexpr Axis kOuter = Traits::kOuter, kInner = Axis(1 - kOuter);

 public:
  static constexpr int kThreads = kWarpgroupSize, kSharedBytes = Steps::kSharedBytes;

  static NK_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    for (uint32_t index = blockIdx.x; index < p.units; index += gridDim.x) {
      const Unit unit = find_unit<Traits>(p, index, p.section_heads);
      if (unit.first < unit.at.room[kOuter]) run_unit(p, unit);
    }
    let_next_kernel_start();
  }

 private:
  static NK_DEVICE void run_unit(const Params& p, const Unit& unit) {
    Accumulator<Traits::kWidthQk> of_scores = {};  // dK, or dQ
    Accumulator<Traits::kWidthV> of_values = {};
    Steps::each(
        p, unit,
        [&](const Step&, const Softmax& softmax, Scores& scores, const Scores& dp, uint32_t inner) {
          typename Softmax::Rounded weights, ds;
          softmax.weigh(scores, weights);
          if constexpr (Traits::kNeedsDs) softmax.differentiate(scores, dp, ds);
          if constexpr (Traits::kWantsV)
            add<kValues, Traits::kHeadDimV>(of_values.values, weights, inner);
          if constexpr (Traits::kNeedsDs)
            add<kScores, Traits::kHeadDimQk>(of_scores.values, ds, inner);
        });
    Epilogue<Traits>::store_outer(p, unit, Steps::first_row(), of_scores, of_values);
  }

  template <Product Which, int Columns>
  static NK_DEVICE void add(float* sums, const typename Softmax::Rounded& factors, uint32_t inner) {
#pragma unroll
    for (int row = 0; row < Traits::kInnerRows; row += Steps::kBlock) {
      const uint32_t* const own = factors + row / 4;
#pragma unroll
      for (int column = 0; column < Columns; column += Steps::kBlock) {
        uint32_t b[4];
        Steps::template Tile<kInner, Which>::template read<true, true>(
            b, Steps::template operand<kInner, Which>(inner), row, column / Steps::kPerUnit);
        warp_mma<typename Traits::Atom>(sums + column / 2, {own[0], own[1], own[2], own[3]}, b);
      }
    }
  }
};

}  // namespace nk::attention::backward
