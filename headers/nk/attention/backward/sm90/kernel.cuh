// A persistent, warp-specialised pass of attention's gradient. Of the producer warps, the first
// loads and the next may write dQ; the two other warpgroups compute.
#pragma once

#include "nk/attention/backward/sm90/dq_writer.cuh"
#include "nk/attention/backward/sm90/loader.cuh"
#include "nk/attention/backward/sm90/mainloop.cuh"

namespace nk::attention::backward {

template <class Traits>
struct HopperKernel {
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
  static constexpr int kSharedBytes = SharedStorage<Traits>::kBytes;

  static NK_DEVICE void run(const typename Traits::Params& p) {
    const int warp = warp_index();
    if (warp == 0 && elect_one()) SharedStorage<Traits>::init();
    publish_barriers<1>();

    if (warp < kWarpsPerGroup) {
      shrink_registers<Traits::kProducerRegisters>();
      if (warp == 0) {
        // Every other warp waits for this one before it touches global memory.
        wait_for_previous_kernel();
        HopperLoader<Traits>(p).run();
        let_next_kernel_start();
      } else if constexpr (Traits::kDqStages > 0) {
        if (warp <= Traits::kDqStages && elect_one()) write_dq<Traits>(warp - 1);
      }
    } else {
      grow_registers<Traits::kConsumerRegisters>();
      HopperMainloop<Traits>(p, warp - kWarpsPerGroup).run();
    }
  }
};

}  // namespace nk::attention::backward
