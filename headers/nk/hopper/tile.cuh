// A tile in shared memory, as TMA writes it and wgmma reads it.
#pragma once

#include "nk/primitives/shared.cuh"
#include "nk/primitives/tma.cuh"
#include "nk/primitives/wgmma.cuh"

namespace nk {

// An MMA operand of `Span` rows of A, or columns of B, by `Depth` along the summed axis.
// Its span may be `Parts` equal runs, each from a tensor of its own. `Sharers` blocks of a cluster
// need the same tile: each loads a share of every part, and multicasts it.
template <class Element, Major Order, int Span, int Depth, int Sharers = 1, int Parts = 1>
struct OperandTile {
  static constexpr bool kDepthIsContiguous = Order == Major::K;
  static constexpr int kRows = kDepthIsContiguous ? Span : Depth;
  static constexpr int kColumns = kDepthIsContiguous ? Depth : Span;
  static constexpr int kSlabColumns = kSlabRowBytes / sizeof(Element);
  static constexpr int kSlabs = kColumns / kSlabColumns;
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;
  static constexpr int kBytes = kSlabs * kSlabBytes;

  // Sharers take whole slabs where those divide evenly, and otherwise some rows of every slab.
  static constexpr int kPartSlabs = kDepthIsContiguous ? kSlabs : kSlabs / Parts;
  static constexpr int kPartRows = kDepthIsContiguous ? kRows / Parts : kRows;
  static constexpr bool kShareBySlabs = kPartSlabs % Sharers == 0;
  static constexpr int kBoxes = kShareBySlabs ? kPartSlabs / Sharers : kPartSlabs;
  static constexpr int kBoxRows = kShareBySlabs ? kPartRows : kPartRows / Sharers;
  static_assert(kColumns % kSlabColumns == 0 && kBoxRows % 8 == 0 && kBoxRows <= 256);

  // Loads this block's share of a part. `landed` receives the whole part, from all the sharers.
  template <bool IsReadOnce = false>
  static NK_DEVICE void load(uint32_t tile, const TensorMap& map, int span_start, int depth_start,
                             int inner_batch, int outer_batch, Barrier landed, int sharer = 0,
                             uint16_t sharer_mask = 0, int part = 0) {
    const int row = kShareBySlabs ? 0 : sharer * kBoxRows;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int slab = kShareBySlabs ? sharer * kBoxes + box : box;
      const uint32_t to =
          tile + offset(part * Span / Parts, 0) + slab * kSlabBytes + row * kSlabRowBytes;
      const BoxOrigin at = {(kDepthIsContiguous ? depth_start : span_start) + slab * kSlabColumns,
                            (kDepthIsContiguous ? span_start : depth_start) + row, inner_batch,
                            outer_batch};
      if constexpr (Sharers > 1) {
        tma_multicast(to, map, at, landed, sharer_mask);
      } else if constexpr (IsReadOnce) {
        tma_load(to, map, at, landed, evict_first());
      } else {
        tma_load(to, map, at, landed);
      }
    }
  }

  // The byte offset of an MMA's operand. `span` is a multiple of 64, and `depth` of an MMA's.
  static NK_DEVICE int offset(uint32_t span, uint32_t depth) {
    const uint32_t row = kDepthIsContiguous ? span : depth;
    const uint32_t column = kDepthIsContiguous ? depth : span;
    return column / kSlabColumns * kSlabBytes + row * kSlabRowBytes +
           column % kSlabColumns * sizeof(Element);
  }

  // The byte offset of any element.
  static NK_DEVICE int swizzled_offset(uint32_t span, uint32_t depth) {
    return offset(span, depth) ^ (kDepthIsContiguous ? span : depth) % 8 * 16;
  }

  static NK_DEVICE uint64_t descriptor(uint32_t tile, int span, int depth) {
    return mma_descriptor<kSlabBytes>(tile, offset(span, depth));
  }
};

}  // namespace nk
