// A persistent GEMM for any GPU from Ampere on. Every warp copies, multiplies and stores.
#pragma once

#include "nk/gemm/common/warp_epilogue.cuh"
#include "nk/primitives/grid.cuh"

namespace nk::gemm {

// A tile leaves through the pipeline's last stage, while the next tile's first steps fill the rest.
template <class Traits, class Scheduler, class Mainloop>
class PortableKernel {
  using Params = typename Traits::Params;
  using Operands = typename Mainloop::Operands;
  using Pipeline = typename Operands::Pipeline;
  using Epilogue = WarpEpilogue<Traits, typename Mainloop::Accums>;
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
      auto* const partial = Epilogue::find_partial(p, work);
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
};

}  // namespace nk::gemm
