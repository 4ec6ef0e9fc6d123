// The K loop of accurate FP8. Its MMA keeps only about 14 bits of a running sum, so each step's
// products start from zero, and are then added to the tile's sums in fp32.
#pragma once

#include "nk/gemm/hopper_operands.cuh"
#include "nk/gemm/hopper_scales.cuh"

namespace nk::gemm {

// A consumer multiplies one part of its sums at a time, so that the two sets fit in registers.
// While it adds a part, another consumer has the tensor cores. Blockwise scales then come free.
template <class Traits>
class PromotingMainloop {
  using Operands = HopperOperands<Traits>;
  using TileA = typename Operands::TileA;
  using TileB = typename Operands::TileB;
  using Stages = typename Operands::Stages;
  using Sums = TileSums<Traits>;
  using Scales = HopperScales<Traits>;
  using Part = Accumulator<Traits::kAtomColumns>;
  static constexpr int kPartsAcross = Traits::kTileN / Traits::kAtomColumns;
  static constexpr int kParts = kPartsAcross * Sums::kStrips;

 public:
  template <class Meanwhile>
  NK_DEVICE void multiply(const typename Traits::Params&, int steps, Stages& stages, Scales& scales,
                          int warp, Sums& sums, Meanwhile meanwhile) {
    sums = {};
    int step = 0;
#pragma unroll 1
    do {
      const auto slot = stages.take();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int strip = part / kPartsAcross, column = part % kPartsAcross * Traits::kAtomColumns;
        start_part(slot.data + Operands::strip_offset(warp, strip),
                   slot.data + TileA::kBytes + TileB::offset(column, 0));
        if (part == 0) meanwhile(step);

        float* const sum = sums.strips[strip].values + column / 2;
        if constexpr (Scales::kEachStep) {
          if (part == 0) scales.take();
          const auto factors = scales.template factors<Traits::kAtomColumns>(
              Sums::first_row(warp, part * Part::kSize), column);
          finish_part(slot, part);
#pragma unroll
          for (int i = 0; i < Part::kSize; ++i) sum[i] = fmaf(part_[i], factors[i], sum[i]);
          if (part == kParts - 1) scales.release();
        } else {
          finish_part(slot, part);
#pragma unroll
          for (int i = 0; i < Part::kSize; ++i) sum[i] += part_[i];
        }
      }
    } while (++step < steps);
  }

 private:
  NK_DEVICE void start_part(uint32_t a, uint32_t b) {
    part_.pin();
    mma_begin();
#pragma unroll
    for (int k = 0; k < Traits::kTileK; k += Operands::kDepth) {
      mma<typename Traits::Atom>(part_, TileA::descriptor(a, 0, k), TileB::descriptor(b, 0, k),
                                 k > 0);
    }
    mma_commit();
  }

  NK_DEVICE void finish_part(typename Stages::Slot slot, int part) {
    mma_wait<0>();
    part_.pin();
    if (part == kParts - 1) Stages::release(slot);
  }

  Part part_ = {};
};

}  // namespace nk::gemm
