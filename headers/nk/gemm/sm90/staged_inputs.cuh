// Brings an epilogue's whole-tensor inputs through the operands' pipeline.
#pragma once

#include "nk/gemm/sm90/operands.cuh"
#include "nk/primitives/sm90/chunk.cuh"
#include "nk/primitives/tuple.cuh"

namespace nk::gemm {

// Their slabs follow a tile's operands, and any c, as many to a stage as fit. So they need no
// memory of their own, and are on their way before the MMAs end. They come panel by panel.
template <class Traits>
class StagedInputs {
  using Params = typename Traits::Params;
  using Inputs = Conditional<Traits::kStagesInputs, typename Traits::Functor::WholeInputs, Tuple<>>;
  using Stages = typename HopperOperands<Traits>::Stages;
  using Accums = TileAccumulators<Traits>;
  static constexpr int kRows = Traits::tile_shape().tile_rows, kSlabBytes = kRows * kSlabRowBytes;
  static constexpr int kColumns = Traits::tile_shape().tile_columns;

 public:
  // That a tile's inputs take.
  static NK_DEVICE int stages() {
    int slabs = 0;
    for_each_index<Inputs::kSize>([&](auto input) {
      slabs += kColumns / Chunk<ElementOf<Inputs, decltype(input)>>::kColumns;
    });
    return divide_up(slabs, Traits::kSlabsPerStage);
  }

  static NK_DEVICE void load(const Params& p, Stages& stages, const Tile& tile) {
    typename Stages::Stage stage = {};
    int slabs = 0, bytes = 0;
    // The bytes may land before they are announced, since the phase also waits for this arrival.
    const auto announce = [&] {
      stage.full.arrive_expecting(bytes);
      slabs = bytes = 0;
    };
#pragma unroll 1
    for (int panel = 0; panel < kColumns; panel += kPanelColumns) {
      for_each_index<Inputs::kSize>([&](auto input) {
        using Part = Chunk<ElementOf<Inputs, decltype(input)>>;
#pragma unroll
        for (int column = 0; column < kPanelColumns; column += Part::kColumns) {
          if (slabs == 0) stage = stages.producer_wait();
          const BoxOrigin at = {tile.column + panel + column, tile.row, tile.inner_batch,
                                tile.outer_batch};
          tma_load(stage.data + slabs * kSlabBytes, p.input_maps[input], at, stage.full);
          bytes += kRows * Part::kRowBytes;
          if (++slabs == Traits::kSlabsPerStage) announce();
        }
      });
    }
    if (slabs) announce();
  }

  // A consumer warp takes each panel in turn into its registers.
  NK_DEVICE void read_panel(Stages& stages, int warp, bool is_last) {
    for_each_index<Inputs::kSize>([&](auto input) {
      using Element = ElementOf<Inputs, decltype(input)>;
#pragma unroll
      for (int part = 0; part < Panel<Element>::kChunks; ++part) {
        if (slabs_ == 0) stage_ = stages.consumer_wait();
#pragma unroll
        for (int strip = 0; strip < Accums::kResultStrips; ++strip) {
          const int row = Accums::first_row(warp, strip * Accums::Strip::kSize);
          panels_[strip][input].chunks[part].read(stage_.data + slabs_ * kSlabBytes +
                                                  row * Chunk<Element>::kRowBytes);
        }
        if (++slabs_ == Traits::kSlabsPerStage) release();
      }
    });
    if (is_last && slabs_) release();
  }

  NK_DEVICE Inputs at(int strip, int i) const {
    Inputs elements;
    for_each_index<Inputs::kSize>([&](auto input) { elements[input] = panels_[strip][input][i]; });
    return elements;
  }

 private:
  NK_DEVICE void release() {
    fence_async_proxy();
    __syncwarp();
    Stages::consumer_release(stage_);
    slabs_ = 0;
  }

  typename Inputs::template Each<Panel> panels_[Accums::kResultStrips];
  typename Stages::Stage stage_ = {};
  int slabs_ = 0;  // that have been read from it
};

}  // namespace nk::gemm
