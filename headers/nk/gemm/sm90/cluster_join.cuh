// Split-K with no second kernel. The blocks of a cluster each take one split of a tile, and add
// their accumulators through distributed shared memory.
#pragma once

#include "nk/primitives/shared.cuh"
#include "nk/primitives/sm90/barrier.cuh"

namespace nk::gemm {

// The first block finishes the results of the first `OwnedWarps` warps, and the second any others.
// Returns whether this one owns `warp`. It adds the splits in the second kernel's order, and so
// gets the same bits. All live warps must call it, once they have no other use for the `RoomBytes`
// at the start of shared memory. Each has an unused barrier of its own.
template <int OwnedWarps, int MostSplits, int RoomBytes, class Accums>
NK_DEVICE bool join_splits(Accums& accums, Barrier landed, int warp) {
  constexpr int kUnits = sizeof(Accums) / kUnitBytes, kStride = kWarpSize * kUnitBytes;
  constexpr int kWarpBytes = kUnits * kStride, kSplitBytes = OwnedWarps * kWarpBytes;
  static_assert((MostSplits - 1) * kSplitBytes <= RoomBytes);
  const auto unit = [&](int i) {
    return accums.strips[4 * i / Accums::Strip::kSize].values + 4 * i % Accums::Strip::kSize;
  };
  const int owner = warp / OwnedWarps, others = MostSplits == 2 ? 1 : gridDim.y - 1;
  uint32_t slot = shared_memory() + warp % OwnedWarps * kWarpBytes + lane_index() * kUnitBytes;

  if (elect_one()) {
    landed.init(1);
    landed.arrive_expecting(others * kWarpBytes);
  }
  publish_barriers<2>();
  if (blockIdx.y != owner) {
    const Barrier theirs = {in_block(landed.address, owner)};
    slot = in_block(slot + (blockIdx.y - !owner) * kSplitBytes, owner);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) theirs.send_unit(slot + i * kStride, unit(i));
    return false;
  }
  landed.wait(0);
#pragma unroll 1
  for (int other = 0; other < others; ++other, slot += kSplitBytes) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const auto sums = shared_at<AlignedArray<float, 4>>(slot + i * kStride);
#pragma unroll
      for (int j = 0; j < 4; ++j) unit(i)[j] += sums.values[j];
    }
  }
  return true;
}

}  // namespace nk::gemm
