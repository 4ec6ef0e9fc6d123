// The denominator of a softmax.
#pragma once

#include "nk/primitives/numeric.cuh"

namespace nk::attention {

// Joins a row's sums so far with those over some more keys. Its roundings are spelled out, so that
// every kernel that adds up partial results gives the same bits.
struct Blend {
  float earlier, later;

  NK_DEVICE float operator()(float sum, float more) const {
    return __fmaf_rn(later, more, __fmul_rn(earlier, sum));
  }
};

// A norm of 0 gives zero even if the sum is NaN.
NK_DEVICE float normalise(float sum, float norm) { return norm == 0 ? 0 : __fmul_rn(sum, norm); }

// The sum of exp(score) over some keys is weight * exp(reference). The two stay apart until the
// end, because the logarithm of a weight is lost when it is added to a huge reference.
struct alignas(8) ExpSum {
  float reference, weight;

  NK_DEVICE float log() const { return reference + __logf(weight); }
  NK_DEVICE float norm() const { return weight == 0 ? 0 : 1 / weight; }

  // The weight beside a reference that is no smaller.
  NK_DEVICE float beside(float top) const {
    // Even if both are infinite.
    const float fall = reference == top ? 0 : __fsub_rn(reference, top);
    return __fmul_rn(weight, reference == -kInfinity ? 0 : __expf(fall));
  }

  // Adds more keys, whose values have been divided by their weight.
  NK_DEVICE Blend take_in(ExpSum more) {
    const float top = fmaxf(reference, more.reference);
    const Blend blend = {ExpSum{reference, 1}.beside(top), more.beside(top)};
    *this = {top, fmaf(weight, blend.earlier, blend.later)};
    return blend;
  }
};

}  // namespace nk::attention
