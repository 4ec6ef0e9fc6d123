// A tile of packed weights: where it lies, and how a warp converts its share.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/primitives/shared.cuh"
#include "nk/weights/convert.cuh"

namespace nk::gemm {

template <class Traits>
struct PackedWeights {
  using Params = typename Traits::Params;
  using Layout = typename Traits::Layout;
  using Converter = weights::Converter<typename Traits::ElementA, Layout>;
  static constexpr bool kIsPacked = true, kHasFactor = Layout::kHasGlobalScale;
  static constexpr int kColumns = Traits::tile_shape().tile_columns;
  static constexpr int kBytes =
      kColumns / weights::kBlockRows * Layout::kBlockBytes;  // a product's

  static NK_DEVICE weights::Matrix<Layout> matrix(const Params& p, const Tile& tile, int product) {
    const int64_t* const strides = p.b_strides + 3 * product;
    return {p.b[product] + tile.outer_batch * strides[0] + tile.inner_batch * strides[1], p.columns,
            p.depth};
  }

  // Of one step. What the last tile leaves in a stage reaches only accumulators that are dropped.
  static NK_DEVICE int bytes(const Params& p, const Tile& tile) {
    return divide_up(min(p.columns - tile.column, kColumns), weights::kBlockRows) *
           Layout::kBlockBytes;
  }

  // A lane's share of 16 columns.
  class Strip {
    static constexpr int kWords = 2 * Layout::kBits, kGroups = Layout::kGroups;
    static constexpr int kPairBytes = 2 * sizeof(typename Layout::Scale);
    static constexpr int kScaleWords = kGroups * kPairBytes / 4;

   public:
    static constexpr bool kDefersLargeScales =
        weights::kDefersLargeScales<typename Traits::ElementA, Layout>;

    NK_DEVICE void start(const Params& p, const Tile& tile, int, int product, int column) {
      block_ = product * kBytes + column / weights::kBlockRows * Layout::kBlockBytes;
      if constexpr (kHasFactor) factor_ = matrix(p, tile, product).global_scale();
    }

    NK_DEVICE void read(const Params&, uint32_t stage) {
      const uint32_t block = stage + block_, row = lane_index() / 4;
#pragma unroll
      for (int word = 0; word < kWords; word += 4) {
        codes_[word / 4] = shared_at<Words<4>>(block + 4 * Layout::word_index(lane_index(), word));
      }
      scales_ = shared_at<decltype(scales_)>(block + Layout::kScalesAt + row * sizeof(scales_));
      if constexpr (Layout::kHasZeros) {
        zeros_ = shared_at<decltype(zeros_)>(block + Layout::kZerosAt + row * sizeof(zeros_));
      }
    }

    NK_DEVICE void convert(uint32_t (&operand)[4], int slice) const {
      const Converter converter = converter_of(slice);
#pragma unroll
      for (int reg = 0; reg < 4; ++reg) {
        const int word = (4 * slice + reg) * 2 / Layout::kCodesPerWord;
        operand[reg] = converter(codes_[word / 4].values[word % 4], reg);
      }
    }

    // In this step.
    NK_DEVICE bool has_large_scales() const {
      return (scales_.values[0] | scales_.values[1]) & 0x80808080;
    }

    NK_DEVICE void enlarge(uint32_t (&operand)[4], int slice) const {
#pragma unroll
      for (int reg = 0; reg < 4; ++reg)
        operand[reg] = converter_of(slice).enlarge(operand[reg], reg);
    }

    // What remains to be applied to the sums.
    template <class Sums>
    NK_DEVICE void finish(Sums& sums) const {
      if constexpr (kHasFactor) {
        const float factor = factor_ * Converter::kShrinkage;
        sums.scale_rows({factor, factor});
      }
    }

   private:
    template <int Count>
    using Words = AlignedArray<uint32_t, Count>;

    NK_DEVICE Converter converter_of(int slice) const {
      const int group = slice * weights::kSliceDepth / Layout::kGroup, byte = group * kPairBytes;
      const uint2 scales = {scales_.values[byte / 4] >> byte % 4 * 8,
                            scales_.values[(byte + kPairBytes - 1) / 4]};
      return {scales, Layout::kHasZeros ? zeros_.values[group] : weights::kUsualZero * 0x101u};
    }

    uint32_t block_;
    float factor_;
    Words<4> codes_[kWords / 4];
    Words<kScaleWords> scales_;
    AlignedArray<uint16_t, kGroups> zeros_;
  };
};

}  // namespace nk::gemm
