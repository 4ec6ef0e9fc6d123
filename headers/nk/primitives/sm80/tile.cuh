// A tile in shared memory, as cp.async writes it and ldmatrix reads it.
#pragma once

#include "nk/primitives/shared.cuh"

namespace nk {

// Where a thread's copies of one row start, and how many bytes the row has from there on.
struct RowSource {
  const char* from;
  int bytes;
};

// A block of `Threads` fills it in passes over some of its rows. Elements that are `Widening` times
// as large here as in global memory land where the first of their units belongs.
template <int Rows, int RowBytes, int Threads, int Widening = 1>
struct SlabTile {
  static constexpr int kSlabs = (RowBytes + kSlabRowBytes - 1) / kSlabRowBytes;
  static constexpr int kSlabBytes = Rows * kSlabRowBytes, kBytes = kSlabs * kSlabBytes;
  static constexpr int kUnitsAcross = kSlabRowBytes / kUnitBytes;
  static constexpr int kThreadsPerRow = kUnitsAcross / Widening;
  static constexpr int kPassRows = Threads / kThreadsPerRow, kPasses = Rows / kPassRows;
  static_assert(Rows % kPassRows == 0);

  // Of this thread's first copy.
  static NK_DEVICE int own_row() { return fresh_thread_index() / kThreadsPerRow; }
  static NK_DEVICE int own_byte() { return fresh_thread_index() % kThreadsPerRow * kUnitBytes; }

  static NK_DEVICE uint32_t own_unit(uint32_t tile, int pass, int slab) {
    return tile +
           slab_offset(threadIdx.x / kThreadsPerRow, threadIdx.x % kThreadsPerRow * Widening) +
           pass * kPassRows * kSlabRowBytes + slab * kSlabBytes;
  }

  // What the row lacks becomes zero.
  static NK_DEVICE void copy(uint32_t tile, int pass, RowSource row, bool exists) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int skipped = slab * kSlabRowBytes / Widening;
      const int bytes = max(0, min(row.bytes - skipped, kUnitBytes));
      copy_unit_async(own_unit(tile, pass, slab), row.from + skipped, exists ? bytes : 0);
    }
  }

  // Reads 16 rows of two units as four matrices, whose order runs down first or across first.
  template <bool DownFirst, bool Transposes = false>
  static NK_DEVICE void read(uint32_t (&words)[4], uint32_t tile, int row, int unit) {
    const int matrix = lane_index() / 8;
    const int down = DownFirst ? matrix % 2 : matrix / 2;
    const int across = DownFirst ? matrix / 2 : matrix % 2;
    const uint32_t own = tile + slab_offset(lane_index() % 8 + down * 8, across);
    const uint32_t at = (own ^ unit % kUnitsAcross * kUnitBytes) +
                        unit / kUnitsAcross * kSlabBytes + row * kSlabRowBytes;
    Transposes ? load_transposed_matrices(words, at) : load_matrices(words, at);
  }
};

}  // namespace nk
