// How the decode kernel's four warps divide a tile of keys, and its shared memory.
#pragma once

#include "nk/attention/common/exp_sum.cuh"
#include "nk/attention/common/kv_rows.cuh"
#include "nk/attention/common/work.cuh"
#include "nk/primitives/accumulator.cuh"

namespace nk::attention {

// Every warp has the same 16 rows of queries. A team of warps takes a run of each tile's keys. Its
// members take turns along the head, 16 columns each, so that Q and the output fit in their
// registers. Up to a head size of 128, a team is one warp, and never waits for another.
template <class Traits>
struct DecodeLayout {
  static constexpr int kTeamWarps = Traits::kTeamWarps, kTeams = kWarpsPerGroup / kTeamWarps;
  static constexpr int kTeamKeys = Traits::kTileN / kTeams;

  // In a stage, each team has the slabs of its keys, and then those of its values. They stay as
  // they are stored.
  template <Side Which>
  static constexpr int kRowBytes =
      (Which == kKeys ? Traits::kHeadDimQk : Traits::kHeadDimV) * sizeof(typename Traits::Stored);
  template <Side Which>
  static constexpr int kSlabs = (kRowBytes<Which> + kSlabRowBytes - 1) / kSlabRowBytes;
  static constexpr int kSlabBytes = kTeamKeys * kSlabRowBytes;
  static constexpr int kValuesAt = Traits::kIsLatent ? 0 : kSlabs<kKeys> * kSlabBytes;
  static constexpr int kTeamSlabs = kSlabs<kKeys> + (Traits::kIsLatent ? 0 : kSlabs<kValues>);
  static constexpr int kTeamBytes = kTeamSlabs * kSlabBytes, kStageBytes = kTeams * kTeamBytes;

  // At the end, each row of each team takes the stages' place. The padding spreads them over banks.
  struct alignas(32) Result {
    float sums[Traits::kHeadDimV];
    ExpSum total;
  };
  static constexpr int kResultBytes = kTeams * kWarpRows * sizeof(Result);
  static constexpr int kPipelineBytes = Traits::kStages * kStageBytes;

  // After the stages come the members' partial scores, a unit for each thread's prefetches, and
  // the Work.
  static constexpr int kScoresAt = kPipelineBytes > kResultBytes ? kPipelineBytes : kResultBytes;
  static constexpr int kWarpScoreBytes = kTeamWarps > 1 ? kWarpRows * kTeamKeys * sizeof(float) : 0;
  static constexpr int kUnreadAt = kScoresAt + kWarpsPerGroup * kWarpScoreBytes;
  static constexpr int kWorkAt = kUnreadAt + kWarpgroupSize * kUnitBytes;
  static constexpr int kBytes = kWorkAt + sizeof(Work);

  static NK_DEVICE Work& work() { return shared_at<Work>(shared_memory() + kWorkAt); }
  static NK_DEVICE void sync_team() { kTeamWarps > 1 ? __syncthreads() : __syncwarp(); }

  int team, member;

  NK_DEVICE explicit DecodeLayout(int warp) : team(warp / kTeamWarps), member(warp % kTeamWarps) {}

  NK_DEVICE int first_key() const { return team * kTeamKeys; }

  NK_DEVICE uint32_t slabs(int stage) const {
    return shared_memory() + stage * kStageBytes + team * kTeamBytes;
  }
};

}  // namespace nk::attention
