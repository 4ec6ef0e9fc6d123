// A persistent GEMM for any GPU from Ampere on. Every warp copies, multiplies and stores.
#pragma once

#include "nk/gemm/portable_epilogue.cuh"
#include "nk/gemm/portable_mainloop.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

// A tile leaves through the ring's last slot, while the next one's first steps fill the others.
template <class Traits, class Scheduler, class Mainloop>
class PortableKernel {
  using Params = typename Traits::Params;
  using Operands = PortableOperands<Traits>;
  using Ring = typename Operands::Ring;
  using Epilogue = PortableEpilogue<Traits>;
  static_assert(Traits::kThreads / kWarpSize * Epilogue::kWarpBytes <= Operands::kSlotBytes);

 public:
  static constexpr int kSharedBytes = Ring::kBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    Scheduler work(p);
    wait_for_previous_kernel();
    if (!work.has_tile()) return;
    Operands operands;
    Tile tile = work.tile();
    operands.start(p, tile, work.steps());
    for (bool has_more = true; has_more;) {
      const auto sums = Mainloop::multiply(p, operands, tile, work.steps(), warp);
      const Tile finished = work.tile();
      auto* const part = find_part(p, work);
      finish_copies();
      __syncthreads();

      work.advance();
      has_more = work.has_tile();
      if (has_more) {
        tile = work.tile();
        operands.start(p, tile, work.steps());
      } else {
        let_next_kernel_start();
      }
      const uint32_t buffer = Ring::slot(Traits::kStages - 1) + warp * Epilogue::kWarpBytes;
      Epilogue::store(p, sums, finished, part, buffer, warp);
    }
  }

 private:
  static NK_DEVICE typename Traits::Functor::Sum* find_part(const Params& p,
                                                            const Scheduler& work) {
    if constexpr (Scheduler::kSplits) {
      if (work.is_part()) return p.parts + int64_t{work.slot()} * Traits::kTileM * Traits::kTileN;
    }
    return nullptr;
  }
};

}  // namespace nk::gemm
