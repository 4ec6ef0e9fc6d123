// A persistent GEMM for any GPU from Ampere on. Every warp copies, multiplies and stores.
#pragma once

#include "nk/gemm/sm80/epilogue.cuh"
#include "nk/gemm/sm80/mainloop.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

// A tile leaves through the pipeline's last stage, while the next tile's first steps fill the rest.
template <class Traits, class Scheduler, class Mainloop>
class PortableKernel {
  using Params = typename Traits::Params;
  using Operands = PortableOperands<Traits>;
  using Pipeline = typename Operands::Pipeline;
  using Epilogue = PortableEpilogue<Traits>;
  static_assert(Traits::kThreads / kWarpSize * Epilogue::kWarpBytes <= Operands::kStageBytes);

 public:
  static constexpr int kSharedBytes = Pipeline::kBytes;

  static NK_DEVICE void run(const Params& p) {
    const int warp = warp_index();
    Scheduler work(p);
    wait_for_previous_kernel();
    if (!work.has_tile()) return;
    Operands operands;
    Tile tile = work.tile();
    operands.start(p, tile, work.steps());
    for (bool has_more = true; has_more;) {
      const auto accums = Mainloop::multiply(p, operands, tile, work.steps(), warp);
      const Tile finished = work.tile();
      auto* const partial = find_partial(p, work);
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
      const uint32_t buffer = Pipeline::stage(Traits::kStages - 1) + warp * Epilogue::kWarpBytes;
      Epilogue::store(p, accums, finished, partial, buffer, warp);
    }
  }

 private:
  static NK_DEVICE typename Traits::Functor::Accum* find_partial(const Params& p,
                                                                 const Scheduler& work) {
    if constexpr (Scheduler::kSplits) {
      if (work.is_split())
        return p.partials + int64_t{work.partial_index()} * Traits::kTileM * Traits::kTileN;
    }
    return nullptr;
  }
};

}  // namespace nk::gemm
