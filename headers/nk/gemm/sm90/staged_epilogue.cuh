// Turns a tile's accumulators into results, which leave through shared memory.
#pragma once

#include "nk/gemm/common/epilogue_op.cuh"
#include "nk/gemm/sm90/operands.cuh"
#include "nk/primitives/sm90/chunk.cuh"

namespace nk::gemm {

// The last kHeldChunks of a tile wait in registers, already rounded, and leave one at a time under
// the next tile's MMAs. So the tensor cores idle only while the accumulators are converted, and the
// SMs' writes do not all meet in L2 at once.
template <class Traits>
class StagedEpilogue {
  using Params = typename Traits::Params;
  using Op = EpilogueOp<typename Traits::Functor>;
  using Stages = typename HopperOperands<Traits>::Stages;
  using Accums = TileAccumulators<Traits>;
  using Accs = TileAccumulators<Traits, typename Op::Acc>;
  using Result = Chunk<typename Op::Result>;
  using Addend = Chunk<typename Op::Addend>;
  using Writer = ChunkWriter<typename Op::Result>;
  using Consumers = NamedBarrier<Traits::kConsumers * kWarpgroupSize>;

  static constexpr int kDrainedBarrier = 1 + Traits::kConsumers;  // after the writers'
  static constexpr int kRows = Traits::tile_shape().tile_rows;
  static constexpr int kColumns = Traits::tile_shape().tile_columns;
  static constexpr int kChunks = Accums::kResults / Result::kValues;
  static constexpr int kHeld = Traits::kHeldChunks;
  static_assert(kHeld <= kChunks && kColumns % Result::kColumns == 0);

 public:
  static constexpr int kSharedBytes = Traits::kConsumers * kWarpsPerGroup * Writer::kBytesPerWarp;

  static NK_DEVICE void prefetch_maps(const Params& p) {
    if (p.has_d_map) prefetch(p.d_map);
  }

  // C follows a tile's operands through the pipeline, one slab to a stage, so it needs no memory of
  // its own and is on its way before the MMAs end.
  static NK_DEVICE void load_c(const Params& p, Stages& stages, Tile tile) {
#pragma unroll 1
    for (int column = 0; column < kColumns; column += Addend::kColumns) {
      const auto stage = stages.producer_acquire(kRows * kSlabRowBytes);
      const BoxOrigin at = {tile.column + column, tile.row, tile.inner_batch, tile.outer_batch};
      if (Traits::is_swap_ab(p)) {
#pragma unroll
        for (int row = 0; row < kRows; row += kMmaRows) {
          const BoxOrigin swapped = {at.row + row, at.column, at.inner_batch, at.outer_batch};
          tma_load(stage.data + row * kSlabRowBytes, p.c_map, swapped, stage.full);
        }
      } else {
        tma_load(stage.data, p.c_map, at, stage.full);
      }
    }
  }

  NK_DEVICE StagedEpilogue(const Params& p, uint32_t buffers, int warp)
      : p_(p), writer_(buffers, warp), warp_(warp) {}

  // Nothing may still be held.
  NK_DEVICE void finish(Accums& accums, Stages& stages, const Tile& tile) {
    if constexpr (kSame<Accums, Accs>) {
      if (p_.has_c || p_.alpha != 1) scale(accums, accums, stages);
      round_and_store(accums, tile);
    } else {
      Accs accs;
      scale(accums, accs, stages);
      round_and_store(accs, tile);
    }
  }

