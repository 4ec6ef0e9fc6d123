// A tile of FP8 or int8 weights, as the caller stores them, and how a warp converts its share.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/gemm/common/scaling.cuh"
#include "nk/primitives/pairs.cuh"
#include "nk/primitives/shared.cuh"
#include "nk/weights/layout.cuh"

namespace nk::gemm {

// From an e8m0 in each half. The exponent field alone would be 0 for 2^-127, and infinite for NaN.
NK_DEVICE Pair<bf16> mx_scales(uint32_t exponents) {
  const Pair<bf16> scales = larger({exponents << 7}, {0x00400040});
  return fused(scales, {0}, scales);
}

// In a stage, each column of the result has a swizzled row of 128 bytes.
template <class Traits>
struct ByteWeights {
  using Params = typename Traits::Params;
  static constexpr bool kIsPacked = false;
  static constexpr int kColumns = Traits::tile_shape().tile_columns;
  static constexpr int kBytes = kColumns * kSlabRowBytes;  // a product's

  // A lane's share of 16 columns. It reads their scales from global memory, a step ahead. A step
  // has a word of those for each column: an fp32 scale, or four of e8m0.
  class Strip {
    using Wide = typename Traits::ElementA;
    using Narrow = typename Traits::ElementB;
    static constexpr bool kEachStep = Traits::kScaling == Scaling::kEachStep;
    static constexpr int kMxBlock = 32;

   public:
    static constexpr bool kDefersLargeScales = false;

    NK_DEVICE void start(const Params& p, const Tile& tile, int step, int product, int column) {
      const int own = column + lane_index() / 4;
      own_ = product * kBytes + slab_offset(own, 0) + lane_index() % 4 * 2;
      if constexpr (Traits::kScaling != Scaling::kNone) {
        const ScaleStrides& at = p.b_scale_strides[product];
        step_stride_ = at.step_stride;
        left_ = Traits::kIsMx ? at.scales_along_k - 4 * step : p.k_steps - step;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          from_[half] = p.b_scales[product] + tile.outer_batch * at.outer_batch_stride +
                        tile.inner_batch * at.inner_batch_stride + step * at.step_stride +
                        at.span.offset(tile.column + own + 8 * half);
        }
        if (!p.b_scales[product]) left_ = 0;
        fetch_scales();
      }
    }

    NK_DEVICE void read(const Params&, uint32_t stage) {
      at_ = stage + own_;
      if constexpr (kEachStep) {
        // A scale past the end of K may be NaN, which zeros in the data would not hide.
        const uint32_t kept = Traits::kIsMx && left_ < 4 ? (1 << 8 * left_) - 1 : ~0u;
        scales_[0] = next_[0] & kept, scales_[1] = next_[1] & kept;
        from_[0] += step_stride_, from_[1] += step_stride_;
        left_ -= Traits::kIsMx ? 4 : 1;
        fetch_scales();
      }
    }

    NK_DEVICE void convert(uint32_t (&operand)[4], int slice) const {
      const int block = slice * weights::kSliceDepth / kMxBlock;
#pragma unroll
      for (int reg = 0; reg < 4; ++reg) {
        const uint16_t bytes = shared_at<uint16_t>((at_ ^ slice * kUnitBytes) +
                                                   reg % 2 * 8 * kSlabRowBytes + reg / 2 * 8);
        if constexpr (Traits::kIsMx && kSame<Wide, bf16>) {
          const auto both =
              mx_scales(__byte_perm(scales_[0], scales_[1], 0x400 + 0x101 * block) & 0xff00ff);
          operand[reg] = (Pair<bf16>{widen_pair<bf16, Narrow>(bytes)} * both.repeat(reg % 2)).bits;
        } else if constexpr (kEachStep || kSame<Narrow, int8_t>) {
          const float2 values = unpack<Narrow>(bytes);
          const float factor = scale(reg % 2, block);
          operand[reg] = pack<Wide>(values.x * factor, values.y * factor);
        } else {
          operand[reg] = widen_pair<Wide, Narrow>(bytes);
        }
      }
    }

    // What remains to be applied to the sums.
    template <class Sums>
    NK_DEVICE void finish(Sums& sums) const {
      if constexpr (Traits::kScaling == Scaling::kEachTile) {
        sums.scale_rows({__uint_as_float(next_[0]), __uint_as_float(next_[1])});
      }
    }

   private:
    NK_DEVICE void fetch_scales() {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        next_[half] = left_ > 0 ? *reinterpret_cast<const uint32_t*>(from_[half]) : 0;
      }
    }

    NK_DEVICE float scale(int half, int block) const {
      if constexpr (!kEachStep) return 1;
      if constexpr (!Traits::kIsMx) return __uint_as_float(scales_[half]);
      return to_float(e8m0{uint8_t(scales_[half] >> 8 * block)});
    }

    uint32_t own_, at_, scales_[2], next_[2];
    const char* from_[2];
    int64_t step_stride_;
    int left_;  // of each column's scales
  };
};

}  // namespace nk::gemm
