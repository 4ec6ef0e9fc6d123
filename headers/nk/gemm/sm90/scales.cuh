// Brings the scales of FP8 operands to the consumers, through a pipeline of their own. A warp for
// each operand gathers them word by word, so they may lie in any layout.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/gemm/common/scaling.cuh"
#include "nk/gemm/sm90/accumulators.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/shared.cuh"
#include "nk/primitives/sm90/pipeline.cuh"
#include "nk/primitives/sm90/wgmma.cuh"

namespace nk::gemm {

// A stage has a scale for each of the tile's rows, then one for each kColumnGroup of its columns.
template <class Traits>
class HopperScales {
  using Params = typename Traits::Params;
  static constexpr int kGroup = Traits::kColumnGroup;
  static constexpr int kColumnWords = (Traits::kTileN + kGroup - 1) / kGroup;
  static constexpr int kColumnsAt = 4 * Traits::kTileM;

 public:
  static constexpr bool kEachTile = Traits::kScaling == Scaling::kEachTile;
  static constexpr bool kEachStep = Traits::kScaling == Scaling::kEachStep;
  using Stages =
      Pipeline<kEachStep ? Traits::kMaxStages : kEachTile, kColumnsAt + (kColumnWords + 1) / 2 * 8>;

  // What each value of a warp's Accumulator<Columns> is to be multiplied by.
  template <int Columns>
  class Factors {
    using Values = Accumulator<Columns>;

   public:
    static constexpr bool kAreHeld = kGroup > 1;  // or else they are read from their stage

    Factors() = default;
    NK_DEVICE Factors(uint32_t stage, int row, int column)
        : columns_(stage + kColumnsAt + column / kGroup * 4) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float of_row = shared_at<float>(stage + (row + Values::row(2 * half)) * 4);
#pragma unroll
        for (int group = 0; group < kHeld; ++group) {
          held_[half][group] =
              kGroup == 1 ? of_row : of_row * shared_at<float>(columns_ + group * 4);
        }
      }
    }

    NK_DEVICE float operator[](int i) const { return applied(i, 1); }

    // One scale at a time, or the compiler would hold all their products in registers.
    NK_DEVICE float applied(int i, float value) const {
      if constexpr (kGroup > 1) return value * held_[Values::half(i)][2 * i / kGroup];
      const float2 pair = shared_at<float2>(columns_ + Values::column(i - i % 2) * 4);
      return value * held_[Values::half(i)][0] * (i % 2 ? pair.y : pair.x);
    }

   private:
    static constexpr int kHeld = kGroup == 1 ? 1 : (Columns + kGroup - 1) / kGroup;
    uint32_t columns_;
    float held_[2][kHeld];
  };

  NK_DEVICE explicit HopperScales(Stages stages) : stages_(stages) {}

  // Every lane that gathers arrives for itself.
  static NK_DEVICE void init(const Stages& stages, int consumer_warps) {
    stages.init(consumer_warps, kWarpSize + min(kColumnWords, kWarpSize));
  }

  NK_DEVICE void load_for_rows(const Params& p, Tile tile, Steps steps) {
    load<Traits::kTileM, 1>(0, p.a_scales, p.a_scale_strides, tile, tile.row, steps);
  }

  NK_DEVICE void load_for_columns(const Params& p, Tile tile, Steps steps) {
    load<kColumnWords, kGroup>(kColumnsAt, p.b_scales, p.b_scale_strides, tile, tile.column, steps);
  }

  NK_DEVICE void take() { taken_ = stages_.consumer_wait(); }

  NK_DEVICE void release() const {
    __syncwarp();
    Stages::consumer_release(taken_);
  }

  template <int Columns>
  NK_DEVICE Factors<Columns> factors(int row, int column) const {
    return {taken_.data, row, column};
  }

  // For scales that do not vary along K.
  NK_DEVICE void apply(TileAccumulators<Traits>& accums, int warp) {
    take();
#pragma unroll
    for (int first = 0; first < accums.kSize; first += Traits::kTileN / 2) {
      const auto of_strip = factors<Traits::kTileN>(accums.first_row(warp, first), 0);
#pragma unroll
      for (int i = 0; i < Traits::kTileN / 2; ++i)
        accums[first + i] = of_strip.applied(i, accums[first + i]);
    }
    release();
  }

 private:
  // This warp shares its scheduler with busy consumers, so a step must take few instructions.
  // With paired operands, each has half of the words.
  template <int Words, int Spacing, int Tensors>
  NK_DEVICE void load(int start, const char* const (&scales)[Tensors],
                      const ScaleStrides (&layouts)[Tensors], Tile tile, int first_line,
                      Steps steps) {
    constexpr int kWordsPerLane = (Words + kWarpSize - 1) / kWarpSize;
    constexpr int kTensorWords = Words / Tensors;
    static_assert(Words < kWarpSize || Words % kWarpSize == 0);
    if (lane_index() >= Words) return;
    const auto tensor = [](int i) {
      if constexpr (Tensors == 1) return 0;
      return ((Words <= kWarpSize ? lane_index() : 0) + i * kWarpSize) / kTensorWords;
    };
    const char* from[kWordsPerLane];
#pragma unroll
    for (int i = 0; i < kWordsPerLane; ++i) {
      const ScaleStrides& layout = layouts[tensor(i)];
      const int line = (lane_index() + i * kWarpSize - tensor(i) * kTensorWords) * Spacing;
      from[i] = scales[tensor(i)] + tile.outer_batch * layout.outer_batch_stride +
                tile.inner_batch * layout.inner_batch_stride + steps.first * layout.step_stride +
                layout.span.offset(first_line + line);
    }
#pragma unroll 1
    for (int count = kEachStep ? steps.count : 1; count > 0; --count) {
      const auto stage = stages_.producer_wait();
      const uint32_t to = stage.data + start + lane_index() * 4;
      if (scales[0]) {
#pragma unroll
        for (int i = 0; i < kWordsPerLane; ++i) {
          copy_word_async(to + i * kWarpSize * 4, from[i]);
          from[i] += layouts[tensor(i)].step_stride;
        }
        stage.full.arrive_after_copies();
      } else {
#pragma unroll
        for (int i = 0; i < kWordsPerLane; ++i) shared_at<float>(to + i * kWarpSize * 4) = 1;
        stage.full.arrive();
      }
    }
  }

  Stages stages_;
  typename Stages::Stage taken_;
};

}  // namespace nk::gemm
