// The three ways in which a warp multiplies. Each cuts a step into slices along K, reads a slice
// of 16 rows of A or 16 columns of B, and adds the product of two such to 16 x 16 accumulators.
#pragma once

#include "nk/primitives/mma.cuh"
#include "nk/primitives/numeric.cuh"
#include "nk/primitives/shared.cuh"

namespace nk::gemm {

template <class Traits>
struct TensorMath {
  static constexpr int kSlices = 4;

  template <class Operand, bool IsA>
  struct Fragment {
    uint32_t words[4];

    NK_DEVICE void read(uint32_t tile, int span, int slice) {
      if constexpr (Operand::kIsKMajor) {
        Operand::Slabs::template read<IsA>(words, tile, span, 2 * slice);
      } else {
        Operand::Slabs::template read<!IsA, true>(words, tile, 16 * slice, uint32_t(span) / 8);
      }
    }
  };

  template <class Accum, class A, class B>
  static NK_DEVICE void multiply(Accum* accums, A a, B b) {
    if constexpr (Traits::kWidens) {
      // An MMA does not care which depths a lane holds, as long as A and B agree.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 x =
            widen_words<fp16, typename Traits::ElementA>(a.words[2 * half], a.words[2 * half + 1]);
        const uint4 y =
            widen_words<fp16, typename Traits::ElementB>(b.words[half], b.words[2 + half]);
        warp_mma<typename Traits::Atom>(accums, {x.x, x.z, x.y, x.w}, {y.x, y.y, y.z, y.w});
      }
    } else {
      if constexpr (kSame<typename Traits::ElementA, float>) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          a.words[i] = round_to_tf32(a.words[i]);
          b.words[i] = round_to_tf32(b.words[i]);
        }
      }
      warp_mma<typename Traits::Atom>(accums, a.words, b.words);
    }
  }
};

// Of a tile whose rows run along M or N.
template <class Element, class Operand>
NK_DEVICE Element read_across_rows(uint32_t tile, int span, int depth) {
  const uint32_t byte = span * sizeof(Element), unit = byte % kSlabRowBytes / kUnitBytes;
  return shared_at<Element>(tile + byte / kSlabRowBytes * Operand::Slabs::kSlabBytes +
                            slab_offset(depth, unit) + byte % kUnitBytes);
}

// On an atom for 8 x 8 accumulators.
template <class Traits>
struct Fp64Math {
  static constexpr int kSlices = 4;

  template <class Operand, bool IsA>
  struct Fragment {
    double halves[2];

    // A quad's two units lie four apart, so that no two lanes' banks meet.
    NK_DEVICE void read(uint32_t tile, int span, int slice) {
      const int lane = lane_index();
      const uint32_t at = tile + slab_offset(lane / 4, slice + (lane & 2) * 2) + lane % 2 * 8;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        halves[i] = Operand::kIsKMajor ? shared_at<double>(at + (span + 8 * i) * kSlabRowBytes)
                                       : read_across_rows<double, Operand>(
                                             tile, span + 8 * i + lane / 4, 4 * slice + lane % 4);
      }
    }
  };

  template <class A, class B>
  static NK_DEVICE void multiply(double* accums, const A& a, const B& b) {
#pragma unroll
    for (int i = 0; i < 4; ++i, accums += 2) {
      Traits::Atom::fma(accums[0], accums[1], a.halves[i % 2], b.halves[i / 2], accums[0],
                        accums[1]);
    }
  }
};

// fp32 at full accuracy. Most GPUs' fp64 tensor cores are far slower than their fp32 units.
template <class Traits>
struct Fp32Math {
  static constexpr int kSlices = 8;

  // A unit of each row, or column, in which the thread has accumulators.
  template <class Operand, bool IsA>
  struct Fragment {
    static constexpr int kLines = IsA ? 2 : 4;
    using Unit = AlignedArray<float, 4>;
    Unit units[kLines];

    NK_DEVICE void read(uint32_t tile, int span, int slice) {
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        const int within = IsA ? lane_index() / 4 : lane_index() % 4 * 2 + i % 2;
        const int before = span + (IsA ? i : i / 2) * 8;
        if constexpr (Operand::kIsKMajor) {
          units[i] = shared_at<Unit>(tile + slab_offset(within, slice) + before * kSlabRowBytes);
        } else {
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            units[i].values[k] =
                read_across_rows<float, Operand>(tile, before + within, 4 * slice + k);
          }
        }
      }
    }
  };

  template <class A, class B>
  static NK_DEVICE void multiply(float* accums, const A& a, const B& b) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        accums[i] =
            fmaf(a.units[i / 2 % 2].values[k], b.units[i / 4 * 2 + i % 2].values[k], accums[i]);
      }
    }
  }
};

}  // namespace nk::gemm
