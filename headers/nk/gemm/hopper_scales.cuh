// Brings the scales of FP8 operands to the consumers, through a ring of their own. One warp gathers
// them word by word, so they may lie in any layout.
#pragma once

#include "nk/gemm/scheduler.cuh"
#include "nk/hopper/ring.cuh"
#include "nk/primitives/shared.cuh"
#include "nk/primitives/wgmma.cuh"
#include "nk/quantize/scales.cuh"

namespace nk::gemm {

enum class Scaling { kNone, kEachTile, kEachStep };

struct ScaleLayout {
  int64_t outer_batch_stride, inner_batch_stride;
  ScaleAxis span, depth;
};

// A slot has a word for each of the tile's rows, then one for each kColumnGroup of its columns.
// A word is an fp32 scale, or a step's four e8m0 scales.
template <class Traits>
class HopperScales {
  using Params = typename Traits::Params;
  static constexpr int kGroup = Traits::kColumnGroup;
  static constexpr int kColumnWords = kGroup ? Traits::kTileN / kGroup : 0;
  static constexpr int kColumnsAt = 4 * Traits::kTileM;
  static constexpr bool kAreMx = kGroup == 0;

 public:
  static constexpr bool kEachTile = Traits::kScaling == Scaling::kEachTile;
  static constexpr bool kEachStep = Traits::kScaling == Scaling::kEachStep;
  using Slots =
      Ring<kEachStep ? Traits::kStages : kEachTile, kColumnsAt + (kColumnWords + 1) / 2 * 8>;

  // What each value of a warp's Accumulator<Columns> is to be multiplied by.
  template <int Columns>
  class Factors {
    using Values = Accumulator<Columns>;

   public:
    NK_DEVICE Factors(uint32_t slot, int row, int column)
        : columns_(slot + kColumnsAt + column / kGroup * 4) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float of_row = shared_at<float>(slot + (row + Values::row(2 * half)) * 4);
#pragma unroll
        for (int group = 0; group < kHeld; ++group) {
          held_[half][group] =
              kGroup == 1 ? of_row : of_row * shared_at<float>(columns_ + group * 4);
        }
      }
    }

    NK_DEVICE float operator[](int i) const {
      if constexpr (kGroup > 1) return held_[Values::half(i)][2 * i / kGroup];
      const float2 pair = shared_at<float2>(columns_ + Values::column(i - i % 2) * 4);
      return held_[Values::half(i)][0] * (i % 2 ? pair.y : pair.x);
    }

   private:
    static constexpr int kHeld = kGroup == 1 ? 1 : (Columns + kGroup - 1) / kGroup;
    uint32_t columns_;
    float held_[2][kHeld];
  };

  NK_DEVICE explicit HopperScales(Slots slots) : slots_(slots) {}

  // Producer: a whole warp runs this.
  NK_DEVICE void load(const Params& p, TileOrigin tile) {
#pragma unroll 1
    for (int step = 0; step < (kEachStep ? p.k_steps : 1); ++step) {
      const auto slot = slots_.wait_until_free();
      const int k = step * Traits::kTileK;
      gather<Traits::kTileM, 1>(slot.data, p.a_scales, p.a_scale_layout, tile, tile.row, k);
      if constexpr (kColumnWords > 0) {
        gather<kColumnWords, kGroup>(slot.data + kColumnsAt, p.b_scales, p.b_scale_layout, tile,
                                     tile.column, k);
      }
      slot.full.await_copies();
      __syncwarp();
      if (lane_index() == 0) slot.full.arrive();
    }
  }

  NK_DEVICE void take() { taken_ = slots_.take(); }

  NK_DEVICE void release() const {
    __syncwarp();
    Slots::release(taken_);
  }

  NK_DEVICE uint32_t row_word(int row) const { return shared_at<uint32_t>(taken_.data + row * 4); }

  template <int Columns>
  NK_DEVICE Factors<Columns> factors(int row, int column) const {
    return {taken_.data, row, column};
  }

  // For scales that do not vary along K.
  template <int Strips>
  NK_DEVICE void apply(Accumulator<Traits::kTileN> (&sums)[Strips], int first_row) {
    take();
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      const auto of_strip = factors<Traits::kTileN>(first_row + strip * kMmaRows, 0);
#pragma unroll
      for (int i = 0; i < sums[strip].kSize; ++i) sums[strip][i] *= of_strip[i];
    }
    release();
  }

 private:
  template <int Words, int Spacing>
  static NK_DEVICE void gather(uint32_t to, const char* scales, const ScaleLayout& layout,
                               TileOrigin tile, int first, int k) {
    const char* const line = scales + tile.outer_batch * layout.outer_batch_stride +
                             tile.inner_batch * layout.inner_batch_stride + layout.depth.offset(k);
    // An e8m0 scale past the end of K may be NaN, which zeros in the data would not hide.
    const int bytes = kAreMx ? min(layout.depth.count - (k >> layout.depth.shift), 4) : 4;
#pragma unroll 1
    for (int word = lane_index(); word < Words; word += kWarpSize) {
      if (scales) {
        copy_word_async(to + word * 4, line + layout.span.offset(first + word * Spacing), bytes);
      } else {
        shared_at<float>(to + word * 4) = 1;
      }
    }
  }

  Slots slots_;
  typename Slots::Slot taken_;
};

}  // namespace nk::gemm
