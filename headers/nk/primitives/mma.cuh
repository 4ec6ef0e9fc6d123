// Warp-level MMA.
#pragma once

#include "nk/primitives/accumulator.cuh"

namespace nk {

// sum += a @ b, for 16 x 16 accumulators, on one of CUTLASS's atoms for 16 x 8.
template <class Atom, class Accum>
NK_DEVICE void warp_mma(Accum* sum, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half, sum += 4) {
    auto &s0 = as_operand(sum[0]), &s1 = as_operand(sum[1]);
    auto &s2 = as_operand(sum[2]), &s3 = as_operand(sum[3]);
    Atom::fma(s0, s1, s2, s3, a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1], s0, s1, s2, s3);
  }
}

// Hopper's, which CUTLASS keeps in a header that is slower to parse than a GEMM is to build.
// sum += a @ b, for 16 x 8 by 8 x 8. With g = lane / 4, a lane has `a` in rows g and g + 8, `b` in
// column g, each at two depths that depend on lane % 4, and `sum` as in an Accumulator.
NK_DEVICE void mma_fp64(double* sum, const double* upper_a, const double* lower_a,
                        const double* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(sum[0]), "+d"(sum[1]), "+d"(sum[2]), "+d"(sum[3])
      : "d"(upper_a[0]), "d"(lower_a[0]), "d"(upper_a[1]), "d"(lower_a[1]), "d"(b[0]), "d"(b[1]));
}

}  // namespace nk
