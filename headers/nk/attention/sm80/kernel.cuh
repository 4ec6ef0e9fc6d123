// Persistent attention for any GPU from Ampere on. Two blocks share an SM where they fit, so that
// one multiplies while the other takes its softmax, or changes tiles.
#pragma once

#include "nk/attention/sm80/mainloop.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::attention {

template <class Traits, class Scheduler>
class PortableKernel {
  using Params = typename Traits::Params;
  using Loader = PortableLoader<Traits>;

 public:
  static constexpr int kThreads = kWarpgroupSize, kSharedBytes = Loader::kSharedBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    Scheduler tiles(p);
    wait_for_previous_kernel();
    while (true) {
      if (warp == 0) find_work(p, tiles);
      __syncthreads();
      if (Loader::work().keys.empty()) break;
      PortableMainloop<Traits>(p, warp).run();
      if (warp == 0) tiles.advance();
      __syncthreads();
    }
    let_next_kernel_start();
  }

 private:
  // Tiles that see no key end here.
  static NK_DEVICE void find_work(const Params& p, Scheduler& tiles) {
    for (; tiles.has_tile(); tiles.advance()) {
      Work work = {};
      tiles.find(work);
      if (!work.keys.empty()) {
        if (lane_index() == 0) Loader::assign(p, work);
        return;
      }
      Epilogue<Traits>::store_empty(p, work);
    }
    if (lane_index() == 0) Loader::work().keys = {};
  }
};

}  // namespace nk::attention
