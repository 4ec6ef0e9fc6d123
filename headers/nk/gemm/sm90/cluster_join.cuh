// Split-K with no second kernel. The two blocks of a cluster each take half of one tile's steps,
// and add their accumulators through distributed shared memory.
#pragma once

#include "nk/primitives/shared.cuh"
#include "nk/primitives/sm90/barrier.cuh"

namespace nk::gemm {

// Each block finishes the results of half of the warps, and this says whether `warp` is one of its
// own. All live warps must call it, once they have no other use for the `RoomBytes` at the start of
// shared memory. Each has an unused barrier of its own.
template <int RoomBytes, class Accums>
NK_DEVICE bool join_halves(Accums& accums, Barrier landed, int warp) {
  constexpr int kUnits = sizeof(Accums) / kUnitBytes, kStride = kWarpSize * kUnitBytes;
  constexpr int kShare = Accums::kWarps / 2, kWarpBytes = kUnits * kStride;
  static_assert(kShare * kWarpBytes <= RoomBytes);
  const auto unit = [&](int i) {
    return accums.strips[4 * i / Accums::Strip::kSize].values + 4 * i % Accums::Strip::kSize;
  };
  const int owner = warp / kShare;
  const uint32_t slot = shared_memory() + warp % kShare * kWarpBytes + lane_index() * kUnitBytes;

  if (elect_one()) {
    landed.init(1);
    landed.arrive_expecting(kWarpBytes);
  }
  publish_barriers<2>();
  if (blockIdx.x % 2 != owner) {
    const Barrier theirs = {in_block(landed.address, owner)};
#pragma unroll
    for (int i = 0; i < kUnits; ++i) theirs.send_unit(in_block(slot, owner) + i * kStride, unit(i));
    return false;
  }
  landed.wait(0);
#pragma unroll
  for (int i = 0; i < kUnits; ++i) {
    const auto sums = shared_at<AlignedArray<float, 4>>(slot + i * kStride);
#pragma unroll
    for (int j = 0; j < 4; ++j) unit(i)[j] += sums.values[j];
  }
  return true;
}

}  // namespace nk::gemm
