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
  using Slot = typename Stages::Slot;
  using Sums = TileSums<Traits>;
  static constexpr int kSlabDepth = TileA::kSlabColumns;
  static constexpr int kBusySteps = Traits::kHasShortSteps ? 0 : Traits::kHeldChunks + 1;

 public:
  // `meanwhile(step)` runs under the MMAs of the first kBusySteps, and of the last. The other steps
  // stay in the inner loop, and so never choose a width.
  template <class Meanwhile>
  NK_DEVICE void multiply(const typename Traits::Params& p, int steps, Stages& stages,
                          HopperScales<Traits>&, int warp, Sums& sums, Meanwhile meanwhile) {
    Slot previous = {};  // were it unset, ptxas might take the present slot for it
    int step = 0;
#pragma unroll 1
    do {
      Traits::with_atom(p, [&](auto atom) {
#pragma unroll 1
        do {
          const auto slot = stages.take();
          start_step<decltype(atom)>(slot, previous, step > 0, warp, sums);
          previous = slot;
          ++step;
        } while (step < steps && step > kBusySteps);
      });
      meanwhile(step - 1);
    } while (step < steps);
    mma_wait<0>();
    Stages::release(previous);
    sums.pin();
  }

 private:
  // One slab's MMAs stay in flight, so a slot is released once the next one's first have started.
  template <class Atom>
  static NK_DEVICE void start_step(Slot slot, Slot previous, bool has_previous, int warp,
                                   Sums& sums) {
    const uint32_t a = slot.data + Operands::strip_offset(warp, 0), b = slot.data + TileA::kBytes;
    mma_begin();
#pragma unroll
    for (int k = 0; k < Traits::kTileK; k += Operands::kDepth) {
#pragma unroll
      for (int strip = 0; strip < Sums::kStrips; ++strip) {
        mma<Atom>(sums.strips[strip], TileA::descriptor(a, strip * Sums::kStripRows, k),
                  TileB::descriptor(b, 0, k), has_previous || k > 0);
      }
      if (k + Operands::kDepth == kSlabDepth) {
        mma_commit();
        mma_wait<1>();
        if (has_previous) Stages::release(previous);
      }
    }
    if constexpr (Traits::kTileK > kSlabDepth) mma_commit();
  }
};

}  // namespace nk::gemm
