// The K loop on cp.async and mma.sync. Copies run some steps ahead of the reads, and the reads one
// slice ahead of the MMAs.
#pragma once

#include "nk/gemm/portable_math.cuh"
#include "nk/gemm/portable_operands.cuh"
#include "nk/gemm/portable_scales.cuh"

namespace nk::gemm {

template <class Traits, class Math, class Scales>
class PortableMainloop {
  using Params = typename Traits::Params;
  using Operands = PortableOperands<Traits>;
  using Sums = WarpSums<Traits>;
  static constexpr int kBlock = 16, kBlocks = Sums::kColumns / kBlock;
  // With two slots, a copy that started later in the step would not land by its end.
  static constexpr int kCopyShares = Traits::kStages > 2 ? 4 : 1;

  struct Slice {
    typename Math::template Fragment<typename Operands::A, true> a[Sums::kStrips];
    typename Math::template Fragment<typename Operands::B, false> b[kBlocks];
  };

 public:
  // A step's last slice is multiplied after the next step's barrier, and hides its first reads.
  static NK_DEVICE Sums multiply(const Params& p, Operands& operands, const Tile& tile, Steps steps,
                                 int warp) {
    Sums sums = {}, part = {};
    Sums& running = Traits::kPromotes ? part : sums;
    Scales scales(p, tile, steps.first, warp);
    if constexpr (Traits::kScaling == Scaling::kEachTile) scales.read(p);
    Slice slices[2] = {};
    typename Operands::Ring ring;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step) {
      ring.advance();
      __syncthreads();
#pragma unroll
      for (int slice = 0; slice < Math::kSlices; ++slice) {
        read(slices[slice % 2], ring.full, slice, warp);
        if (slice < kCopyShares) operands.copy(p, ring.free, slice, kCopyShares);
        add_product(running, slices[1 - slice % 2]);
        if (Traits::kPromotes && slice == 0) {
          promote(sums, part, scales);
          if constexpr (Traits::kScaling == Scaling::kEachStep) scales.read(p);
        }
      }
    }
    add_product(running, slices[1]);
    if constexpr (Traits::kPromotes) promote(sums, part, scales);
    if constexpr (Traits::kScaling == Scaling::kEachTile) {
      scales.visit([&](int strip, int i, float of_a, float of_b) {
        sums.strips[strip][i] = sums.strips[strip][i] * of_a * of_b;
      });
    }
    return sums;
  }

 private:
  static NK_DEVICE void read(Slice& into, uint32_t slot, int slice, int warp) {
#pragma unroll
    for (int i = 0; i < Sums::kStrips; ++i) {
      into.a[i].read(slot, Sums::first_row(warp) + i * kBlock, slice);
    }
#pragma unroll
    for (int column = 0; column < Sums::kColumns; column += kBlock) {
      into.b[column / kBlock].read(Operands::tile_b(slot, column / Sums::kResultColumns),
                                   Sums::first_column(warp) + column % Sums::kResultColumns, slice);
    }
  }

  static NK_DEVICE void add_product(Sums& sums, const Slice& slice) {
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        Math::multiply(sums.strips[strip].values + 8 * block, slice.a[strip], slice.b[block]);
      }
    }
  }

  // An FP8 MMA keeps few bits of a running sum, and blockwise scales change with every step.
  static NK_DEVICE void promote(Sums& sums, Sums& part, const Scales& scales) {
    if constexpr (Traits::kScaling == Scaling::kEachStep) {
      scales.visit([&](int strip, int i, float of_a, float of_b) {
        sums.strips[strip][i] = fmaf(part.strips[strip][i], of_a * of_b, sums.strips[strip][i]);
      });
    } else {
#pragma unroll
      for (int strip = 0; strip < Sums::kStrips; ++strip) {
#pragma unroll
        for (int i = 0; i < Sums::Strip::kSize; ++i) sums.strips[strip][i] += part.strips[strip][i];
      }
    }
    part = {};
  }
};

}  // namespace nk::gemm
