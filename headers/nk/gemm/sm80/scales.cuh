// The scales of a warp's rows and columns. A lane reads every 32nd, and shuffles share them out.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/gemm/common/scaling.cuh"
#include "nk/gemm/sm80/accumulators.cuh"

namespace nk::gemm {

template <class Traits>
class PortableScales {
  using Params = typename Traits::Params;
  using Accums = WarpAccumulators<Traits>;
  using Strip = typename Accums::Strip;
  static constexpr int kRowWords = (Accums::kRows + kWarpSize - 1) / kWarpSize;
  static constexpr int kWords = kRowWords + (Accums::kColumns + kWarpSize - 1) / kWarpSize;

 public:
  NK_DEVICE PortableScales(const Params& p, const Tile& tile, int first_step, int warp) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const char* const scales = is_row(i) ? p.a_scales[0] : p.b_scales[product(i)];
      const ScaleStrides& at = layout(p, i);
      const int line =
          is_row(i) ? tile.row + Accums::first_row(warp) + i * kWarpSize + lane_index()
                    : tile.column + Accums::first_column(warp) + column(i) % Accums::kResultColumns;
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

  // Calls `use` with a strip, an index into it, and that value's scales of A and of B.
  template <class Use>
  NK_DEVICE void visit(Use use) const {
    float of_rows[Accums::kStrips][2];
#pragma unroll
    for (int i = 0; i < 2 * Accums::kStrips; ++i) {
      of_rows[i / 2][i % 2] = share(words_, 8 * i, lane_index() / 4);
    }
    float of_column;
#pragma unroll
    for (int pair = 0; pair < Strip::kSize / 2; ++pair) {
      const int upper = pair / 2 * 4 + pair % 2, first = pair / 2 * 8;
      if (Traits::kColumnGroup == 1 || 4 * pair % Accums::kResultColumns == 0) {
        of_column = share(words_ + kRowWords, first, Strip::column(upper) - first);
      }
#pragma unroll
      for (int i = 0; i < 2 * Accums::kStrips; ++i) {
        use(i / 2, upper + i % 2 * 2, of_rows[i / 2][i % 2], of_column);
      }
    }
  }

 private:
  static NK_DEVICE bool is_row(int word) { return word < kRowWords; }
  static NK_DEVICE int column(int word) {
    return ((word - kRowWords) * kWarpSize + lane_index()) % Accums::kColumns;
  }
  static NK_DEVICE int product(int word) { return column(word) / Accums::kResultColumns; }
  static NK_DEVICE const ScaleStrides& layout(const Params& p, int word) {
    return is_row(word) ? p.a_scale_strides[0] : p.b_scale_strides[product(word)];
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
