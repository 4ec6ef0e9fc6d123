// The K loop of accurate FP8. Its MMA keeps only about 14 bits of a running sum, so each step's
// products start from zero, and are then promoted: added to the tile's accumulators in fp32.
#pragma once

#include "nk/gemm/sm90/operands.cuh"
#include "nk/gemm/sm90/scales.cuh"

namespace nk::gemm {

// A consumer multiplies one slice at a time, so that two sets of accumulators fit in registers.
// While it promotes a slice, another has the tensor cores. Promotion takes nearly as long as
// those MMAs, so all else that a step needs is fetched while the consumer's own are running.
template <class Traits>
class PromotingMainloop {
  using Operands = HopperOperands<Traits>;
  using TileA = typename Operands::TileA;
  using TileB = typename Operands::TileB;
  using Stages = typename Operands::Stages;
  using Accums = TileAccumulators<Traits>;
  using Scales = HopperScales<Traits>;
  using Partial = Accumulator<Traits::kAtomColumns>;
  using Factors = typename Scales::template Factors<Traits::kAtomColumns>;
  static constexpr int kSlicesAcross = Traits::kTileN / Traits::kAtomColumns;
  static constexpr int kSlices = kSlicesAcross * Accums::kStrips;

 public:
  template <class Meanwhile>
  NK_DEVICE void multiply(const typename Traits::Params&, int steps, Stages& stages, Scales& scales,
                          int warp, Accums& accums, Meanwhile meanwhile) {
    accums = {};
    int step = 0;
    bool is_ready = false;
#pragma unroll 1
    do {
      const auto stage = stages.consumer_wait(is_ready);
      Factors factors[kSlices];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        start_slice(stage.data + Operands::strip_offset(warp, slice / kSlicesAcross),
                    stage.data + TileA::kBytes + TileB::offset(column_of(slice), 0));
        if (slice == 0) meanwhile(step);
        if (slice == 0 && Scales::kEachStep) read_factors(factors, scales, warp);
        if (slice == kSlices - 1) is_ready = stages.is_ready();
        finish_slice(stage, slice);

        float* const accum = accums.strips[slice / kSlicesAcross].values + column_of(slice) / 2;
#pragma unroll
        for (int i = 0; i < Partial::kSize; ++i) {
          accum[i] = Scales::kEachStep ? fmaf(partial_[i], factors[slice][i], accum[i])
                                       : accum[i] + partial_[i];
        }
      }
      if constexpr (Scales::kEachStep && !Factors::kAreHeld) scales.release();
    } while (++step < steps);
  }

 private:
  static NK_DEVICE int column_of(int slice) { return slice % kSlicesAcross * Traits::kAtomColumns; }

  static NK_DEVICE void read_factors(Factors (&factors)[kSlices], Scales& scales, int warp) {
    scales.take();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      factors[slice] = scales.template factors<Traits::kAtomColumns>(
          Accums::first_row(warp, slice * Partial::kSize), column_of(slice));
    }
    if constexpr (Factors::kAreHeld) scales.release();
  }

  NK_DEVICE void start_slice(uint32_t a, uint32_t b) {
    partial_.pin();
    mma_begin();
#pragma unroll
    for (int k = 0; k < Traits::kTileK; k += Operands::kDepth) {
      mma<typename Traits::Atom>(partial_, TileA::descriptor(a, 0, k), TileB::descriptor(b, 0, k),
                                 k > 0);
    }
    mma_commit();
  }

  NK_DEVICE void finish_slice(typename Stages::Stage stage, int slice) {
    mma_wait<0>();
    partial_.pin();
    if (slice == kSlices - 1) Stages::consumer_release(stage);
  }

  Partial partial_ = {};
};

}  // namespace nk::gemm
