// The plain K loop: every MMA adds to the tile's sums.
#pragma once

#include "nk/gemm/hopper_operands.cuh"
#include "nk/gemm/hopper_scales.cuh"

namespace nk::gemm {

template <class Traits>
class ChainedMainloop {
  using Operands = HopperOperands<Traits>;
  using TileA = typename Operands::TileA;
  using TileB = typename Operands::TileB;
  using Stages = typename Operands::Stages;
  using Sums = TileSums<Traits>;
  static constexpr int kSlabDepth = TileA::kSlabColumns;

 public:
  // `meanwhile(step)` runs under each step's MMAs. Choosing the width in every step spares it
  // being compiled for each, but would hold up short steps.
  template <class Meanwhile>
  NK_DEVICE void multiply(const typename Traits::Params& p, int steps, Stages& stages,
                          HopperScales<Traits>&, int warp, Sums& sums, Meanwhile meanwhile) {
    if constexpr (Traits::kHasShortSteps) {
      Traits::with_atom(p, [&](auto atom) {
        run(steps, stages, warp, sums, meanwhile, [&](auto use) { use(atom); });
      });
    } else {
      run(steps, stages, warp, sums, meanwhile, [&](auto use) { Traits::with_atom(p, use); });
    }
    sums.pin();
  }

 private:
  // One slab's MMAs stay in flight, so a slot is released once the next one's first have started.
  template <class Meanwhile, class WithAtom>
  static NK_DEVICE void run(int steps, Stages& stages, int warp, Sums& sums, Meanwhile meanwhile,
                            WithAtom with_atom) {
    typename Stages::Slot previous = {};  // were it unset, ptxas might take the present slot for it
    int step = 0;
#pragma unroll 1
    do {
      const auto slot = stages.take();
      const uint32_t a = slot.data + Operands::strip_offset(warp, 0);
      const uint32_t b = slot.data + TileA::kBytes;
      with_atom([&](auto atom) {
        mma_begin();
#pragma unroll
        for (int k = 0; k < Traits::kTileK; k += Operands::kDepth) {
#pragma unroll
          for (int strip = 0; strip < Sums::kStrips; ++strip) {
            mma<decltype(atom)>(sums.strips[strip],
                                TileA::descriptor(a, strip * Sums::kStripRows, k),
                                TileB::descriptor(b, 0, k), step > 0 || k > 0);
          }
          if (k + Operands::kDepth == kSlabDepth) {
            mma_commit();
            mma_wait<1>();
            if (step > 0) Stages::release(previous);
          }
        }
        if constexpr (Traits::kTileK > kSlabDepth) mma_commit();
      });
      previous = slot;
      meanwhile(step);
    } while (++step < steps);
    mma_wait<0>();
    Stages::release(previous);
  }
};

}  // namespace nk::gemm
