// A ring of shared-memory slots that a producer fills and whole warps drain.
#pragma once

#include "nk/primitives/barrier.cuh"
#include "nk/primitives/grid.cuh"

namespace nk {

// Each slot has two barriers. `full` ends a phase when the producer has arrived and its bytes have
// landed. `empty` ends one when every consumer warp has let the slot go, in every block of the
// cluster, because any of those blocks may multicast into it.
//
// Each thread has its own copy of this cursor, and all of them visit the slots in the same order.
template <int Slots, int SlotBytes, int ClusterSize = 1>
class Ring {
 public:
  static constexpr int kDataBytes = Slots * SlotBytes;
  static constexpr int kBarrierBytes = 2 * Slots * Barrier::kBytes;

  struct Slot {
    uint32_t data;
    Barrier full;

    NK_DEVICE Barrier empty() const { return {full.address + Slots * Barrier::kBytes}; }
  };

  NK_DEVICE Ring(uint32_t data, uint32_t barriers, int slots = Slots, int slot_bytes = SlotBytes)
      : data_(data), barriers_(barriers), slots_(slots), slot_bytes_(slot_bytes) {}

  NK_DEVICE void init(int consumer_warps, int producers = 1) const {
#pragma unroll
    for (int i = 0; i < Slots; ++i) {
      slot(i).full.init(producers);
      slot(i).empty().init(consumer_warps * cluster_size<ClusterSize>());
    }
  }

  // The cursor of a thread that has visited this many slots.
  NK_DEVICE Ring after(uint32_t visits) const {
    Ring moved = *this;
    moved.index_ = visits % slots_;
    moved.lap_ = visits / slots_ % 2;
    return moved;
  }

  // Producer: for a slot that it fills itself, and then arrives at `full`.
  NK_DEVICE Slot wait_until_free() {
    const Slot next = slot(index_);
    next.empty().wait(lap_ ^ 1);
    advance();
    return next;
  }

  // Producer: waits until the next slot is free, and announces the bytes that will land in it.
  NK_DEVICE Slot acquire(int bytes = SlotBytes) {
    const Slot next = wait_until_free();
    next.full.arrive_expecting(bytes);
    return next;
  }

  // Producer: a block must outlive the other blocks' last arrivals at its barriers.
  NK_DEVICE void close() {
    if (cluster_size<ClusterSize>() > 1) {
#pragma unroll 1
      for (int i = 0; i < slots_; ++i) wait_until_free();
    }
  }

  // Consumer: whether `take` would return at once.
  NK_DEVICE bool is_ready() const { return slot(index_).full.has_ended(lap_); }

  // Consumer: waits until the next slot is filled.
  NK_DEVICE Slot take() {
    const Slot next = slot(index_);
    next.full.wait(lap_);
    advance();
    return next;
  }

  // Consumer: the whole warp has finished with the slot.
  static NK_DEVICE void release(Slot used) {
    if constexpr (ClusterSize != 1) {
      if (lane_index() < cluster_size<ClusterSize>()) used.empty().arrive_in_block(lane_index());
    } else {
      if (lane_index() == 0) used.empty().arrive();
    }
  }

  // Producer: passes a slot that another fills.
  NK_DEVICE void advance() {
    if (++index_ == slots_) {
      index_ = 0;
      lap_ ^= 1;
    }
  }

 private:
  NK_DEVICE Slot slot(uint32_t i) const {
    return {data_ + i * slot_bytes_, {barriers_ + i * Barrier::kBytes}};
  }

  uint32_t data_, barriers_, slots_, slot_bytes_;
  uint32_t index_ = 0, lap_ = 0;
};

}  // namespace nk
