// Turns a tile's accumulators into results, which leave through shared memory.
#pragma once

#include "nk/gemm/common/epilogue_op.cuh"
#include "nk/gemm/sm90/staged_inputs.cuh"

namespace nk::gemm {

// The first matrix's last kHeldChunks wait in registers, already rounded, and leave one at a time
// under the next tile's MMAs. So the tensor cores idle only while the accumulators are converted,
// and the SMs' writes do not all meet in L2 at once.
template <class Traits>
class StagedEpilogue {
  using Params = typename Traits::Params;
  using Op = EpilogueOp<typename Traits::Functor>;
  using Stages = typename HopperOperands<Traits>::Stages;
  using Accums = TileAccumulators<Traits>;
  using Accs = TileAccumulators<Traits, typename Op::Acc>;
  using Matrices = typename Op::Matrices;
  using Held =
      Chunk<ElementOf<Conditional<Matrices::kSize != 0, Matrices, Tuple<float>>, Index<0>>>;
  using Addend = Chunk<typename Op::Addend>;
  using Consumers = NamedBarrier<Traits::kConsumers * kWarpgroupSize>;

  static constexpr int kDrainedBarrier = 1 + Traits::kConsumers;  // after the writers'
  static constexpr int kRows = Traits::tile_shape().tile_rows;
  static constexpr int kColumns = Traits::tile_shape().tile_columns;
  static constexpr int kChunks = Accums::kResults / Held::kValues;  // of the first matrix
  static constexpr int kHeld = Traits::kHeldChunks, kStrips = Accums::kResultStrips;
  static_assert(kHeld <= kChunks && kColumns % kPanelColumns == 0);

 public:
  static constexpr int kSharedBytes =
      Traits::kConsumers * kWarpsPerGroup * ChunkWriter::kBytesPerWarp;

  static NK_DEVICE void prefetch_maps(const Params& p) {
    if constexpr (Matrices::kSize > 0) {
#pragma unroll
      for (int matrix = 0; matrix < Matrices::kSize; ++matrix) {
        if (has_map(p, matrix)) prefetch(p.d_maps[matrix]);
      }
    }
  }

  // By the producer, after a tile's operands.
  static NK_DEVICE void load_inputs(const Params& p, Stages& stages, const Tile& tile) {
    if (p.has_c) load_c(p, stages, tile);
    if constexpr (Traits::kStagesInputs) StagedInputs<Traits>::load(p, stages, tile);
  }

  static NK_DEVICE int stages_of_inputs(const Params& p) {
    return (p.has_c ? kColumns / Addend::kColumns : 0) + StagedInputs<Traits>::stages();
  }

  NK_DEVICE StagedEpilogue(const Params& p, uint32_t buffers, int warp)
      : p_(p), writer_(buffers, warp), warp_(warp) {}

  // Loads cannot pass a panel's stores, so each panel would wait for L2 in turn.
  NK_DEVICE void prefetch_vectors(const Tile& tile) const {
    const int row = tile.row + lane_index() * kRows / kWarpSize;
    const int column = tile.column + lane_index() * kColumns / kWarpSize;
    Op::prefetch_vectors(p_, matrix_of(p_, tile), Op::kTransposed ? column : row,
                         Op::kTransposed ? row : column);
  }

  // Nothing may still be held.
  NK_DEVICE void finish(Accums& accums, Stages& stages, const Tile& tile) {
    if constexpr (kSame<Accums, Accs>) {
      if (p_.has_c || p_.alpha != 1) scale(accums, accums, stages);
      round_and_store(accums, stages, tile);
    } else {
      Accs accs;
      scale(accums, accs, stages);
      round_and_store(accs, stages, tile);
    }
  }

  // One chunk of the last finished tile, or all that are left.
  NK_DEVICE void store_held(const Tile& tile, bool all) {
    if constexpr (kHeld > 0) {
#pragma unroll 1
      for (bool more = true; more && next_held_ != kHeld; more = all) {
        const uint32_t buffer = writer_.free_buffer();
        // A branch for each, because a register array cannot take a run-time index.
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          if (i == next_held_) write(held_[i], buffer);
        }
        send(Index<0>{}, tile, kChunks - kHeld + next_held_++);
      }
    }
  }

  // In place of `finish`. This tells the compiler that the held chunks' registers are free.
  NK_DEVICE void skip() {
#pragma unroll
    for (Held& chunk : held_) chunk = {};
  }

  NK_DEVICE void close(const Tile& tile) {
    store_held(tile, true);
    writer_.close();
  }

 private:
  // Only the first matrix may be a view that TMA cannot write.
  static NK_DEVICE bool has_map(const Params& p, int matrix) { return matrix > 0 || p.has_d_map; }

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

