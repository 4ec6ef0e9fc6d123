// Moves weights between a checkpoint's tensors and our layout. No bit is lost either way.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/weights/checkpoint.cuh"
#include "nk/weights/layout.cuh"

namespace nk::weights {

template <class Traits>
class Repacker {
  using Params = typename Traits::Params;
  using Layout = typename Traits::Layout;
  static constexpr int kScaleBytes = sizeof(typename Layout::Scale);
  using ScaleBits =
      Conditional<kScaleBytes == 1, uint8_t, Conditional<kScaleBytes == 2, uint16_t, uint32_t>>;

 public:
  // Under an order, a launch that only sorts the columns comes first.
  static NK_DEVICE void pack(const Params& p) {
    wait_for_previous_kernel();
    if (p.only_sort) return for_each_place(p.matrices, 1, p.depth, [&](Place at) { sort(p, at); });
    const auto first = matrix(p, 0);
    const uint32_t rows = first.blocks_down() * kBlockRows, depth = first.steps() * kBlockDepth;
    for_each_place(p.matrices, rows, depth / Layout::kGroup, [&](Place at) { pack_group(p, at); });
    for_each_place(p.matrices, first.blocks_down(), first.steps() * Layout::kScalesAt / 4,
                   [&](Place at) { pack_word(p, at); });
    const Stored global(p, kGlobalScale);
    for_each_place(p.matrices, 1, 1, [&](Place at) {
      matrix(p, at.matrix).global_scale() = global ? __uint_as_float(global.read(at)) : p.number;
    });
  }

  static NK_DEVICE void unpack(const Params& p) {
    wait_for_previous_kernel();
    const auto position = [&](Place at) -> uint32_t {
      return p.is_ordered ? matrix(p, at.matrix).positions()[at.column] : at.column;
    };
    Stored(p, kData).fill(p.matrices, p.rows, p.depth, [&](Place at) {
      return matrix(p, at.matrix).code(at.row, position(at));
    });
    Stored(p, kScale).fill(p.matrices, p.rows, p.groups, [&](Place at) -> uint32_t {
      return matrix(p, at.matrix).template scale<ScaleBits>(at.row, at.column * Layout::kGroup);
    });
    Stored(p, kZero).fill(p.matrices, p.rows, p.groups, [&](Place at) -> uint32_t {
      return matrix(p, at.matrix).zero(at.row, at.column * Layout::kGroup);
    });
    Stored(p, kOrder).fill(p.matrices, 1, p.depth,
                           [&](Place at) { return position(at) / (p.depth / p.groups); });
    Stored(p, kGlobalScale).fill(p.matrices, 1, 1, [&](Place at) {
      return __float_as_uint(matrix(p, at.matrix).global_scale());
    });
  }

 private:
  static NK_DEVICE Matrix<Layout, char> matrix(const Params& p, uint32_t index) {
    return Matrix<Layout, char>(p.packed + index * p.packed_stride, p.rows, p.depth);
  }

  // A stable sort by group: each column counts those that go before it.
  static NK_DEVICE void sort(const Params& p, Place at) {
    const Stored order(p, kOrder);
    const uint32_t own = order.read(at);
    int position = 0;
    for (uint32_t other = 0; other < p.depth; ++other) {
      position += order.read({at.matrix, 0, other}) < own + (other < at.column);
    }
    matrix(p, at.matrix).positions()[at.column] = position;
    matrix(p, at.matrix).columns()[position] = at.column;
  }

  // Padding repeats the last row and the last group, and so does a group that spans all of K.
  static NK_DEVICE Place source_of_group(const Params& p, Place at) {
    return {at.matrix, min(at.row, p.rows - 1), min(at.column, p.groups - 1)};
  }

  static NK_DEVICE void pack_group(const Params& p, Place at) {
    const auto to = matrix(p, at.matrix);
    const uint32_t k = at.column * Layout::kGroup;
    to.template scale<ScaleBits>(at.row, k) = Stored(p, kScale).read(source_of_group(p, at));
    if (Layout::kHasZeros) to.zero(at.row, k) = Stored(p, kZero).read(source_of_group(p, at));
  }

  // `at` is a row of blocks, and a word among all of theirs.
  static NK_DEVICE void pack_word(const Params& p, Place at) {
    constexpr uint32_t kWords = Layout::kScalesAt / 4, kRegisters = Layout::kCodesPerWord / 2;
    const uint32_t index = at.column % kWords, first_k = at.column / kWords * kBlockDepth;
    const uint32_t lane = index / 4 % kWarpSize, word = index / (4 * kWarpSize) * 4 + index % 4;
    uint32_t bits = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < Layout::kCodesPerWord; ++i) {
      const uint32_t reg = word * kRegisters + i / 2;
      const uint32_t row = at.row * kBlockRows + lane / 4 + reg % 2 * 8;
      const uint32_t k = first_k + reg / 2 * 8 + lane % 4 * 2 + i % 2;
      bits |= code(p, {at.matrix, min(row, p.rows - 1), k}) << Layout::shift(reg, i % 2);
    }
    reinterpret_cast<uint32_t*>(matrix(p, at.matrix).block(at.row * kBlockRows, first_k))[index] =
        bits;
  }

  // Past the end of K, it is the code of 0.
  static NK_DEVICE uint32_t code(const Params& p, Place at) {
    if (at.column >= p.depth) {
      if (Layout::kHasZeros) return Stored(p, kZero).read({at.matrix, at.row, p.groups - 1});
      return Layout::kEncoding == Encoding::kUint4 ? kUsualZero : 0;
    }
    if (p.is_ordered) at.column = matrix(p, at.matrix).columns()[at.column];
    return Stored(p, kData).read(at);
  }
};

}  // namespace nk::weights
