// A tile in shared memory, as TMA writes it and wgmma reads it.
#pragma once

#include "nk/primitives/shared.cuh"
#include "nk/primitives/sm90/tma.cuh"
#include "nk/primitives/sm90/wgmma.cuh"

namespace nk {

enum class Delivery { kPlain, kReadOnce, kMulticast };

// An MMA operand of `Span` rows of A, or columns of B, by `Depth` along the summed axis.
// Its span may be `Tensors` equal runs, each from a tensor of its own.
template <class Element, Major Order, int Span, int Depth, int Tensors = 1>
struct OperandTile {
  static constexpr int kDepth = Depth, kTensors = Tensors, kTensorSpan = Span / Tensors;
  static constexpr bool kDepthIsContiguous = Order == Major::K;
  static constexpr int kRows = kDepthIsContiguous ? Span : Depth;
  static constexpr int kColumns = kDepthIsContiguous ? Depth : Span;
  static constexpr int kSlabColumns = kSlabRowBytes / sizeof(Element);
  static constexpr int kSlabs = kColumns / kSlabColumns;
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;
  static constexpr int kBytes = kSlabs * kSlabBytes;

  // A box is one slab of one tensor.
  static constexpr int kBoxes = kDepthIsContiguous ? kSlabs : kSlabs / Tensors;
  static constexpr int kBoxRows = kDepthIsContiguous ? kTensorSpan : kRows;
  static_assert(kColumns % kSlabColumns == 0 && kBoxRows % 8 == 0 && kBoxRows <= 256);

  // Loads one tensor's run. A multicast goes to the cluster's blocks in the mask `ranks`.
  template <Delivery How = Delivery::kPlain>
  static NK_DEVICE void load(uint32_t tile, const TensorMap& map, int span_start, int depth_start,
                             int inner_batch, int outer_batch, Barrier landed, uint16_t ranks = 0,
                             int tensor = 0) {
#pragma unroll
    for (int slab = 0; slab < kBoxes; ++slab) {
      const uint32_t to = tile + offset(tensor * kTensorSpan, 0) + slab * kSlabBytes;
      const BoxOrigin at = {(kDepthIsContiguous ? depth_start : span_start) + slab * kSlabColumns,
                            kDepthIsContiguous ? span_start : depth_start, inner_batch,
                            outer_batch};
      if constexpr (How == Delivery::kMulticast) {
        tma_multicast(to, map, at, landed, ranks);
      } else if constexpr (How == Delivery::kReadOnce) {
        tma_load(to, map, at, landed, evict_first());
      } else {
        tma_load(to, map, at, landed);
      }
    }
  }

  // The byte offset of an MMA's operand. `span` is a multiple of 64, or of 8 if it is K-major.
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
