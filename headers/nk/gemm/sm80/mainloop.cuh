// The K loop on cp.async and mma.sync. Copies run some steps ahead of the reads, and the reads one
// slice ahead of the MMAs.
#pragma once

#include "nk/gemm/sm80/math.cuh"
#include "nk/gemm/sm80/operands.cuh"
#include "nk/gemm/sm80/scales.cuh"

namespace nk::gemm {

template <class Traits, class Math, class Scales>
class PortableMainloop {
 public:
  using Operands = PortableOperands<Traits>;
  using Accums = WarpAccumulators<Traits>;

 private:
  using Params = typename Traits::Params;
  static constexpr int kBlock = 16, kBlocks = Accums::kColumns / kBlock;
  // With two stages, a copy that started later in the step would not land by its end.
  static constexpr int kCopyShares = Traits::kStages > 2 ? 4 : 1;

  struct Slice {
    typename Math::template Fragment<typename Operands::A, true> a[Accums::kStrips];
    typename Math::template Fragment<typename Operands::B, false> b[kBlocks];
  };

 public:
  // A step's last slice is multiplied after the next step's barrier, and hides its first reads.
  static NK_DEVICE Accums multiply(const Params& p, Operands& operands, const Tile& tile,
                                   Steps steps, int warp) {
    Accums accums = {}, partial = {};
    Accums& running = Traits::kPromotes ? partial : accums;
    Scales scales(p, tile, steps.first, warp);
    if constexpr (Traits::kScaling == Scaling::kEachTile) scales.read(p);
    Slice slices[2] = {};
    typename Operands::Pipeline pipeline;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step) {
      pipeline.advance();
      __syncthreads();
#pragma unroll
      for (int slice = 0; slice < Math::kSlices; ++slice) {
        read(slices[slice % 2], pipeline.full, slice, warp);
        if (slice < kCopyShares) operands.copy(p, pipeline.free, slice, kCopyShares);
        add_product(running, slices[1 - slice % 2]);
        if (Traits::kPromotes && slice == 0) {
          promote(accums, partial, scales);
          if constexpr (Traits::kScaling == Scaling::kEachStep) scales.read(p);
        }
      }
    }
    add_product(running, slices[1]);
    if constexpr (Traits::kPromotes) promote(accums, partial, scales);
    if constexpr (Traits::kScaling == Scaling::kEachTile) {
      scales.visit([&](int strip, int i, float of_a, float of_b) {
        accums.strips[strip][i] = accums.strips[strip][i] * of_a * of_b;
      });
    }
    return accums;
  }

 private:
  static NK_DEVICE void read(Slice& into, uint32_t stage, int slice, int warp) {
#pragma unroll
    for (int i = 0; i < Accums::kStrips; ++i) {
      into.a[i].read(stage, Accums::first_row(warp) + i * kBlock, slice);
    }
#pragma unroll
    for (int column = 0; column < Accums::kColumns; column += kBlock) {
      into.b[column / kBlock].read(Operands::tile_b(stage, column / Accums::kResultColumns),
                                   Accums::first_column(warp) + column % Accums::kResultColumns,
                                   slice);
    }
  }

  static NK_DEVICE void add_product(Accums& accums, const Slice& slice) {
#pragma unroll
    for (int strip = 0; strip < Accums::kStrips; ++strip) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        Math::multiply(accums.strips[strip].values + 8 * block, slice.a[strip], slice.b[block]);
      }
    }
  }

  // An FP8 MMA keeps few bits of a running sum, and blockwise scales change with every step.
  static NK_DEVICE void promote(Accums& accums, Accums& partial, const Scales& scales) {
    if constexpr (Traits::kScaling == Scaling::kEachStep) {
      scales.visit([&](int strip, int i, float of_a, float of_b) {
        accums.strips[strip][i] =
            fmaf(partial.strips[strip][i], of_a * of_b, accums.strips[strip][i]);
      });
    } else {
#pragma unroll
      for (int strip = 0; strip < Accums::kStrips; ++strip) {
#pragma unroll
        for (int i = 0; i < Accums::Strip::kSize; ++i)
          accums.strips[strip][i] += partial.strips[strip][i];
      }
    }
    partial = {};
  }
};

}  // namespace nk::gemm
