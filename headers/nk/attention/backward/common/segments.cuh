// Where each sequence lies in the operands, and in the backward pass's scratch memory.
#pragma once

#include "nk/attention/common/lengths.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::attention::backward {

enum Axis { kQueries, kKeys };

// Each axis has two operands. Q and K make the scores, and dO and V make dP.
enum Product { kScores, kValues };
enum Gradient { kDq, kDk, kDv };

// A sequence, with its padding. The tokens before the first varlen sequence are one more segment,
// which is all padding, and so are those after the last.
struct Segment {
  Sequence sequence;
  uint32_t index;
  int entry;              // along the tensors' batch axis
  int first[2], room[2];  // in tokens, by axis
};

// Along each axis, the tiles of all segments are numbered in one run. A varlen segment's start at
// `first / size + index`, which needs no prefix sum, and leaves at most one number unused.
template <class Traits>
struct Segments {
  using Params = typename Traits::Params;

  static NK_DEVICE uint32_t of_sequence(int b) { return b + Traits::kIsVarlen; }

  static NK_DEVICE Segment read(const Params& p, uint32_t index, int h) {
    Segment at = {{0, h, 0, 0, 0, 0}, index, int(index), {0, 0}, {p.seq_q, p.seq_kv}};
    int b = index;
    if constexpr (Traits::kIsVarlen) {
      at.entry = 0;
#pragma unroll
      for (int axis = 0; axis < 2; ++axis) {
        at.first[axis] = p.cuts[axis][index];
        at.room[axis] = p.cuts[axis][index + 1] - at.first[axis];
      }
      if (--b < 0 || b >= p.batch) return at;
    }
    at.sequence = read_sequence(p, b, h, at.room[kQueries], at.room[kKeys]);
    return at;
  }

  static NK_DEVICE uint32_t first_tile(const Params& p, const Segment& at, Axis axis,
                                       uint32_t size) {
    if constexpr (Traits::kIsVarlen) return at.first[axis] / size + at.index;
    return at.index * divide_up(at.room[axis], size);
  }

  // By a whole warp. `row` becomes the tile's first, within the segment, and may be past its room.
  static NK_DEVICE Segment holding(const Params& p, Axis axis, uint32_t size, uint32_t tile, int h,
                                   int& row) {
    uint32_t index;
    if constexpr (Traits::kIsVarlen) {
      const auto is_past = [&](uint32_t i) { return p.cuts[axis][i + 1] / size + i + 1 > tile; };
      index = first_where(p.batch + 1, is_past);
    } else {
      index = tile / divide_up(axis == kQueries ? p.seq_q : p.seq_kv, size);
    }
    const Segment at = read(p, index, h);
    row = (tile - first_tile(p, at, axis, size)) * size;
    return at;
  }
};

// Where the row of a gradient starts that holds this token of a segment.
template <class To, class Params>
NK_DEVICE To* gradient_row(const Params& p, Gradient which, const Segment& at, int head, int row) {
  const int64_t* const strides = p.gradient_strides + 3 * which;
  const int token = at.first[which == kDq ? kQueries : kKeys] + row;
  return static_cast<To*>(p.gradients[which]) + at.entry * strides[0] + head * strides[1] +
         token * strides[2];
}

}  // namespace nk::attention::backward
