// Gives packed weights their values, in fp32, and rounds those. The columns stay in their packed
// order.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/quantize/saturate.cuh"
#include "nk/weights/layout.cuh"

namespace nk::weights {

// A thread block takes a few blocks side by side, and a thread eight neighbours in each of them.
template <class Traits>
class Dequantizer {
  using Params = typename Traits::Params;
  using Layout = typename Traits::Layout;
  using To = typename Traits::To;
  static constexpr int kRun = 8, kRuns = Traits::kBlocksAcross, kThreadsAcross = kBlockDepth / kRun;
  struct alignas(16) Run {
    uint32_t words[kRun * sizeof(To) / 4];
  };

 public:
  static NK_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const uint32_t across = divide_up(p.depth, kRuns * kBlockDepth);
    const uint32_t down = divide_up(p.rows, kBlockRows);
    for (uint32_t tile = blockIdx.x; tile < p.matrices * down * across; tile += gridDim.x) {
      const uint32_t index = tile / across / down;
      const uint32_t row = tile / across % down * kBlockRows + threadIdx.x / kThreadsAcross;
      const uint32_t first =
          tile % across * kRuns * kBlockDepth + threadIdx.x % kThreadsAcross * kRun;
      const Matrix<Layout> matrix(p.packed + index * p.packed_stride, p.rows, p.depth);
      Run runs[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const uint32_t k = first + i * kBlockDepth;
        runs[i] = read(matrix, row, k < p.depth ? k : first % kBlockDepth);
      }
      To* const line = p.to + index * p.to_strides[0] + row * p.to_strides[1];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (row < p.rows) write(p, line, first + i * kBlockDepth, runs[i]);
      }
    }
  }

 private:
  static NK_DEVICE float decode(uint32_t code, uint32_t zero) {
    if constexpr (Layout::kEncoding == Encoding::kE2m1) {
      return __uint_as_float(code >> 3 << 31 | (code & 7) << 22) * 0x1p126f;
    } else {
      // In the lowest bits of 2^23, an integer is a float with no conversion.
      const uint32_t sign = Layout::kEncoding == Encoding::kInt8 ? 0x80 : 0;
      return __uint_as_float(0x4b000000 | code ^ sign) - __uint_as_float(0x4b000000 | zero ^ sign);
    }
  }

  static NK_DEVICE Run read(const Matrix<Layout>& matrix, uint32_t row, uint32_t k) {
    __builtin_assume(k % kRun == 0);
    const float scale = to_float(matrix.scale(row, k));
    const uint32_t usual = Layout::kEncoding == Encoding::kUint4 ? kUsualZero : 0;
    const uint32_t zero = Layout::kHasZeros ? matrix.zero(row, k) : usual;
    const auto value = [&](int i) {
      const float steps = decode(matrix.code(row, k | i), zero);
      if (!Layout::kHasGlobalScale) return quantize::saturated_product<To>(steps, scale);
      return quantize::saturated_product<To>(steps * scale, matrix.global_scale());
    };
    Run run;
#pragma unroll
    for (int word = 0; word < sizeof(run) / 4; ++word) {
      if constexpr (kSame<To, float>) {
        run.words[word] = __float_as_uint(value(word));
      } else {
        run.words[word] = pack<To>(value(2 * word), value(2 * word + 1));
      }
    }
    return run;
  }

  static NK_DEVICE void write(const Params& p, To* line, uint32_t k, const Run& run) {
    if (p.to_is_aligned && k + kRun <= p.depth) {
      *reinterpret_cast<Run*>(line + k) = run;
      return;
    }
    using Bits = Conditional<kSame<To, float>, uint32_t, uint16_t>;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const Bits bits = run.words[i * sizeof(To) / 4] >> i * sizeof(To) % 4 * 8;
      if (k + i < p.depth) *reinterpret_cast<Bits*>(line + (k + i) * p.to_strides[2]) = bits;
    }
  }
};

}  // namespace nk::weights
