// The scales of a warp's rows and columns. A lane reads every 32nd, and shuffles share them out.
#pragma once

#include "nk/gemm/patches.cuh"
#include "nk/gemm/portable_sums.cuh"
#include "nk/gemm/scaling.cuh"

namespace nk::gemm {

template <class Traits>
class PortableScales {
  using Params = typename Traits::Params;
  using Sums = WarpSums<Traits>;
  using Strip = typename Sums::Strip;
  static constexpr int kRowWords = (Sums::kRows + kWarpSize - 1) / kWarpSize;
  static constexpr int kWords = kRowWords + (Sums::kColumns + kWarpSize - 1) / kWarpSize;

 public:
  NK_DEVICE PortableScales(const Params& p, const Tile& tile, int first_step, int warp) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const char* const scales = is_row(i) ? p.a_scales[0] : p.b_scales[product(i)];
      const ScaleLayout& at = layout(p, i);
      const int line =
          is_row(i) ? tile.row + Sums::first_row(warp) + i * kWarpSize + lane_index()
                    : tile.column + Sums::first_column(warp) + column(i) % Sums::kResultColumns;
      const int64_t offset = tile.outer_batch * at.outer_batch_stride +
                             tile.inner_batch * at.inner_batch_stride +
                             first_step * at.step_stride + at.span.offset(line);
      from_[i] = scales ? scales + offset : nullptr;
    }
  }

  // Those of the next step. An operand with none has a stride of 0.
  NK_DEVICE void read(const Params& p) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words_[i] = from_[i] ? *reinterpret_cast<const float*>(from_[i]) : 1;
      from_[i] += layout(p, i).step_stride;
    }
  }

  // Calls `use` with a strip, an index into it, and that sum's scales of A and of B.
  template <class Use>
  NK_DEVICE void visit(Use use) const {
    float of_rows[Sums::kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * Sums::kStrips; ++i) {
      of_rows[i / 2][i % 2] = share(words_, 8 * i, lane_index() / 4);
    }
    float of_column;
#pragma unroll
    for (int pair = 0; pair < Strip::kSize / 2; ++pair) {
      const int upper = pair / 2 * 4 + pair % 2, first = pair / 2 * 8;
      if (Traits::kColumnGroup == 1 || 4 * pair % Sums::kResultColumns == 0) {
        of_column = share(words_ + kRowWords, first, Strip::column(upper) - first);
      }
#pragma unroll
      for (int i = 0; i < 2 * Sums::kStrips; ++i) {
        use(i / 2, upper + i % 2 * 2, of_rows[i / 2][i % 2], of_column);
      }
    }
  }

 private:
  static NK_DEVICE bool is_row(int word) { return word < kRowWords; }
  static NK_DEVICE int column(int word) {
    return ((word - kRowWords) * kWarpSize + lane_index()) % Sums::kColumns;
  }
  static NK_DEVICE int product(int word) { return column(word) / Sums::kResultColumns; }
  static NK_DEVICE const ScaleLayout& layout(const Params& p, int word) {
    return is_row(word) ? p.a_scale_layouts[0] : p.b_scale_layouts[product(word)];
  }

  // Of line `first + within`, where `first` is a multiple of 8.
  static NK_DEVICE float share(const float* words, int first, int within) {
    return __shfl_sync(kAllLanes, words[first / kWarpSize], first % kWarpSize + within);
  }

  const char* from_[kWords];
  float words_[kWords] = {};
};

struct NoScales {
  template <class... Any>
  NK_DEVICE NoScales(const Any&...) {}
};

}  // namespace nk::gemm
