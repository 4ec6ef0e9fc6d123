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

 public:
  // One batch of MMAs stays in flight, so a slot is released a step after it was taken.
  // `meanwhile(step)` runs under each step's MMAs.
  template <class Meanwhile>
  NK_DEVICE void multiply(int steps, Stages& stages, HopperScales<Traits>&, int warp, Sums& sums,
                          Meanwhile meanwhile) {
    typename Stages::Slot previous;
    int step = 0;
#pragma unroll 1
    do {
      const auto slot = stages.take();
      const uint32_t a = slot.data + Operands::strip_offset(warp, 0);
      const uint32_t b = slot.data + TileA::kBytes;
      mma_begin();
#pragma unroll
      for (int k = 0; k < Traits::kTileK; k += Operands::kDepth) {
#pragma unroll
        for (int strip = 0; strip < Sums::kStrips; ++strip) {
          mma<typename Traits::Atom>(sums.strips[strip],
                                     TileA::descriptor(a, strip * Sums::kStripRows, k),
                                     TileB::descriptor(b, 0, k), step > 0 || k > 0);
        }
      }
      mma_commit();
      mma_wait<1>();
      if (step > 0) Stages::release(previous);
      previous = slot;
      meanwhile(step);
    } while (++step < steps);
    mma_wait<0>();
    Stages::release(previous);
    sums.pin();
  }
};

}  // namespace nk::gemm
