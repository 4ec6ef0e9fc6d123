// Takes a block of four warps through a unit's steps, as far as S and dP, on cp.async and mma.sync.
#pragma once

#include "nk/attention/backward/common/softmax_gradient.cuh"
#include "nk/primitives/mma.cuh"
#include "nk/primitives/sm80/tile.cuh"

namespace nk::attention::backward {

// Shared memory holds the outer tile, and then two inner ones. Each has its two operands, and the
// stats if it is of queries.
template <class Traits>
class PortableSteps {
  using Params = typename Traits::Params;
  using Element = typename Traits::Element;
  static constexpr Axis kOuter = Traits::kOuter, kInner = Axis(1 - kOuter);
  static constexpr int kStatsBytes = Traits::kTileM / 2 * sizeof(RowPair<Traits>);

 public:
  using Softmax = SoftmaxGradient<Traits>;
  using Scores = typename Softmax::Scores;
  static constexpr int kBlock = 16, kPerUnit = kUnitBytes / sizeof(Element);

  template <Axis Along, Product Which>
  using Tile =
      SlabTile<Along == kQueries ? Traits::kTileM : Traits::kTileN,
               (Which == kScores ? Traits::kHeadDimQk : Traits::kHeadDimV) * sizeof(Element),
               kWarpgroupSize>;

  template <Axis Along>
  static constexpr int kOperandBytes = Tile<Along, kScores>::kBytes + Tile<Along, kValues>::kBytes;

  static constexpr int kStatsAt = kOperandBytes<kOuter> + 2 * kOperandBytes<kInner>;
  static constexpr int kSharedBytes = kStatsAt + (kOuter == kKeys ? 2 : 1) * kStatsBytes;

  // Calls `use(step, softmax, scores, dp, inner)` for each, where `inner` is that tile's address.
  template <class Use>
  static NK_DEVICE void each(const Params& p, const Unit& unit, Use use) {
    Walk<Traits> walk(p, unit);
    if (!walk.advance()) return;
    Step next = walk.step();
    __syncthreads();
    copy<kOuter>(p, unit.at, next, shared_memory(), stats(0));
    copy<kInner>(p, unit.at, next, inner(0), stats(0));
    bool has_more = true;
#pragma unroll 1
    for (int stage = 0; has_more; stage ^= 1) {
      const Step step = next;
      finish_copies();
      __syncthreads();
      if ((has_more = walk.advance())) {
        next = walk.step();
        copy<kInner>(p, unit.at, next, inner(stage ^ 1), stats(stage ^ 1));
      }
      const Softmax softmax(p, unit.at.sequence, step, first_row(), stats(stage));
      Scores scores = {}, dp = {};
      multiply<kScores>(scores, inner(stage));
      if constexpr (Traits::kNeedsDs) multiply<kValues>(dp, inner(stage));
      use(step, softmax, scores, dp, inner(stage));
    }
  }

  static NK_DEVICE int first_row() { return threadIdx.x / kWarpSize * kWarpRows; }

  template <Axis Along, Product Which>
  static NK_DEVICE uint32_t operand(uint32_t tile) {
    return tile + (Which == kValues) * Tile<Along, kScores>::kBytes;
  }

 private:
  static NK_DEVICE uint32_t inner(int stage) {
    return shared_memory() + kOperandBytes<kOuter> + stage * kOperandBytes<kInner>;
  }

  static NK_DEVICE uint32_t stats(int stage) {
    return shared_memory() + kStatsAt + (kOuter == kKeys) * stage * kStatsBytes;
  }

  template <Axis Along>
  static NK_DEVICE void copy(const Params& p, const Segment& at, const Step& step, uint32_t tile,
                             uint32_t stats) {
    const int row = Along == kQueries ? step.query : step.key;
    copy_operand<Along, kScores>(p, at, step.h, row, tile);
    if constexpr (Along == kInner || Traits::kNeedsDs)
      copy_operand<Along, kValues>(p, at, step.h, row, tile);
    if (const int byte = threadIdx.x * kUnitBytes; Along == kQueries && byte < kStatsBytes) {
      const char* const from = reinterpret_cast<char*>(row_pairs<Traits>(p, at, step.h, row));
      copy_unit_async(stats + byte, from + byte, kUnitBytes);
    }
  }

  // Padding becomes zero.
  template <Axis Along, Product Which>
  static NK_DEVICE void copy_operand(const Params& p, const Segment& at, int h, int row,
                                     uint32_t tile) {
    using Slabs = Tile<Along, Which>;
    const int64_t* const strides = p.operand_strides + 3 * (2 * Along + Which);
    const KeyRange live = live_rows<Traits>(p, at.sequence, Along);
    const int bytes = p.head_dims[Which] * sizeof(Element) - Slabs::own_byte();
    row += Slabs::own_row();
    const char* from = p.operands[2 * Along + Which] + at.entry * strides[0] +
                       operand_head(p, Along, Which, h) * strides[1] +
                       (at.first[Along] + row) * strides[2] + Slabs::own_byte();
#pragma unroll
    for (int pass = 0; pass < Slabs::kPasses; ++pass) {
      Slabs::copy(operand<Along, Which>(tile), pass, {from, bytes},
                  live.first <= row && row < live.end);
      row += Slabs::kPassRows;
      from += Slabs::kPassRows * strides[2];
    }
  }

  template <Product Which>
  static NK_DEVICE void multiply(Scores& product, uint32_t inner) {
#pragma unroll
    for (int d = 0; d < (Which == kScores ? Traits::kHeadDimQk : Traits::kHeadDimV); d += kBlock) {
      uint32_t a[4];
      Tile<kOuter, Which>::template read<true>(a, operand<kOuter, Which>(shared_memory()),
                                               first_row(), d / kPerUnit);
#pragma unroll
      for (int row = 0; row < Traits::kInnerRows; row += kBlock) {
        uint32_t b[4];
        Tile<kInner, Which>::template read<false>(b, operand<kInner, Which>(inner), row,
                                                  d / kPerUnit);
        warp_mma<typename Traits::Atom>(product.values + row / 2, a, b);
      }
    }
  }
};

}  // namespace nk::attention::backward
