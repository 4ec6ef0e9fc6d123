// When a GEMM's accumulators meet the scales of its operands, and where those lie.
#pragma once

#include "nk/quantize/scales.cuh"

namespace nk::gemm {

enum class Scaling { kNone, kEachTile, kEachStep };

struct ScaleStrides {
  int64_t outer_batch_stride, inner_batch_stride, step_stride;
  ScaleAxis span;
  int64_t scales_along_k;
};

}  // namespace nk::gemm
