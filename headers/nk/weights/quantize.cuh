// Rounds weights to the nearest values of a format. It writes a byte for each code and each zero
// point, and the packing kernel does the rest.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/primitives/warp.cuh"
#include "nk/weights/checkpoint.cuh"
#include "nk/weights/layout.cuh"

namespace nk::weights {

// A warp takes a group. With a global scale, a launch that only finds each matrix's largest
// magnitude comes first.
template <class Traits>
class Quantizer {
  using Params = typename Traits::Params;
  using Layout = typename Traits::Layout;
  using Scale = typename Layout::Scale;
  static constexpr float kSteps = (1 << Layout::kBits) - 1, kLargestE2m1 = 6, kLargestE4m3 = 448;

 public:
  static NK_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    for_each_place<kWarpSize>(p.matrices, p.rows, p.groups, [&](Place at) { quantize(p, at); });
  }

 private:
  static NK_DEVICE void quantize(const Params& p, Place at) {
    const uint32_t size = p.depth / p.groups, first = at.column * size;
    const auto weight = [&](uint32_t k) {
      return to_float(p.from[at.matrix * p.from_strides[0] + at.row * p.from_strides[1] +
                             k * p.from_strides[2]]);
    };
    // The largest magnitudes above and below 0. As integers, NaN's is above all others.
    uint32_t above = 0, below = 0;
    for (uint32_t k = first + lane_index(); k < first + size; k += kWarpSize) {
      const uint32_t bits = __float_as_uint(weight(k));
      above = max(above, bits >> 31 ? 0 : bits);
      below = max(below, bits >> 31 ? bits << 1 >> 1 : 0);
    }
    above = join_lanes(above, Larger());
    below = join_lanes(below, Larger());
    if (p.only_measure) {
      if (lane_index() == 0 && max(above, below) > p.amaxes[at.matrix]) {
        atomicMax(p.amaxes + at.matrix, max(above, below));
      }
      return;
    }

    float global = 1;
    if constexpr (Layout::kHasGlobalScale) {
      global = __uint_as_float(p.amaxes[at.matrix]) / (kLargestE2m1 * kLargestE4m3);
      p.global_scales[at.matrix] = global = global == 0 ? 1 : global;
    }
    const Scale scale = scale_for(above, below, global);
    // Under a scale that is 0 or not finite, any code gives the same value.
    const auto steps = [unit = to_float(scale) * global](float value) {
      return unit > 0 && unit < kInfinity ? value / unit : 0;
    };
    const float usual = Layout::kEncoding == Encoding::kUint4 ? kUsualZero : 0;
    const float zero =
        Layout::kHasZeros ? fminf(rintf(steps(__uint_as_float(below))), kSteps) : usual;
    const uint64_t line = uint64_t{at.matrix} * p.rows + at.row;
    p.scales[line * p.groups + at.column] = scale;
    if constexpr (Layout::kHasZeros) p.zeros[line * p.groups + at.column] = zero;
    for (uint32_t k = first + lane_index(); k < first + size; k += kWarpSize) {
      p.codes[line * p.depth + k] = encode(steps(weight(k)), zero);
    }
  }

  static NK_DEVICE Scale scale_for(uint32_t above, uint32_t below, float global) {
    const uint32_t amax = max(above, below);
    if constexpr (kSame<Scale, e8m0>) {
      // The largest value is 1.5 times 2^2, so a mantissa above that rounds up.
      if (amax >= __float_as_uint(kInfinity)) return {0xff};
      return {uint8_t(max(int(amax + 0x3fffff >> 23) - 2, 0))};
    } else if constexpr (Layout::kHasGlobalScale) {
      return round_to<Scale>(__uint_as_float(amax) / (kLargestE2m1 * global));
    } else if constexpr (Layout::kHasZeros) {
      return round_to<Scale>(__uint_as_float(above) / kSteps + __uint_as_float(below) / kSteps);
    } else {
      return round_to<Scale>(__uint_as_float(amax) / (kSteps / 2));
    }
  }

  static NK_DEVICE uint8_t encode(float steps, float zero) {
    if constexpr (Layout::kEncoding == Encoding::kE2m1) {
      // The spacing doubles at 2, and again at 4.
      const float size = fabsf(steps);
      const int code = size < 2   ? rintf(2 * size)
                       : size < 4 ? rintf(size) + 2
                                  : rintf(size / 2) + 4;
      return min(code, 7) | (steps < 0) << 3;
    } else {
      constexpr float kLeast = Layout::kEncoding == Encoding::kInt8 ? -128 : 0;
      return int(fminf(fmaxf(rintf(steps) + zero, kLeast), kLeast + kSteps));
    }
  }
};

}  // namespace nk::weights