  // One chunk of the last finished tile, or all that are left.
  NK_DEVICE void store_held(const Tile& tile, bool all) {
#pragma unroll 1
    for (bool more = true; more && next_held_ != kHeld; more = all) {
      const uint32_t buffer = writer_.free_buffer();
      // A branch for each, because a register array cannot take a run-time index.
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i == next_held_) write(held_[i], buffer);
      }
      send(tile, kChunks - kHeld + next_held_++);
    }
  }

  // In place of `finish`. This tells the compiler that the held chunks' registers are free.
  NK_DEVICE void skip() {
#pragma unroll
    for (Result& chunk : held_) chunk = {};
  }

  NK_DEVICE void close(const Tile& tile) {
    store_held(tile, true);
    writer_.close();
  }

 private:
  NK_DEVICE void scale(const Accums& accums, Accs& accs, Stages& stages) const {
    if (!p_.has_c) {
#pragma unroll
      for (int i = 0; i < Accums::kSize; ++i) accs[i] = Op::scaled(p_, accums[i]);
      return;
    }
#pragma unroll
    for (int slab = 0; slab < kColumns / Addend::kColumns; ++slab) {
      const auto stage = stages.consumer_wait();
#pragma unroll
      for (int first = slab * Addend::kValues; first < Accums::kResults;
           first += Accums::Strip::kSize) {
        const Addend c = read_c(stage.data, Accums::first_row(warp_, first));
#pragma unroll
        for (int i = 0; i < Addend::kValues; ++i) {
          const int own = first + i, partner = own + Accums::kToPartner;
          accs[own] = Op::scaled(p_, accums[own], c[i]);
          if (partner != own) accs[partner] = Op::scaled(p_, accums[partner], c[i]);
        }
      }
      fence_async_proxy();
      __syncwarp();
      Stages::consumer_release(stage);
    }
  }

  NK_DEVICE Addend read_c(uint32_t stage, int row) const {
    Addend c;
    if constexpr (Traits::kCanSwapAB) {
      if (p_.is_swap_ab) {
        c.read_transposed(stage + (row & -kMmaRows) * kSlabRowBytes, warp_);
        return c;
      }
    }
    c.read(stage + row * kSlabRowBytes);
    return c;
  }

  NK_DEVICE void round_and_store(const Accs& accs, const Tile& tile) {
    if (HopperOperands<Traits>::is_one_wave(p_)) Consumers{kDrainedBarrier}.sync();
#pragma unroll
    for (int chunk = 0; chunk < kChunks - kHeld; ++chunk) {
      const Result rounded = round(accs, tile, chunk);
      write(rounded, writer_.free_buffer());
      send(tile, chunk);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = round(accs, tile, kChunks - kHeld + i);
    next_held_ = 0;
  }

  NK_DEVICE Result round(const Accs& accs, const Tile& tile, int chunk) const {
    const auto value = [&](int i) {
      return Op::value(p_, accs[i], accs[i + Accums::kToPartner], tile,
                       tile.row + Accums::row(warp_, i), tile.column + Accums::column(i));
    };
    Result rounded;
#pragma unroll
    for (int i = 0; i < Result::kValues; i += 2) {
      const int first = chunk * Result::kValues + i;
      rounded.set_pair(i, value(first), value(first + 1));
    }
#pragma unroll
    for (uint32_t& word : rounded.words) word = tile.is_padding ? 0 : word;
    return rounded;
  }

  NK_DEVICE void write(const Result& chunk, uint32_t buffer) const {
    if constexpr (Traits::kCanSwapAB) {
      if (p_.is_swap_ab) return writer_.write_transposed(chunk, warp_);
    }
    chunk.write(buffer);
  }

  NK_DEVICE void send(const Tile& tile, uint32_t chunk) {
    const int row = tile.row + Accums::first_row(warp_, chunk * Result::kValues);
    const int across = chunk * Result::kColumns % kColumns, column = tile.column + across;
    const int own_columns = Traits::launched(p_).tile_columns - across;
    if (Traits::is_swap_ab(p_)) {
      const int share = warp_ % kWarpsPerGroup * kWarpRows;
      const BoxOrigin at = {row - share, column + share, tile.inner_batch, tile.outer_batch};
      return writer_.send_transposed(p_.d_map, at, own_columns - share, warp_);
    }
    // TMA stops at the end of the matrix, but not at the end of a group or of a runtime width.
    const bool is_whole = row + kWarpRows <= tile.end_row || tile.end_row == p_.rows;
    if (p_.has_d_map && is_whole && own_columns >= Result::kColumns) {
      writer_.send(p_.d_map, {column, row, tile.inner_batch, tile.outer_batch});
    } else if (row < tile.end_row) {
      auto* const corner = Op::locate(p_.d, p_.d_strides, tile, row, column);
      const int rows = tile.end_row - row, columns = min(own_columns, p_.columns - column);
      if (p_.has_d_map) {
        writer_.copy(corner, p_.d_strides[2], rows, columns);
      } else {
        constexpr int kUnrolled = Traits::kRuntimeWidth ? kWarpRows / 2 : kWarpRows;
        writer_.template scatter<kUnrolled>(corner, p_.d_strides[2], p_.d_strides[3], rows,
                                            columns);
      }
    }
  }

  const Params& p_;
  Writer writer_;
  int warp_;
  Result held_[kHeld ? kHeld : 1];
  int next_held_ = kHeld;
};

}  // namespace nk::gemm
