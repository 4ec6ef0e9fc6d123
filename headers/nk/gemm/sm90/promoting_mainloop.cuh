// The K loop of accurate FP8. Its MMA keeps only about 14 bits of a running sum, so each step's
// products start from zero, and are then promoted: added to the tile's accumulators in fp32.
#pragma once

#include "nk/gemm/sm90/operands.cuh"
#include "nk/gemm/sm90/scales.cuh"
#include "nk/primitives/sm90/chunk.cuh"

namespace nk::gemm {

// A consumer multiplies one slice of its tile at a time, so that two sets of accumulators fit in
// registers. While it promotes a slice, another has the tensor cores. Promotion takes nearly as
// long as those MMAs, so where there is room it keeps two narrower slices in flight. Those take A
// from registers, or they would be bound by shared memory.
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
  static constexpr bool kOverlaps = Traits::kOverlapsSlices;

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
      if constexpr (kOverlaps) a_.read(stage.data + warp * kWarpRows * kSlabRowBytes);
      Factors factors[kSlices];
      if constexpr (kOverlaps) start_slice(stage.data, warp, 0);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const bool is_last = slice == kSlices - 1;
        if (slice + kOverlaps < kSlices) start_slice(stage.data, warp, slice + kOverlaps);
        if (slice == 0) meanwhile(step);
        if (slice == 0 && Scales::kEachStep) read_factors(factors, scales, warp);
        if (is_last) is_ready = stages.is_ready();
        is_last ? mma_wait<0>() : mma_wait<kOverlaps>();
        Partial& partial = partial_of(slice);
        partial.pin();
        if (is_last) Stages::consumer_release(stage);

        float* const accum = accums.strips[slice / kSlicesAcross].values + column_of(slice) / 2;
#pragma unroll
        for (int i = 0; i < Partial::kSize; ++i) {
          accum[i] = Scales::kEachStep ? fmaf(partial[i], factors[slice][i], accum[i])
                                       : accum[i] + partial[i];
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

  NK_DEVICE Partial& partial_of(int slice) { return partials_[slice % 2 * kOverlaps]; }

  NK_DEVICE void start_slice(uint32_t stage, int warp, int slice) {
    const uint32_t a = stage + Operands::strip_offset(warp, slice / kSlicesAcross);
    const uint32_t b = stage + TileA::kBytes;
    Partial& partial = partial_of(slice);
    partial.pin();
    mma_begin();
#pragma unroll
    for (int k = 0; k < Traits::kTileK; k += Operands::kDepth) {
      const uint64_t of_b = TileB::descriptor(b, column_of(slice), k);
      if constexpr (kOverlaps) {
        mma<typename Traits::Atom>(partial, a_.words + 4 * k / Operands::kDepth, of_b, k > 0);
      } else {
        mma<typename Traits::Atom>(partial, TileA::descriptor(a, 0, k), of_b, k > 0);
      }
    }
    mma_commit();
  }

  Partial partials_[1 + kOverlaps] = {};
  Chunk<fp16> a_;  // a warp's rows of a step, two elements at a time
};

}  // namespace nk::gemm
