// Moves results between accumulators and global memory, one warp and one chunk at a time.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/shared.cuh"
#include "nk/primitives/sm90/tile.cuh"

namespace nk {

// A warp's 16 rows of one slab, in registers. Values are numbered as in an Accumulator. A slab of
// bytes is half as wide as the others, and has the 64-byte swizzle.
template <class Element>
struct Chunk {
  static constexpr bool kWide = sizeof(Element) == 4, kOfBytes = sizeof(Element) == 1;
  static constexpr int kRowBytes = kOfBytes ? kSlabRowBytes / 2 : kSlabRowBytes;
  static constexpr int kColumns = kRowBytes / sizeof(Element);
  static constexpr int kValues = kColumns / 2;
  static constexpr int kWords = kValues * sizeof(Element) / 4;

  uint32_t words[kWords];

  // Rounds and sets values i and i + 1, for each even i in turn.
  template <class Number>
  NK_DEVICE void set_pair(int i, Number first, Number second) {
    if constexpr (kWide) {
      words[i] = __builtin_bit_cast(uint32_t, round_to<Element>(first));
      words[i + 1] = __builtin_bit_cast(uint32_t, round_to<Element>(second));
    } else if constexpr (kOfBytes) {
      uint16_t pair;
      if constexpr (!__is_class(Element)) {
        pair = __byte_perm(round_to<Element>(first), round_to<Element>(second), 0x40);
      } else {
        pair = pack<Element>(first, second);
      }
      words[i / 4] = i % 4 ? join_pairs(words[i / 4], pair) : pair;
    } else {
      words[i / 2] = pack<Element>(first, second);
    }
  }

  NK_DEVICE Element operator[](int i) const {
    if constexpr (kWide) {
      return __builtin_bit_cast(Element, words[i]);
    } else if constexpr (kOfBytes) {
      return __builtin_bit_cast(Element, static_cast<uint8_t>(words[i / 4] >> i % 4 * 8));
    } else {
      return {static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)};
    }
  }

  NK_DEVICE void write(uint32_t rows) const {
    if constexpr (kOfBytes) {
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const int at = place(Accumulator<kColumns>::row(i), Accumulator<kColumns>::column(i));
        shared_at<uint16_t>(rows + at) = words[i / 4] >> i % 4 * 8;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += kWide ? 2 : 4) {
        (kWide ? store_two_words : store_matrices)(rows + offset(i), words + i);
      }
    }
  }

  NK_DEVICE void read(uint32_t rows) {
    if constexpr (kOfBytes) {
      const auto pair = [&](int i) {
        const int at = place(Accumulator<kColumns>::row(i), Accumulator<kColumns>::column(i));
        return shared_at<uint16_t>(rows + at);
      };
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = join_pairs(pair(4 * i), pair(4 * i + 2));
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += kWide ? 2 : 4) {
        (kWide ? load_two_words : load_matrices)(words + i, rows + offset(i));
      }
    }
  }

  // For swap-AB: the slab holds the transpose of a whole warpgroup's chunks. Each 16 of its rows
  // start `stride` bytes after the last.
  NK_DEVICE void write_transposed(uint32_t slab, int stride, int warp) const {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      store_transposed_matrices(slab + i / 4 * stride + transposed_offset(warp), words + i);
    }
  }

  NK_DEVICE void read_transposed(uint32_t slab, int warp) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      load_transposed_matrices(words + i, slab + i * 4 * kSlabRowBytes + transposed_offset(warp));
    }
  }

  // Of an element in shared memory.
  static NK_DEVICE uint32_t place(uint32_t row, uint32_t column) {
    const uint32_t byte = column * sizeof(Element);
    return row * kRowBytes + (byte ^ (kOfBytes ? row / 2 % 4 : row % 8) * 16);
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

  static NK_DEVICE uint32_t transposed_offset(uint32_t warp) {
    static_assert(sizeof(Element) == 2);
    const int lane = lane_index();
    return slab_offset(lane / 16 * 8 + lane % 8, warp % kWarpsPerGroup * 2 + lane / 8 % 2);
  }
};

constexpr int kPanelColumns = 64;

// The chunks of 64 columns, so that elements of different sizes can be taken side by side.
template <class Element>
struct Panel {
  static constexpr int kChunkValues = Chunk<Element>::kValues;
  static constexpr int kChunks = kPanelColumns / Chunk<Element>::kColumns;

