// Decoding is bound by memory, which would stand idle while the planner runs. So a warp guesses its
// block's first keys, and brings them into L2 until the real work arrives.
#pragma once

#include "nk/attention/sm90/kv_loads.cuh"
#include "nk/attention/sm90/shared_storage.cuh"

namespace nk::attention {

// Earlier kernels may still be writing the lengths and the page table. A stale value only makes a
// poor guess, and is read past L1 so that no later load sees it.
template <class Traits>
class KvPrefetch {
  using Params = typename Traits::Params;
  using Smem = SharedStorage<Traits>;
  static constexpr int kTileN = Traits::kTileN;
  static constexpr int kStepBytes = Smem::TileK::kBytes + Smem::TileV::kBytes;

  static constexpr int kMostBytes = 160 * 1024;
  // About an SM's share of memory's rate. Any faster, and the planner's loads would queue.
  static constexpr int kCyclesPerKibibyte = 80;

 public:
  static NK_DEVICE void run(const Params& p) {
    if (p.prefetched_groups == 0) return;
    const uint32_t splits = max(gridDim.x / p.prefetched_groups, 1u), group = blockIdx.x / splits;
    if (group >= p.prefetched_groups) return;
    const int b = group / p.groups, h = group % p.groups * p.group_heads;
    const int end = guess_length(p, b), first = max(end - p.seq_q - p.left, 0) & -p.key_alignment;
    int key = first + divide_up(end - first, kTileN) * (blockIdx.x % splits) / splits * kTileN;
#pragma unroll 1
    for (int bytes = 0; bytes < kMostBytes && key < end; bytes += kStepBytes, key += kTileN) {
      const BoxOrigin at = find_rows(p, b, key, end);
      if (!fetch<typename Smem::TileK>(p.kv[kKeys], at, h / p.heads_per_k)) return;
      if (!fetch<typename Smem::TileV>(p.kv[kValues], at, h / p.heads_per_v)) return;
    }
  }

 private:
  static NK_DEVICE int guess_length(const Params& p, int b) {
    if (!p.seq_len_kv) return p.seq_kv;
    // Of an int64, the low half will do.
    const int given =
        *reinterpret_cast<const volatile int*>(p.seq_len_kv + b * p.length_strides[1]);
    return max(0, min(given, p.seq_kv));
  }

  // This lane's box of a tile, whose last coordinate is negative if it has none.
  static NK_DEVICE BoxOrigin find_rows(const Params& p, int b, int first, int end) {
    if constexpr (Traits::kIsPaged) {
      const auto run = find_run<kTileN, volatile int>(p, {first, end, 0, b});
      return {0, run.within, 0, run.page};
    }
    return {0, first, 0, lane_index() == 0 ? b : -1};
  }

  // False once there is real work.
  template <class Tile>
  static NK_DEVICE bool fetch(const TensorMap& map, BoxOrigin at, int head) {
    const uint32_t started = clock();
    if (at.outer_batch >= 0) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        prefetch_to_l2(map, {slab * Tile::kSlabColumns, at.row, head, at.outer_batch});
      }
    }
    do {
      if (__any_sync(kAllLanes, Smem::queue().is_ready())) return false;
    } while (uniform(uint32_t(clock()) - started < Tile::kBytes / 1024 * kCyclesPerKibibyte));
    return true;
  }
};

}  // namespace nk::attention
