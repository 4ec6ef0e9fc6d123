// Moves results between accumulators and global memory, one warp and one chunk at a time.
#pragma once

#include "nk/hopper/tile.cuh"
#include "nk/primitives/grid.cuh"
#include "nk/primitives/shared.cuh"

namespace nk {

// A warp's 16 rows of one slab, in registers. Values are numbered as in an Accumulator.
template <class Element>
struct Chunk {
  static constexpr int kColumns = kSlabRowBytes / sizeof(Element);
  static constexpr int kValues = kColumns / 2;
  static constexpr int kBytes = kWarpRows * kSlabRowBytes;
  static constexpr int kWords = 16;
  static constexpr bool kWide = sizeof(Element) == 4;

  uint32_t words[kWords];

  // Sets values i and i + 1, for an even i.
  NK_DEVICE void set_pair(int i, float first, float second) {
    if constexpr (kWide) {
      words[i] = __float_as_uint(first);
      words[i + 1] = __float_as_uint(second);
    } else {
      words[i / 2] = pack<Element>(first, second);
    }
  }

  NK_DEVICE float2 pair(int i) const {
    if constexpr (kWide) {
      return {__uint_as_float(words[i]), __uint_as_float(words[i + 1])};
    } else {
      return unpack<Element>(words[i / 2]);
    }
  }

  NK_DEVICE void write(uint32_t rows) const {
#pragma unroll
    for (int i = 0; i < kWords; i += kWide ? 2 : 4) {
      (kWide ? store_two_words : store_matrices)(rows + offset(i), words + i);
    }
  }

  NK_DEVICE void read(uint32_t rows) {
#pragma unroll
    for (int i = 0; i < kWords; i += kWide ? 2 : 4) {
      (kWide ? load_two_words : load_matrices)(words + i, rows + offset(i));
    }
  }

 private:
  // The address that this lane supplies to move the words from `word` on.
  static NK_DEVICE uint32_t offset(int word) {
    const int lane = lane_index();
    if constexpr (kWide) {
      return slab_offset(lane / 4 + word / 2 % 2 * 8, word / 4 * 2 + lane % 4 / 2) + lane % 2 * 8;
    } else {
      return slab_offset(lane % 16, word / 2 + lane / 16);
    }
  }
};

// Sends a warp's chunks out through two buffers of its own, so that warps never wait for each
// other.
template <class Element>
class ChunkWriter {
 public:
  static constexpr int kBytesPerWarp = 2 * Chunk<Element>::kBytes;

  NK_DEVICE ChunkWriter(uint32_t buffers, int warp) : buffers_(buffers + warp * kBytesPerWarp) {}

  NK_DEVICE void store(const Chunk<Element>& chunk, const TensorMap& map, BoxOrigin at) {
    const uint32_t buffer = buffers_ + turn_;
    turn_ ^= Chunk<Element>::kBytes;
    tma_store_wait<1>();
    __syncwarp();
    chunk.write(buffer);
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) tma_store(map, at, buffer);
  }

  // The block's shared memory must last until the stores have read it.
  NK_DEVICE void close() const { tma_store_wait<0>(); }

 private:
  uint32_t buffers_, turn_ = 0;
};

}  // namespace nk