  Chunk<Element> chunks[kChunks];

  template <class Number>
  NK_DEVICE void set_pair(int i, Number first, Number second) {
    chunks[i / kChunkValues].set_pair(i % kChunkValues, first, second);
  }

  NK_DEVICE Element operator[](int i) const { return chunks[i / kChunkValues][i % kChunkValues]; }
};

// Sends a warp's chunks out through two buffers of its own, so that warps never wait for each
// other. A chunk is written to `free_buffer()`, and then sent in one of three ways.
class ChunkWriter {
  static constexpr int kBufferBytes = kWarpRows * kSlabRowBytes;
  static constexpr int kTransposedBoxRows = 8;  // a runtime width may end within a warp's rows

 public:
  static constexpr int kBytesPerWarp = 2 * kBufferBytes;

  NK_DEVICE ChunkWriter(uint32_t buffers, int warp) : buffers_(buffers + warp * kBytesPerWarp) {}

  NK_DEVICE uint32_t free_buffer() const {
    tma_store_wait<1>();
    __syncwarp();
    return buffers_ + current_;
  }

  NK_DEVICE void send(const TensorMap& map, BoxOrigin at) {
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) tma_store(map, at, buffers_ + current_);
    current_ ^= kBufferBytes;
  }

  // A warp's own rows would make runs of just 32 bytes in a transposed result. So a warpgroup's
  // warps write to each other's buffers, and each gets 16 whole columns of their chunks.
  template <class Element>
  NK_DEVICE void write_transposed(const Chunk<Element>& chunk, uint32_t warp) const {
    const uint32_t first_buffer = buffers_ + current_ - warp % kWarpsPerGroup * kBytesPerWarp;
    chunk.write_transposed(first_buffer, kBytesPerWarp, warp);
  }

  // After that. Their meeting also tells them that the other buffers are free for the next chunk.
  NK_DEVICE void send_transposed(const TensorMap& map, BoxOrigin at, int rows, int warp) {
    fence_async_proxy();
    tma_store_wait<0>();
    NamedBarrier<kWarpgroupSize>{1 + warp / kWarpsPerGroup}.sync();
    if (elect_one()) {
#pragma unroll
      for (int row = 0; row < kWarpRows; row += kTransposedBoxRows, at.row += kTransposedBoxRows) {
        if (row < rows) tma_store(map, at, buffers_ + current_ + row * kSlabRowBytes);
      }
    }
    current_ ^= kBufferBytes;
  }

  // Only the first `rows` and `columns`, where rows start and end on 16 bytes.
  template <class Element>
  NK_DEVICE void copy(Element* corner, int64_t row_stride, int rows, int columns) const {
    using Values = Chunk<Element>;
    constexpr int kLanesPerRow = Values::kRowBytes / sizeof(uint4);
    const int column = lane_index() % kLanesPerRow * (Values::kColumns / kLanesPerRow);
    __syncwarp();
#pragma unroll 1
    for (int row = lane_index() / kLanesPerRow; row < kWarpRows; row += kWarpSize / kLanesPerRow) {
      const uint4 unit = shared_at<uint4>(buffers_ + current_ + Values::place(row, column));
      if (row < rows && column < columns) {
        *reinterpret_cast<uint4*>(corner + row * row_stride + column) = unit;
      }
    }
    __syncwarp();
  }

  // The same, with any alignment and any strides. Each unrolled row adds to the build time.
  template <int UnrolledRows, class Element>
  NK_DEVICE void scatter(Element* corner, int64_t row_stride, int64_t column_stride, int rows,
                         int columns) const {
    using Values = Chunk<Element>;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < Values::kColumns; first += kWarpSize) {
      const int column = first + lane_index(), own_rows = column < columns ? rows : 0;
      Element* to = corner + column * column_stride;
#pragma unroll UnrolledRows
      for (int row = 0; row < kWarpRows; ++row, to += row_stride) {
        const Element value = shared_at<Element>(buffers_ + current_ + Values::place(row, column));
        if (row < own_rows) *to = value;
      }
    }
    __syncwarp();
  }

  // The block's shared memory must last until the stores have read it.
  NK_DEVICE void close() const { tma_store_wait<0>(); }

 private:
  uint32_t buffers_, current_ = 0;
};

}  // namespace nk
