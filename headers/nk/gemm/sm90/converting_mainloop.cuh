// The K loop for MXFP8 weights under a few rows of bf16. The weights are the MMA's A, and become
// bf16 on their way from shared memory to registers, so memory sees one byte for each.
#pragma once

#include "nk/gemm/sm90/operands.cuh"
#include "nk/gemm/sm90/scales.cuh"

namespace nk::gemm {

// A step has two halves, and one is converted while the other's MMAs run.
template <class Traits>
class ConvertingMainloop {
  using Operands = HopperOperands<Traits>;
  using TileA = typename Operands::TileA;
  using TileB = typename Operands::TileB;
  using Stages = typename Operands::Stages;
  using Accums = TileAccumulators<Traits>;
  static constexpr int kDepth = Operands::kDepth, kBlock = 32;
  static constexpr int kHalfMmas = Traits::kTileK / kDepth / 2;
  static_assert(TileA::kSlabs == 1);

 public:
  template <class Meanwhile>
  NK_DEVICE void multiply(const typename Traits::Params&, int steps, Stages& stages,
                          HopperScales<Traits>& scales, int warp, Accums& accums,
                          Meanwhile meanwhile) {
    const auto row = [&](int strip) { return Accums::row(warp, strip * Accums::Strip::kSize); };
    typename Stages::Stage previous = {};  // unset, ptxas might take the present stage for it
    int step = 0;
#pragma unroll 1
    do {
      scales.take();
      uint32_t exponents[Accums::kStrips][2];
#pragma unroll
      for (int i = 0; i < 2 * Accums::kStrips; ++i) {
        exponents[i / 2][i % 2] = scales.row_word(row(i / 2) + i % 2 * 8);
      }
      scales.release();
      const auto stage = stages.consumer_wait();
#pragma unroll
      for (int half = 0; half < 2 * Accums::kStrips; ++half) {
        const int strip = half / 2, first = half % 2 * kHalfMmas;
        uint32_t weights[kHalfMmas][4];
#pragma unroll
        for (int i = 0; i < kHalfMmas; ++i) {
          convert(weights[i], stage.data, row(strip), first + i, exponents[strip]);
        }
        mma_wait<0>();
        if (half == 0 && step > 0) Stages::consumer_release(previous);
        mma_begin();
#pragma unroll
        for (int i = 0; i < kHalfMmas; ++i) {
          const int k = (first + i) * kDepth;
          const uint64_t b = TileB::descriptor(stage.data + TileA::kBytes, 0, k);
          mma<typename Traits::Atom>(accums.strips[strip], weights[i], b, step > 0 || k > 0);
        }
        mma_commit();
      }
      previous = stage;
      meanwhile(step);
    } while (++step < steps);
    mma_wait<0>();
    Stages::consumer_release(previous);
    accums.pin();
  }

 private:
  // One MMA's operand is a 16-byte unit of each row. The products have at most four significant
  // bits, so their high halves are their values in bf16.
  static NK_DEVICE void convert(uint32_t (&words)[4], uint32_t tile, int row, int unit,
                                const uint32_t (&exponents)[2]) {
    const uint32_t first = tile + slab_offset(row, unit) + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint8_t exponent = exponents[i % 2] >> unit * kDepth / kBlock * 8;
      const float scale = to_float(e8m0{exponent});
      const float2 pair = unpack<typename Traits::ElementA>(
          shared_at<uint16_t>(first + i % 2 * 8 * kSlabRowBytes + i / 2 * 8));
      words[i] =
          __byte_perm(__float_as_uint(pair.x * scale), __float_as_uint(pair.y * scale), 0x7632);
    }
  }
};

}  // namespace nk::gemm
