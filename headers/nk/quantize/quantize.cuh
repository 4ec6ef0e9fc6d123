// Quantises any view, in blocks of any shape.
#pragma once

#include "nk/quantize/divide.cuh"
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
        const Scale scale = scale_for<Scale, typename Traits::To>(amaxes[block]);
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

  static NK_DEVICE void divide(Fragment& fragment, int block, Scale scale) {
    const Divisor<Scale> divisor(scale);
    if constexpr (kByColumn) {
      float column[kFragmentSide];
#pragma unroll
      for (int i = 0; i < kFragmentSide; ++i) column[i] = fragment.values[i][block];
      divisor.divide(column);
#pragma unroll
      for (int i = 0; i < kFragmentSide; ++i) fragment.values[i][block] = column[i];
    } else {
#pragma unroll
      for (int i = 0; i < kFragmentSide; ++i) {
        if (!kByRow || i == block) divisor.divide(fragment.values[i]);
      }
    }
  }
};

}  // namespace nk::quantize
