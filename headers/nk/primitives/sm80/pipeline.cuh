// A multistage pipeline that a whole block fills and drains, with a cp.async group for each stage.
#pragma once

#include "nk/primitives/shared.cuh"

namespace nk {

template <int Stages, int StageBytes>
class CpAsyncPipeline {
 public:
  static constexpr int kBytes = Stages * StageBytes;

  // Before the first `advance`, all but the last stage are to be on their way.
  static NK_DEVICE uint32_t stage(int index) { return shared_memory() + index * StageBytes; }

  // Waits for this thread's copies into the next stage. Once the block has met, that one is `full`,
  // and the one before it is `free`.
  NK_DEVICE void advance() {
    await_copies<Stages - 2>();
    free = full;
    full = full == stage(Stages - 1) ? stage(0) : full + StageBytes;
  }

  uint32_t full = stage(Stages - 1), free;
};

}  // namespace nk