  // Panels are numbered down the warp's strips, and then across the tile.
  NK_DEVICE void round_and_store(const Accs& accs, Stages& stages, const Tile& tile) {
    if (HopperOperands<Traits>::is_one_wave(p_)) Consumers{kDrainedBarrier}.sync();
    StagedInputs<Traits> inputs;
#pragma unroll
    for (int panel = 0; panel < kColumns / kPanelColumns * kStrips; ++panel) {
      const int strip = panel % kStrips, across = panel / kStrips * kPanelColumns;
      const int first = strip * Accums::Strip::kSize + across / 2;
      if (strip == 0) inputs.read_panel(stages, warp_, across + kPanelColumns == kColumns);
      const auto values = [&](int i) {
        const int row = tile.row + Accums::row(warp_, first + i);
        const int column = tile.column + Accums::column(first + i);
        const auto own = accs[first + i], partner = accs[first + i + Accums::kToPartner];
        if constexpr (Traits::kStagesInputs) {
          return Op::apply(p_, own, partner, inputs.at(strip, i), matrix_of(p_, tile), row, column);
        } else {
          return Op::values(p_, own, partner, tile, row, column);
        }
      };
      typename Matrices::template Each<Panel> rounded;
      FragmentReducer<typename Traits::Functor, kPanelColumns> reducer;
#pragma unroll
      for (int i = 0; i < kPanelColumns / 2; i += 2) {
        const auto left = values(i), right = values(i + 1);
        for_each_index<Matrices::kSize>([&](auto matrix) {
          rounded[matrix].set_pair(i, left.matrices[matrix], right.matrices[matrix]);
        });
        reducer.set(i, left.terms);
        reducer.set(i + 1, right.terms);
      }
      for_each_index<Matrices::kSize>(
          [&](auto matrix) { store_or_hold(matrix, rounded[matrix], tile, panel); });
      reducer.reduce(p_, tile, tile.row + Accums::first_row(warp_, first), tile.column + across);
    }
    next_held_ = 0;
  }

  template <int I, class Element>
  NK_DEVICE void store_or_hold(Index<I> matrix, Panel<Element> rounded, const Tile& tile,
                               int panel) {
#pragma unroll
    for (int part = 0; part < Panel<Element>::kChunks; ++part) {
      const int chunk = panel * Panel<Element>::kChunks + part;
#pragma unroll
      for (uint32_t& word : rounded.chunks[part].words) word = tile.is_padding ? 0 : word;
      if constexpr (I == 0 && kHeld > 0) {
        if (chunk >= kChunks - kHeld) {
          held_[chunk - (kChunks - kHeld)] = rounded.chunks[part];
          continue;
        }
      }
      write(rounded.chunks[part], writer_.free_buffer());
      send(matrix, tile, chunk);
    }
  }

  template <class Element>
  NK_DEVICE void write(const Chunk<Element>& chunk, uint32_t buffer) const {
    if constexpr (Traits::kCanSwapAB) {
      if (p_.is_swap_ab) return writer_.write_transposed(chunk, warp_);
    }
    chunk.write(buffer);
  }

  template <int I>
  NK_DEVICE void send(Index<I> matrix, const Tile& tile, uint32_t chunk) {
    constexpr int kParts = Panel<ElementOf<Matrices, Index<I>>>::kChunks;
    constexpr int kChunkColumns = kPanelColumns / kParts;
    const uint32_t panel = chunk / kParts;
    const int row = tile.row + Accums::first_row(warp_, panel % kStrips * Accums::Strip::kSize);
    const int across = panel / kStrips * kPanelColumns + chunk % kParts * kChunkColumns;
    const int column = tile.column + across;
    const int own_columns = Traits::launched(p_).tile_columns - across;
    if (Traits::is_swap_ab(p_)) {
      const int share = warp_ % kWarpsPerGroup * kWarpRows;
      const BoxOrigin at = {row - share, column + share, tile.inner_batch, tile.outer_batch};
      return writer_.send_transposed(p_.d_maps[I], at, own_columns - share, warp_);
    }
    // TMA stops at the end of the matrix, but not at the end of a group or of a runtime width.
    const bool is_whole = row + kWarpRows <= tile.end_row || tile.end_row == p_.rows;
    if (has_map(p_, I) && is_whole && own_columns >= kChunkColumns) {
      writer_.send(p_.d_maps[I], {column, row, tile.inner_batch, tile.outer_batch});
    } else if (row < tile.end_row) {
      auto* const corner = Op::locate(p_, matrix, tile, row, column);
      const Strides& strides = p_.d_strides[I];
      const int rows = tile.end_row - row, columns = min(own_columns, p_.columns - column);
      if (has_map(p_, I)) {
        writer_.copy(corner, strides.row, rows, columns);
      } else {
        constexpr int kUnrolled = Traits::kRuntimeWidth ? kWarpRows / 2 : kWarpRows;
        writer_.scatter<kUnrolled>(corner, strides.row, strides.column, rows, columns);
      }
    }
  }

  const Params& p_;
  ChunkWriter writer_;
  int warp_;
  Held held_[kHeld ? kHeld : 1];
  int next_held_ = kHeld;
};

}  // namespace nk::gemm
