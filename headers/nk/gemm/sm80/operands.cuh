// Copies tiles of A and B into shared memory, a step of 128 bytes along K at a time.
#pragma once

#include "nk/gemm/common/rasterization.cuh"
#include "nk/primitives/sm80/pipeline.cuh"
#include "nk/primitives/sm80/tile.cuh"

namespace nk::gemm {

// One tensor's tile: `Span` rows of A, or columns of B. Its own rows are as in global memory, or
// else are gathered from there.
template <class Element, bool IsKMajor, int Span, int Threads, bool Gathers = false,
          int Depth = kSlabRowBytes / sizeof(Element)>
class OperandCopier {
  static constexpr int kSize = sizeof(Element), kDepth = Depth;
  static constexpr int kColumns = IsKMajor ? kDepth : Span;

 public:
  using Slabs = SlabTile<IsKMajor ? Span : kDepth, kColumns * kSize, Threads>;
  static constexpr bool kIsKMajor = IsKMajor;

  // `strides` are in bytes, along the two batch axes and the rows.
  NK_DEVICE void start(const char* data, const int64_t* strides, const Tile& tile, int first,
                       int end, int first_k, int end_k) {
    const int row = (IsKMajor ? first : first_k) + Slabs::own_row();
    const int column = (IsKMajor ? first_k : first) + Slabs::own_byte() / kSize;
    from_ = data + tile.outer_batch * strides[0] + tile.inner_batch * strides[1] +
            (Gathers ? 0 : row * strides[2]) + int64_t{column} * kSize;
    rows_left_ = (IsKMajor ? end : end_k) - row;
    columns_left_ = (IsKMajor ? end_k : end) - column;
  }

  // After `start`.
  template <class Params>
  NK_DEVICE void find_rows(const Params& p, const Tile& tile) {
    if constexpr (Gathers) {
      if (tile.is_padding) rows_left_ = 0;
#pragma unroll
      for (int pass = 0; pass < Slabs::kPasses; ++pass) {
        const int down = pass * Slabs::kPassRows;
        rows_[pass] = down < rows_left_ ? p.row_indices[tile.row + Slabs::own_row() + down] : 0;
      }
    }
  }

  // One of the step's `shares`.
  NK_DEVICE void copy(uint32_t tile, const int64_t* strides, int share, int shares) const {
    const int bytes = min(columns_left_, kColumns) * kSize;
#pragma unroll
    for (int pass = 0; pass < Slabs::kPasses; ++pass) {
      if (pass % shares != share) continue;
      const int down = pass * Slabs::kPassRows;
      const int row = Gathers ? rows_[pass] : down;
      Slabs::copy(tile, pass, {from_ + row * strides[2], bytes}, down < rows_left_);
    }
  }

  NK_DEVICE void advance(const int64_t* strides) {
    from_ += IsKMajor ? kDepth * kSize : kDepth * strides[2];
    (IsKMajor ? columns_left_ : rows_left_) -= kDepth;
  }

 private:
  const char* from_;
  int rows_left_, columns_left_, rows_[Slabs::kPasses];
};

// A stage holds A's tile, and then one of B's for each product. Steps past the last read nothing.
template <class Traits>
class PortableOperands {
  using Params = typename Traits::Params;
  static constexpr int kProducts = Traits::Functor::kPaired ? 2 : 1;

 public:
  using A = OperandCopier<typename Traits::ElementA, Traits::kIsKMajorA, Traits::kTileM,
                          Traits::kThreads, Traits::kGathers>;
  using B = OperandCopier<typename Traits::ElementB, Traits::kIsKMajorB, Traits::kTileN / kProducts,
                          Traits::kThreads>;
  static constexpr int kStageBytes = A::Slabs::kBytes + kProducts * B::Slabs::kBytes;
  using Pipeline = CpAsyncPipeline<Traits::kStages, kStageBytes>;

  static NK_DEVICE uint32_t tile_b(uint32_t stage, int product) {
    return stage + A::Slabs::kBytes + product * B::Slabs::kBytes;
  }

  // Starts to fill all but the last stage.
  NK_DEVICE void start(const Params& p, const Tile& tile, Steps steps) {
    int first_k = steps.first * Traits::kTileK;
    int end_k = min(int64_t{steps.first + steps.count} * Traits::kTileK, int64_t{p.depth});
    if constexpr (Traits::kGroupsAlongK) {
      first_k = steps.group_start;
      end_k = first_k + steps.group_depth;
    }
    a_.start(p.a[0], p.a_strides, tile, tile.row, tile.end_row, first_k, end_k);
    a_.find_rows(p, tile);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      b_[i].start(p.b[i], p.b_strides + 3 * i, tile, tile.column, p.columns, first_k, end_k);
    }
#pragma unroll 1
    for (int index = 0; index < Traits::kStages - 1; ++index) copy(p, Pipeline::stage(index), 0, 1);
  }

  // The last of a step's shares ends it.
  NK_DEVICE void copy(const Params& p, uint32_t stage, int share, int shares) {
    a_.copy(stage, p.a_strides, share, shares);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      b_[i].copy(tile_b(stage, i), p.b_strides + 3 * i, shares - 1 - share, shares);
    }
    if (share < shares - 1) return;
    commit_copies();
    a_.advance(p.a_strides);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) b_[i].advance(p.b_strides + 3 * i);
  }

 private:
  A a_;
  B b_[kProducts];
};

}  // namespace nk::gemm
