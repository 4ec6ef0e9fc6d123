// Finds each block's scale from its largest magnitude, and divides the block by it.
#pragma once

#include "nk/quantize/fragment.cuh"

namespace nk::quantize {

// A block that lies within a tile takes one launch. A whole row, column or matrix takes two: the
// first only measures, into `amaxes`.
//
// Magnitudes are compared as integers, which puts NaN above all others.
template <class Traits>
class Quantizer {
  using Params = typename Traits::Params;
  using Scale = typename Traits::Scale;
  using Fragment = quantize::Fragment<Traits>;
  static constexpr int kBlockRows = Traits::kBlockRows, kBlockColumns = Traits::kBlockColumns;
  static constexpr bool kByRow = kBlockRows == 1, kByColumn = kBlockColumns == 1;
  static constexpr int kBlocks = kByRow || kByColumn ? kFragmentSide : 1;  // in a fragment
  static constexpr bool kIsE4m3 = kSame<typename Traits::To, e4m3>;

 public:
  static NK_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (uint64_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
      Fragment fragment(p, tile);
      fragment.load();
      uint32_t amaxes[kBlocks] = {};
      if (!p.amaxes || p.only_measure) measure(fragment, amaxes);

#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const int row = fragment.row + kByRow * block, column = fragment.column + kByColumn * block;
        if (!p.scale_rows.covers(row) || !p.scale_columns.covers(column)) continue;
        const bool leads = row % kBlockRows == 0 && column % kBlockColumns == 0;
        if (p.amaxes) {
          uint32_t* const amax = p.amaxes + fragment.amax_offset + row * p.amax_strides[1] +
                                 column * p.amax_strides[0];
          if (p.only_measure) {
            if (leads) atomicMax(amax, amaxes[block]);
            continue;
          }
          amaxes[block] = *amax;
        }
        const Scale scale = scale_for(amaxes[block]);
        if (leads) {
          *reinterpret_cast<Scale*>(p.scales + fragment.scale_offset + p.scale_rows.offset(row) +
                                    p.scale_columns.offset(column)) = scale;
        }
        divide(fragment, block, scale);
      }
      if (!p.only_measure) fragment.store();
    }
  }

 private:
  static NK_DEVICE int block_of(int i, int j) { return kByRow ? i : kByColumn ? j : 0; }

  static NK_DEVICE void measure(const Fragment& fragment, uint32_t (&amaxes)[kBlocks]) {
#pragma unroll
    for (int i = 0; i < kFragmentSide; ++i) {
#pragma unroll
      for (int j = 0; j < kFragmentSide; ++j) {
        uint32_t& amax = amaxes[block_of(i, j)];
        amax = max(amax, __float_as_uint(fragment.values[i][j]) & 0x7fffffff);
      }
    }
#pragma unroll
    for (int lanes = 1; lanes < kBlockColumns / kFragmentSide; lanes *= 2) {
#pragma unroll
      for (uint32_t& amax : amaxes) amax = max(amax, __shfl_xor_sync(kAllLanes, amax, lanes));
    }
    if constexpr (!kByRow) join_rows(amaxes);
  }

  static NK_DEVICE void join_rows(uint32_t (&amaxes)[kBlocks]) {
    constexpr int kFragmentsDown = kBlockRows / kFragmentSide;
    __shared__ uint32_t table[kFragmentsAcross][kBlocks][kFragmentsAcross];
    const int down = threadIdx.x / kFragmentsAcross, across = threadIdx.x % kFragmentsAcross;
    __syncthreads();  // the last tile's readers are done
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) table[down][block][across] = amaxes[block];
    __syncthreads();
#pragma unroll 4
    for (int i = 0; i < kFragmentsDown; ++i) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        amaxes[block] = max(amaxes[block], table[down - down % kFragmentsDown + i][block][across]);
      }
    }
  }

  static NK_DEVICE Scale scale_for(uint32_t amax) {
    if constexpr (kSame<Scale, e8m0>) {
      // The largest value is 1.75 times a power of two, so a mantissa above that rounds up.
      constexpr int kLargestExponent = kIsE4m3 ? 8 : 15, kRoundUp = 0x1fffff;
      if (amax >= __float_as_uint(kInfinity)) return {0xff};
      return {static_cast<uint8_t>(max(int(amax + kRoundUp >> 23) - kLargestExponent, 0))};
    } else {
      const float scale = __uint_as_float(amax) / (kIsE4m3 ? 448 : 57344);
      return scale == 0 ? 1 : scale;
    }
  }

  static NK_DEVICE void divide(Fragment& fragment, int block, Scale scale) {
#pragma unroll
    for (int i = 0; i < kFragmentSide; ++i) {
#pragma unroll
      for (int j = 0; j < kFragmentSide; ++j) {
        if (block_of(i, j) != block) continue;
        if constexpr (kSame<Scale, e8m0>) {
          // The reciprocal is exact, and 0xFF stays 0xFF.
          fragment.values[i][j] *= to_float(e8m0{static_cast<uint8_t>(254 - scale.bits)});
        } else {
          fragment.values[i][j] /= scale;
        }
      }
    }
  }
};

}  // namespace nk::quantize
