// The K loop on weights of 4 or 8 bits, for cp.async and mma.sync. The weights are the MMA's A, and
// become 16 bits wide on their way from shared memory to registers.
#pragma once

#include "nk/gemm/converting/accumulators.cuh"
#include "nk/gemm/converting/slices.cuh"
#include "nk/gemm/sm80/operands.cuh"
#include "nk/primitives/mma.cuh"
#include "nk/weights/layout.cuh"

namespace nk::gemm {

// A stage holds A's tile, and then the weights of each product. Steps past the last read nothing.
template <class Traits, class Weights>
class ConvertingOperands {
  using Params = typename Traits::Params;
  static constexpr int kProducts = Traits::Functor::kPaired ? 2 : 1, kThreads = Traits::kThreads;
  static constexpr int kTokenThreads =
      8 * Traits::kTileM < kThreads ? 8 * Traits::kTileM : kThreads;
  using TokenCopier = OperandCopier<typename Traits::ElementA, true, Traits::kTileM, kTokenThreads,
                                    Traits::kGathers, Traits::kTileK>;
  using ByteCopier = OperandCopier<char, true, Weights::kColumns, kThreads>;

  // Packed weights are one run of bytes.
  class RunCopier {
   public:
    NK_DEVICE void start(const Params& p, const Tile& tile, int product, Steps steps) {
      const auto matrix = Weights::matrix(p, tile, product);
      from_ = matrix.block(tile.column, steps.first * Traits::kTileK) + threadIdx.x * kUnitBytes;
      step_bytes_ = matrix.step_bytes();
      bytes_ = Weights::bytes(p, tile) - threadIdx.x * kUnitBytes;
      steps_left_ = steps.count;
    }

    NK_DEVICE void copy_step(uint32_t to) {
      if (steps_left_-- <= 0) return;
#pragma unroll
      for (int at = 0; at < Weights::kBytes; at += kThreads * kUnitBytes) {
        if (at < bytes_)
          copy_unit_async(to + at + threadIdx.x * kUnitBytes, from_ + at, kUnitBytes);
      }
      from_ += step_bytes_;
    }

   private:
    const char* from_;
    int64_t step_bytes_;
    int bytes_, steps_left_;
  };

 public:
  using Tokens = typename TokenCopier::Slabs;
  static constexpr int kUsedBytes = Tokens::kBytes + kProducts * Weights::kBytes;
  static constexpr int kStageBytes = (kUsedBytes + kSlabRowBytes - 1) & -kSlabRowBytes;
  using Pipeline = CpAsyncPipeline<Traits::kStages, kStageBytes>;

  // Starts to fill all but the last stage.
  NK_DEVICE void start(const Params& p, const Tile& tile, Steps steps) {
    const int first_k = steps.first * Traits::kTileK;
    const int end_k = min(int64_t{steps.first + steps.count} * Traits::kTileK, int64_t{p.depth});
    tokens_.start(p.a, p.a_strides, tile, tile.row, tile.end_row, first_k, end_k);
    tokens_.find_rows(p, tile);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      if constexpr (Weights::kIsPacked) {
        weights_[i].start(p, tile, i, steps);
      } else {
        weights_[i].start(p.b[i], p.b_strides + 3 * i, tile, tile.column, p.columns, first_k,
                          end_k);
      }
    }
#pragma unroll 1
    for (int index = 0; index < Traits::kStages - 1; ++index) copy(p, Pipeline::stage(index));
  }

  NK_DEVICE void copy(const Params& p, uint32_t stage) {
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const uint32_t to = stage + Tokens::kBytes + i * Weights::kBytes;
      if constexpr (Weights::kIsPacked) {
        weights_[i].copy_step(to);
      } else {
        weights_[i].copy(to, p.b_strides + 3 * i, 0, 1);
        weights_[i].advance(p.b_strides + 3 * i);
      }
    }
    if (threadIdx.x < kTokenThreads) tokens_.copy(stage, p.a_strides, 0, 1);
    tokens_.advance(p.a_strides);
    commit_copies();
  }

 private:
  TokenCopier tokens_;
  Conditional<Weights::kIsPacked, RunCopier, ByteCopier> weights_[kProducts];
};

template <class Traits, class Weights>
struct ConvertingMainloop {
  using Params = typename Traits::Params;
  using Operands = ConvertingOperands<Traits, Weights>;
  using Accums = TransposedAccumulators<Traits>;
  static constexpr int kStrips = Accums::kStrips, kBlock = 16;

  static NK_DEVICE Accums multiply(const Params& p, Operands& operands, const Tile& tile,
                                   Steps steps, int warp) {
    Accums accums = {};
    typename Weights::Strip strips[kStrips];
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      strips[i].start(p, tile, steps.first, Accums::product_of(i), Accums::column_of(warp, i));
    }
    typename Operands::Pipeline pipeline;
#pragma unroll 1
    for (int step = 0; step < steps.count; ++step) {
      pipeline.advance();
      __syncthreads();
#pragma unroll
      for (auto& strip : strips) strip.read(p, pipeline.full + Operands::Tokens::kBytes);
      operands.copy(p, pipeline.free);
#pragma unroll
      for (int slice = 0; slice < weights::kSlices; ++slice) {
        add_slice(accums, strips, pipeline.full, slice);
      }
    }
#pragma unroll
    for (int i = 0; i < kStrips; ++i) strips[i].finish(accums.strips[i]);
    return accums;
  }

  static NK_DEVICE void add_slice(Accums& accums, const typename Weights::Strip (&strips)[kStrips],
                                  uint32_t stage, int slice) {
    uint32_t converted[kStrips][4];
    convert_slices(converted, strips, slice);
#pragma unroll
    for (int row = 0; row < Accums::kRows; row += kBlock) {
      uint32_t tokens[4];
      Operands::Tokens::template read<false>(tokens, stage, row, 2 * slice);
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        warp_mma<typename Traits::Atom>(accums.strips[i].values + row / 2, converted[i], tokens);
      }
    }
  }
};

}  // namespace nk::gemm
