// The K loop for fp64, and for fp32 at full accuracy: Hopper's fp64 tensor cores outrun its fp32
// units, and make every product of two fp32 values exactly.
#pragma once

#include "nk/gemm/sm90/operands.cuh"
#include "nk/gemm/sm90/scales.cuh"
#include "nk/primitives/mma.cuh"

namespace nk::gemm {

// An MMA does not care which depths a lane holds, as long as A and B agree. So each of a quad's
// lanes takes two neighbouring 16-byte units of a K-major row, which no two lanes' banks share.
template <class Traits>
class Fp64Mainloop {
  using Element = typename Traits::ElementA;
  using Operands = HopperOperands<Traits>;
  using TileA = typename Operands::TileA;
  using TileB = typename Operands::TileB;
  using Stages = typename Operands::Stages;
  using Totals = TileAccumulators<Traits, double>;
  static constexpr int kUnit = 16 / sizeof(Element);
  static_assert(Traits::kTileK == 8 * kUnit);

  struct Unit {
    double values[kUnit];
  };

 public:
  template <class Meanwhile>
  NK_DEVICE void multiply(const typename Traits::Params&, int steps, Stages& stages,
                          HopperScales<Traits>&, int warp, TileAccumulators<Traits>& accums,
                          Meanwhile meanwhile) {
    Totals totals = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto stage = stages.consumer_wait();
#pragma unroll(kUnit > 2 ? 1 : 2)
      for (int half = 0; half < 2; ++half) {
        multiply_units(totals, stage.data, warp, (lane_index() % 4 * 2 + half) * kUnit);
      }
      fence_async_proxy();
      __syncwarp();
      Stages::consumer_release(stage);
    }
    meanwhile(0);
#pragma unroll
    for (int i = 0; i < Totals::kSize; ++i) accums[i] = totals[i];
  }

 private:
  static NK_DEVICE void multiply_units(Totals& totals, uint32_t tiles, int warp, int depth) {
    Unit a[Totals::kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * Totals::kStrips; ++i) {
      const int row = Totals::row(warp, i / 2 * Totals::Strip::kSize + i % 2 * 2);
      a[i / 2][i % 2] = read<TileA>(tiles, row, depth);
    }
#pragma unroll
    for (int column = 0; column < Traits::kTileN; column += 8) {
      const Unit b = read<TileB>(tiles + TileA::kBytes, column + lane_index() / 4, depth);
#pragma unroll
      for (int k = 0; k < kUnit; k += 2) {
#pragma unroll
        for (int strip = 0; strip < Totals::kStrips; ++strip) {
          mma_fp64(totals.strips[strip].values + column / 2, a[strip][0].values + k,
                   a[strip][1].values + k, b.values + k);
        }
      }
    }
  }

  template <class Operand>
  static NK_DEVICE Unit read(uint32_t tile, int span, int depth) {
    using Stored = AlignedArray<Element, kUnit>;
    Stored stored;
    if constexpr (Operand::kDepthIsContiguous) {
      stored = shared_at<Stored>(tile + Operand::swizzled_offset(span, depth));
    } else {
#pragma unroll
      for (int k = 0; k < kUnit; ++k) {
        stored.values[k] = shared_at<Element>(tile + Operand::swizzled_offset(span, depth + k));
      }
    }
    Unit unit;
#pragma unroll
    for (int k = 0; k < kUnit; ++k) unit.values[k] = stored.values[k];
    return unit;
  }
};

}  // namespace nk::gemm
