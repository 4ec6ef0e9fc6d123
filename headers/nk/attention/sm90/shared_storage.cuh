// A Hopper attention kernel's shared memory: the pipelines through which its three roles talk.
#pragma once

#include "nk/attention/common/work.cuh"
#include "nk/primitives/sm90/pipeline.cuh"
#include "nk/primitives/sm90/tile.cuh"

namespace nk::attention {

template <class Traits>
class SharedStorage {
  using Element = typename Traits::Element;
  static constexpr int kConsumers = Traits::kConsumers;
  static constexpr int kSlab = kSlabRowBytes / sizeof(Element);
  static constexpr int whole_slabs(int columns) { return (columns + kSlab - 1) / kSlab * kSlab; }

 public:
  static constexpr int kStrips = Traits::kTileM / kMmaRows;
  using TileQ = OperandTile<Element, Major::K, kMmaRows, whole_slabs(Traits::kHeadDimQk)>;
  using TileK = OperandTile<Element, Major::K, Traits::kTileN, whole_slabs(Traits::kHeadDimQk)>;
  // FP8 values were transposed beforehand.
  static constexpr bool kIsFp8 = sizeof(Element) == 1;
  using TileV = OperandTile<Element, kIsFp8 ? Major::K : Major::MN,
                            kIsFp8 ? Traits::kHeadDimV : whole_slabs(Traits::kHeadDimV),
                            kIsFp8 ? whole_slabs(Traits::kTileN) : Traits::kTileN>;
  // The score functor's own tile, such as a bias. It is never completed if there is none.
  using TileStaged = OperandTile<typename Traits::Staged, Major::K, Traits::kTileM, Traits::kTileN>;

  // Each strip of queries has its own, so that its next ones need not wait for the others.
  using Queries = Pipeline<1, TileQ::kBytes>;
  // Keys and values share a pipeline, in the order of use, and on across tiles. That is K0, K1, V0,
  // K2, V1 if the values trail, and otherwise K0, V0, K1, V1.
  using Stages =
      Pipeline<Traits::kStages, (TileK::kBytes > TileV::kBytes ? TileK::kBytes : TileV::kBytes)>;
  using Staging = Pipeline<2, Traits::kStagedBytes>;
  // From one consumer to another, if they share their rows.
  using Handover = Pipeline<1, Traits::kHandoverBytes>;
  // Consumers hold two: the tile that they are finishing, and the one that they are starting.
  using Queue = Pipeline<4, sizeof(Work)>;

 private:
  static constexpr int kQueriesAt = Stages::kDataBytes;
  static constexpr int kStagingAt = kQueriesAt + kStrips * Queries::kDataBytes;
  static constexpr int kHandoverAt = kStagingAt + Staging::kDataBytes;
  static constexpr int kQueueAt = kHandoverAt + Handover::kDataBytes;
  static constexpr int kStagesBarriersAt = kQueueAt + Queue::kDataBytes;
  static constexpr int kQueriesBarriersAt = kStagesBarriersAt + Stages::kBarrierBytes;
  static constexpr int kStagingBarriersAt = kQueriesBarriersAt + kStrips * Queries::kBarrierBytes;
  static constexpr int kHandoverBarriersAt = kStagingBarriersAt + Staging::kBarrierBytes;
  static constexpr int kQueueBarriersAt = kHandoverBarriersAt + Handover::kBarrierBytes;
  static constexpr int kNearlyLoadedAt = kQueueBarriersAt + Queue::kBarrierBytes;

 public:
  static constexpr int kBytes = kNearlyLoadedAt + Barrier::kBytes;

  static NK_DEVICE Stages stages() { return {at(0), at(kStagesBarriersAt)}; }
  static NK_DEVICE Staging staging() { return {at(kStagingAt), at(kStagingBarriersAt)}; }
  static NK_DEVICE Handover handover() { return {at(kHandoverAt), at(kHandoverBarriersAt)}; }
  static NK_DEVICE Queue queue() { return {at(kQueueAt), at(kQueueBarriersAt)}; }
  static NK_DEVICE Queries queries(int consumer) {
    return {at(kQueriesAt + consumer * Queries::kDataBytes),
            at(kQueriesBarriersAt + consumer * Queries::kBarrierBytes)};
  }

  // A consumer calls `attend(work, keys)` for each tile in the queue, and then lets it go.
  template <class Attend>
  static NK_DEVICE void for_each_tile(Attend attend) {
    auto tiles = queue();
    // With the wait at the top of the loop, ptxas would take the warp to have diverged.
    auto stage = tiles.consumer_wait();
#pragma unroll 1
    while (true) {
      const Work& work = shared_at<Work>(stage.data);
      const KeyRange keys = {uniform(work.keys.first), uniform(work.keys.end)};
      if (keys.empty()) return;
      attend(work, keys);
      __syncwarp();
      Queue::consumer_release(stage);
      stage = tiles.consumer_wait();
    }
  }

  // The loader arrives here once for each long tile, when it is time to claim the next.
  static NK_DEVICE Barrier nearly_loaded() { return {at(kNearlyLoadedAt)}; }

  static NK_DEVICE void init() {
    constexpr int kConsumerWarps = kConsumers * kWarpsPerGroup;
    stages().init(kConsumerWarps);
    if constexpr (Traits::kStagedBytes > 0) staging().init(kConsumerWarps);
    if constexpr (Traits::kHandoverBytes > 0) handover().init(kWarpsPerGroup, kWarpsPerGroup);
    queue().init(kConsumerWarps + (Traits::kLoaders > 1 ? Traits::kLoaders : 0));
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) queries(strip).init(kWarpsPerGroup);
    nearly_loaded().init(1);
  }

 private:
  static NK_DEVICE uint32_t at(int offset) { return shared_memory() + offset; }
};

}  // namespace nk::attention
