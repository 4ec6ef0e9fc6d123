// A persistent, warp-specialised GEMM: warpgroup 0 loads, and the others multiply and store.
#pragma once

#include "nk/gemm/hopper_epilogue.cuh"
#include "nk/gemm/hopper_mainloop.cuh"
#include "nk/gemm/scheduler.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

template <class Traits>
class HopperKernel {
  using Params = typename Traits::Params;
  using Mainloop = HopperMainloop<Traits>;
  using Epilogue = HopperEpilogue<Traits>;
  using Stages = typename Mainloop::Stages;

  // Shared memory holds the ring's slots, then the epilogue's buffers, then the barriers.
  static constexpr int kBuffersAt = Stages::kDataBytes;
  static constexpr int kBarriersAt = kBuffersAt + Epilogue::kSharedBytes;

  // A lone consumer already has all the registers that a thread can address.
  static constexpr bool kMoveRegisters = Traits::kConsumers > 1;

 public:
  static constexpr int kThreads = (1 + Traits::kConsumers) * kWarpgroupSize;
  static constexpr int kSharedBytes = kBarriersAt + Stages::kBarrierBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    Stages stages(shared_memory(), shared_memory() + kBarriersAt);
    if (warp == 0 && elect_one()) {
      prefetch(p.a);
      prefetch(p.b);
      prefetch(p.d);
      stages.init(Traits::kConsumers * kWarpsPerGroup);
    }
    publish_barriers<Traits::kClusterM * Traits::kClusterN>();

    if (warp < kWarpsPerGroup) {
      if constexpr (kMoveRegisters) shrink_registers<Traits::kProducerRegisters>();
      if (warp == 0 && elect_one()) produce(p, stages);
    } else {
      if constexpr (kMoveRegisters) grow_registers<Traits::kConsumerRegisters>();
      consume(p, stages, warp - kWarpsPerGroup);
    }
  }

 private:
  static NK_DEVICE void produce(const Params& p, Stages& stages) {
    for (Scheduler<Traits> work(p); work.has_tile(); work.advance()) {
      const TileOrigin tile = work.tile();
      // Every store depends on these loads, so the consumers need no wait of their own.
      wait_for_previous_kernel();
      Mainloop::load(p, stages, tile);
      if (p.has_c) Epilogue::load_c(p, stages, tile);
    }
    let_next_kernel_start();
    stages.close();
  }

  static NK_DEVICE void consume(const Params& p, Stages& stages, int warp) {
    Epilogue epilogue(p, shared_memory() + kBuffersAt, warp);
    // The first MMA of a tile overwrites these, but NVRTC 12.8 serialises wgmma if they are unset.
    typename Mainloop::Sums sums = {};
    for (Scheduler<Traits> work(p); work.has_tile(); work.advance()) {
      TileOrigin tile;
      Mainloop::multiply(p, stages, warp / kWarpsPerGroup, sums, [&](int step) {
        if (step == 0) tile = work.tile();  // its divisions are free here
        epilogue.store_one_held();
      });
      epilogue.finish(sums, stages, tile);
    }
    epilogue.close();
  }
};

}  // namespace nk::gemm
