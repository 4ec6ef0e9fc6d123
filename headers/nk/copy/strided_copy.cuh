// Copies between two strided views of one shape. Axis 0 is the destination's innermost.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk::copy {

// A block moves a piece of axes 0 and 1 at a time: rows of a warp's length, or, where axis 1 is the
// source's innermost, a square that is transposed in shared memory.
template <class Traits>
class StridedCopy {
  using Params = typename Traits::Params;
  using From = typename Traits::From;
  using To = typename Traits::To;
  static constexpr int kWarps = Traits::kWarps, kSide = Traits::kSide, kRun = Traits::kRunLength;

  struct Piece {
    const From* from;
    To* to;
    int extents[2];
  };

 public:
  static NK_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int64_t index = blockIdx.x; index < p.pieces; index += gridDim.x) {
      const Piece piece = find(p, index);
      if (p.transposes) {
        transpose_square(p, piece);
      } else if (p.steps[0] < kRun) {
        copy_rows<kRun / 2, 2>(p, piece);
      } else {
        copy_rows<kRun, 1>(p, piece);
      }
    }
  }

 private:
  static NK_DEVICE Piece find(const Params& p, uint64_t index) {
    Piece piece = {p.source, p.destination};
#pragma unroll 1
    for (int axis = 0; axis < p.rank; ++axis) {
      const int64_t first = index % p.counts[axis] * p.steps[axis];
      index /= p.counts[axis];
      piece.from += first * p.source_strides[axis];
      piece.to += first * p.destination_strides[axis];
      const int extent = min(p.shape[axis] - first, p.steps[axis]);
      if (axis == 0) piece.extents[0] = extent;
      if (axis == 1) piece.extents[1] = extent;
    }
    return piece;
  }

  // A warp takes `Run` columns of `Rows` rows. With a single row, the warps take its runs in turn.
  template <int Run, int Rows>
  static NK_DEVICE void copy_rows(const Params& p, Piece piece) {
    const int warp = warp_index(), row = p.steps[1] > 1 ? warp * Rows : 0;
    const int first = (p.steps[1] > 1 ? 0 : warp * Run) + lane_index();
    const auto for_each = [&](auto* data, const int64_t* strides, auto visit) {
      data += row * strides[1] + first * strides[0];
#pragma unroll
      for (int down = 0; down < Rows; ++down, data += strides[1]) {
        const int left = row + down < piece.extents[1] ? piece.extents[0] - first : 0;
        auto* at = data;
#pragma unroll
        for (int i = 0; i < Run; i += kWarpSize, at += kWarpSize * strides[0])
          visit(at, (down * Run + i) / kWarpSize, i < left);
      }
    };
    From values[Rows * Run / kWarpSize];
    for_each(piece.from, p.source_strides,
             [&](const From* from, int i, bool exists) { values[i] = exists ? *from : From{}; });
    for_each(piece.to, p.destination_strides, [&](To* to, int i, bool exists) {
      if (exists) *to = Traits::convert(values[i]);
    });
  }

  static NK_DEVICE void transpose_square(const Params& p, Piece piece) {
    constexpr int kLines = kWarps * kWarpSize / kSide;
    // A row takes an odd number of banks, so a column meets them all.
    __shared__ From square[kSide][kSide + (sizeof(From) < 4 ? 4 / sizeof(From) : 1)];
    const int along = threadIdx.x % kSide, line = threadIdx.x / kSide;
    const From* from = piece.from + along * p.source_strides[1] + line * p.source_strides[0];
    To* to = piece.to + along * p.destination_strides[0] + line * p.destination_strides[1];
    const int to_read = along < piece.extents[1] ? piece.extents[0] - line : 0;
    const int to_write = along < piece.extents[0] ? piece.extents[1] - line : 0;
    From values[kSide / kLines];
#pragma unroll
    for (int i = 0; i < kSide; i += kLines, from += kLines * p.source_strides[0]) {
      values[i / kLines] = i < to_read ? *from : From{};
    }
#pragma unroll
    for (int i = 0; i < kSide; i += kLines) square[line + i][along] = values[i / kLines];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSide; i += kLines, to += kLines * p.destination_strides[1]) {
      if (i < to_write) *to = Traits::convert(square[along][line + i]);
    }
    __syncthreads();
  }
};

}  // namespace nk::copy
