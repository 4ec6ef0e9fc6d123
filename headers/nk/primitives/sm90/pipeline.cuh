// A pipeline of shared-memory stages that a producer fills and whole warps drain.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/sm90/barrier.cuh"

namespace nk {

// Each stage has two barriers. `full` ends a phase when the producer has arrived and its bytes have
// landed. `empty` ends one when every consumer warp has let the stage go, in every block of the
// cluster, because any of those blocks may multicast into it.
//
// Each thread has its own copy of this cursor, and all of them visit the stages in the same order.
template <int Stages, int StageBytes, int ClusterSize = 1>
class Pipeline {
 public:
  static constexpr int kDataBytes = Stages * StageBytes;
  static constexpr int kBarrierBytes = 2 * Stages * Barrier::kBytes;

  struct Stage {
    uint32_t data;
    Barrier full;

    NK_DEVICE Barrier empty() const { return {full.address + Stages * Barrier::kBytes}; }
  };

  NK_DEVICE Pipeline(uint32_t data, uint32_t barriers, int stages = Stages,
                     int stage_bytes = StageBytes)
      : data_(data), barriers_(barriers), stages_(stages), stage_bytes_(stage_bytes) {}

  NK_DEVICE void init(int consumer_warps, int producers = 1) const {
#pragma unroll
    for (int i = 0; i < Stages; ++i) {
      stage(i).full.init(producers);
      stage(i).empty().init(consumer_warps * cluster_size<ClusterSize>());
    }
  }

  // The cursor of a thread that has visited this many stages.
  NK_DEVICE Pipeline after(uint32_t visits) const {
    Pipeline moved = *this;
    moved.index_ = visits % stages_;
    moved.phase_ = visits / stages_ % 2;
    return moved;
  }

  // Producer: for a stage that it fills itself, and then arrives at `full`.
  NK_DEVICE Stage producer_wait() {
    const Stage next = stage(index_);
    next.empty().wait(phase_ ^ 1);
    advance();
    return next;
  }

  // Producer: waits until the next stage is free, and announces the bytes that will land in it.
  NK_DEVICE Stage producer_acquire(int bytes = StageBytes) {
    const Stage next = producer_wait();
    next.full.arrive_expecting(bytes);
    return next;
  }

  // Producer: a block must outlive the other blocks' last arrivals at its barriers.
  NK_DEVICE void producer_tail() {
    if (cluster_size<ClusterSize>() > 1) {
#pragma unroll 1
      for (int i = 0; i < stages_; ++i) producer_wait();
    }
  }

  // Consumer: whether `consumer_wait` would return at once.
  NK_DEVICE bool is_ready() const { return stage(index_).full.has_ended(phase_); }

  // Consumer: waits until the next stage is filled, unless it `was_ready`.
  NK_DEVICE Stage consumer_wait(bool was_ready = false) {
    const Stage next = stage(index_);
    if (!was_ready) next.full.wait(phase_);
    advance();
    return next;
  }

  // Consumer: the whole warp has finished with the stage.
  static NK_DEVICE void consumer_release(Stage used) {
    if constexpr (ClusterSize != 1) {
      if (lane_index() < cluster_size<ClusterSize>()) used.empty().arrive_in_block(lane_index());
    } else {
      if (lane_index() == 0) used.empty().arrive();
    }
  }

  // Producer: passes a stage that another fills.
  NK_DEVICE void advance() {
    if (++index_ == stages_) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  NK_DEVICE Stage stage(uint32_t i) const {
    return {data_ + i * stage_bytes_, {barriers_ + i * Barrier::kBytes}};
  }

  uint32_t data_, barriers_, stages_, stage_bytes_;
  uint32_t index_ = 0, phase_ = 0;
};

}  // namespace nk
