// Persistent, warp-specialised attention. Of the producer warps, the last schedules and the rest
// may load; the other warpgroups compute.
#pragma once

#include "nk/attention/common/epilogue.cuh"
#include "nk/attention/sm90/kv_prefetch.cuh"
#include "nk/attention/sm90/loader.cuh"
#include "nk/primitives/functions.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

template <class Traits, class Scheduler, class KvLoad, class Mainloop>
class HopperKernel {
  using Params = typename Traits::Params;
  using Smem = SharedStorage<Traits>;
  static constexpr int kProducerWarps = Traits::kProducers * kWarpsPerGroup;
  static constexpr int kLoaderWarp = 0, kSchedulerWarp = kProducerWarps - 1;
  static constexpr bool kMoveRegisters = Traits::kProducerRegisters < Traits::kConsumerRegisters;

 public:
  static constexpr int kThreads = (Traits::kProducers + Traits::kConsumers) * kWarpgroupSize;
  static constexpr int kSharedBytes = Smem::kBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    if (warp == kLoaderWarp && elect_one()) {
      if (p.seq_kv > 0) {
        prefetch(p.q);
        if constexpr (!kSame<KvLoad, CpAsyncLoad<Traits>>) {
          prefetch(p.kv[kKeys]);
          if constexpr (!Traits::kIsLatent) prefetch(p.kv[kValues]);
        }
      }
      Smem::init();
    }
    publish_barriers<1>();

    if (warp < kProducerWarps) {
      if constexpr (kMoveRegisters) shrink_registers<Traits::kProducerRegisters>();
      if (warp == kSchedulerWarp) {
        schedule(p);
      } else if (warp < Traits::kLoaders && (Traits::kLoaders > 1 || elect_one())) {
        HopperLoader<Traits, KvLoad>(p, warp).run();
      }
    } else {
      if constexpr (kMoveRegisters) grow_registers<Traits::kConsumerRegisters>();
      if constexpr (Traits::kPrefetchesKv) {
        if (warp == kProducerWarps) KvPrefetch<Traits>::run(p);
      }
      Mainloop(p, warp - kProducerWarps).run();
    }
  }

 private:
  // Tiles that see no key end here, and never hold up the consumers.
  static NK_DEVICE void schedule(const Params& p) {
    auto queue = Smem::queue();
    uint32_t parity = 0;
    // Every other warp waits for this one before it touches global memory.
    wait_for_previous_kernel();
    // Work is read back from its stage, which spares this warp's few registers.
    auto stage = queue.producer_wait();
    for (Scheduler tiles(p); tiles.has_tile(); tiles.advance()) {
      Work work = {};
      tiles.find(work);
      if (elect_one()) shared_at<Work>(stage.data) = work;
      __syncwarp();
      const Work& placed = shared_at<Work>(stage.data);
      if (work.keys.empty()) {
        Epilogue<Traits>::store_empty(p, placed);
        __syncwarp();
        continue;
      }
      if (elect_one()) {
        stage.full.arrive();
        prefetch_queries(p, placed);
      }
      if (work.keys.end - work.keys.first > kClaimAhead<Traits>) {
        Smem::nearly_loaded().wait(parity);
        parity ^= 1;
      }
      stage = queue.producer_wait();
    }
    if (elect_one()) {
      shared_at<Work>(stage.data).keys = {};
      stage.full.arrive();
    }
    let_next_kernel_start();
  }

  // Queries have one buffer, which comes free too late for a trip to memory.
  static NK_DEVICE void prefetch_queries(const Params& p, const Work& work) {
#pragma unroll 1
    for (int consumer = 0; consumer < Smem::kStrips; ++consumer) {
      BoxOrigin at = query_origin<Traits>(p, work, consumer);
#pragma unroll
      for (at.column = 0; at.column < Traits::kHeadDimQk; at.column += Smem::TileQ::kSlabColumns) {
        prefetch_to_l2(p.q, at);
      }
    }
  }
};

}  // namespace nk::attention
