// Persistent, warp-specialised attention. In warpgroup 0, one warp loads and another schedules;
// the other warpgroups compute.
#pragma once

#include "nk/attention/hopper_loader.cuh"
#include "nk/attention/output.cuh"
#include "nk/attention/scheduler.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

template <class Traits, class Mainloop>
class HopperKernel {
  using Params = typename Traits::Params;
  using Memory = HopperMemory<Traits>;
  static constexpr int kLoaderWarp = 0, kSchedulerWarp = 1;
  static constexpr bool kMoveRegisters = Traits::kConsumers > 1;

 public:
  static constexpr int kThreads = (1 + Traits::kConsumers) * kWarpgroupSize;
  static constexpr int kSharedBytes = Memory::kBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    if (warp == kLoaderWarp && elect_one()) {
      if (p.seq_kv > 0) {
        prefetch(p.q);
        prefetch(p.k);
        prefetch(p.v);
      }
      Memory::init();
    }
    publish_barriers<1>();

    if (warp < kWarpsPerGroup) {
      if constexpr (kMoveRegisters) shrink_registers<Traits::kProducerRegisters>();
      if (warp == kSchedulerWarp) {
        schedule(p);
      } else if (warp == kLoaderWarp && elect_one()) {
        HopperLoader<Traits>(p).run();
      }
    } else {
      if constexpr (kMoveRegisters) grow_registers<Traits::kConsumerRegisters>();
      Mainloop(p, warp - kWarpsPerGroup).run();
    }
  }

 private:
  // Tiles that see no key end here, and never hold up the consumers.
  static NK_DEVICE void schedule(const Params& p) {
    auto queue = Memory::queue();
    uint32_t parity = 0;
    // Every other warp waits for this one before it touches global memory.
    wait_for_previous_kernel();
    for (Scheduler<Traits> tiles(p); tiles.has_tile(); tiles.advance()) {
      const Work work = tiles.work();
      if (work.keys.empty()) {
        Output<Traits>::store_empty(p, work);
        continue;
      }
      publish(queue, work);
      if (elect_one()) prefetch_queries(p, work);
      Memory::nearly_loaded().wait(parity);
      parity ^= 1;
    }
    publish(queue, {});
    let_next_kernel_start();
  }

  static NK_DEVICE void publish(typename Memory::Queue& queue, const Work& work) {
    const auto slot = queue.wait_until_free();
    if (elect_one()) {
      shared_at<Work>(slot.data) = work;
      slot.full.arrive();
    }
  }

  // Queries have one buffer, which comes free too late for a trip to memory.
  static NK_DEVICE void prefetch_queries(const Params& p, const Work& work) {
#pragma unroll 1
    for (int row = 0; row < Traits::kTileM; row += kMmaRows) {
#pragma unroll
      for (int column = 0; column < Traits::kDepthQk; column += Memory::TileQ::kSlabColumns) {
        prefetch_to_l2(p.q, {column, work.first_query + row, work.sequence.h, work.sequence.b});
      }
    }
  }
};

}  // namespace nk::attention
