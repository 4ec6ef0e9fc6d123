// How the decode kernel's four warps divide a tile of keys, and its shared memory.
#pragma once

#include "nk/attention/common/kv_rows.cuh"
#include "nk/attention/common/work.cuh"
#include "nk/primitives/accumulator.cuh"

namespace nk::attention {

// Every warp has the same 16 rows of queries. A team of warps takes a run of each tile's keys. Its
// members each take a slice of the head, so that Q and the output fit in their registers. Up to a
// head size of 128, a team is one warp, and never waits for another.
template <class Traits>
struct DecodeLayout {
  using Stored = typename Traits::Stored;
  static constexpr int kTeamWarps = Traits::kTeamWarps, kTeams = kWarpsPerGroup / kTeamWarps;
  static constexpr int kTeamKeys = Traits::kTileN / kTeams;
  static constexpr int kDepth = Traits::kHeadDimQk / kTeamWarps;
  static constexpr int kWidth = Traits::kHeadDimV / kTeamWarps;

  // A row of a stage holds a key and then its value, as they are stored. It is padded to an odd
  // number of units, so that no two of ldmatrix's rows share a bank.
  static constexpr int kKeyBytes = Traits::kHeadDimQk * sizeof(Stored);
  static constexpr int kValueBytes = Traits::kHeadDimV * sizeof(Stored);
  static constexpr int kValuesAt = Traits::kIsLatent ? 0 : kKeyBytes;
  static constexpr int kRowBytes =
      (Traits::kIsLatent ? kKeyBytes : kKeyBytes + kValueBytes) | kUnitBytes;
  static constexpr int kStageBytes = Traits::kTileN * kRowBytes;

  // The stages come first, then the members' partial scores, and then the Work.
  static constexpr int kScoresAt = Traits::kStages * kStageBytes;
  static constexpr int kWarpScoreBytes = kTeamWarps > 1 ? kWarpRows * kTeamKeys * sizeof(float) : 0;
  static constexpr int kWorkAt = kScoresAt + kWarpsPerGroup * kWarpScoreBytes;
  static constexpr int kBytes = kWorkAt + sizeof(Work);

  static NK_DEVICE void sync_team() { kTeamWarps > 1 ? __syncthreads() : __syncwarp(); }
};

}  // namespace nk::attention
