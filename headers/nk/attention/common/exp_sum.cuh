// The denominator of a softmax.
#pragma once

#include "nk/primitives/numeric.cuh"

namespace nk::attention {

// The sum of exp(score) over some keys is weight * exp(reference). The two stay apart until the
// end, because the logarithm of a weight is lost when it is added to a huge reference.
struct alignas(8) ExpSum {
  float reference, weight;

  NK_DEVICE float log() const { return reference + __logf(weight); }

  // The weight beside a reference that is no smaller.
  NK_DEVICE float beside(float top) const {
    const float fall = reference == top ? 0 : reference - top;  // even if both are infinite
    return weight * (reference == -kInfinity ? 0 : __expf(fall));
  }
};

}  // namespace nk::attention
