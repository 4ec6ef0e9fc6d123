// The plain K loop: every MMA adds to the tile's accumulators.
#pragma once

#include "nk/gemm/sm90/operands.cuh"
#include "nk/gemm/sm90/scales.cuh"

namespace nk::gemm {

template <class Traits>
class ChainedMainloop {
  using Operands = HopperOperands<Traits>;
  using TileA = typename Operands::TileA;
  using TileB = typename Operands::TileB;
  using Stages = typename Operands::Stages;
  using Stage = typename Stages::Stage;
  using Accums = TileAccumulators<Traits>;
  static constexpr int kSlabDepth = TileA::kSlabColumns;
  static constexpr int kBusySteps = Traits::kHasShortSteps ? 0 : Traits::kHeldChunks + 1;

 public:
  // `meanwhile(step)` runs under the MMAs of the first kBusySteps, and of the last. The other steps
  // stay in the inner loop, and so never choose a width.
  template <class Meanwhile>
  NK_DEVICE void multiply(const typename Traits::Params& p, int steps, Stages& stages,
                          HopperScales<Traits>&, int warp, Accums& accums, Meanwhile meanwhile) {
    Stage previous = {};  // were it unset, ptxas might take the present stage for it
    int step = 0;
#pragma unroll 1
    do {
      Traits::with_atom(p, [&](auto atom) {
#pragma unroll 1
        do {
          const auto stage = stages.consumer_wait();
          Operands::Gather::show_to_mmas();
          start_step<decltype(atom)>(stage, previous, step > 0, warp, accums);
          previous = stage;
          ++step;
        } while (step < steps && step > kBusySteps);
      });
      meanwhile(step - 1);
    } while (step < steps);
    mma_wait<0>();
    Stages::consumer_release(previous);
    accums.pin();
  }

 private:
  // One slab's MMAs stay in flight, so a stage is released once the next one's first have started.
  template <class Atom>
  static NK_DEVICE void start_step(Stage stage, Stage previous, bool has_previous, int warp,
                                   Accums& accums) {
    const uint32_t a = stage.data + Operands::strip_offset(warp, 0), b = stage.data + TileA::kBytes;
    mma_begin();
#pragma unroll
    for (int k = 0; k < Traits::kTileK; k += Operands::kDepth) {
#pragma unroll
      for (int strip = 0; strip < Accums::kStrips; ++strip) {
        mma<Atom>(accums.strips[strip], TileA::descriptor(a, strip * Accums::kStripRows, k),
                  TileB::descriptor(b, 0, k), has_previous || k > 0);
      }
      if (k + Operands::kDepth == kSlabDepth) {
        mma_commit();
        mma_wait<1>();
        if (has_previous) Stages::consumer_release(previous);
      }
    }
    if constexpr (Traits::kTileK > kSlabDepth) mma_commit();
  }
};

}  // namespace nk::gemm
