// A portable attention kernel's shared memory, and the copies that fill it.
#pragma once

#include "nk/attention/common/kv_rows.cuh"
#include "nk/attention/common/rows.cuh"
#include "nk/primitives/sm80/pipeline.cuh"
#include "nk/primitives/sm80/tile.cuh"

namespace nk::attention {

// Keys and values share a pipeline, in the order K0, V0, K1, V1. The queries follow it, then the
// Work and its heads of K and V.
template <class Traits>
class PortableLoader {
  using Params = typename Traits::Params;
  using Element = typename Traits::Element;
  static constexpr int kWidening = sizeof(Element) / sizeof(typename Traits::Stored);
  static constexpr int kAhead = Traits::kStages - 1;

  template <Side Which>
  static constexpr int kRowBytes =
      (Which == kKeys ? Traits::kHeadDimQk : Traits::kHeadDimV) * sizeof(Element);

 public:
  using TileQ = SlabTile<Traits::kTileM, kRowBytes<kKeys>, kWarpgroupSize>;
  template <Side Which>
  using Tile = SlabTile<Traits::kTileN, kRowBytes<Which>, kWarpgroupSize, kWidening>;

 private:
  using Pipeline =
      CpAsyncPipeline<Traits::kStages,
                      Tile<(kRowBytes<kKeys> > kRowBytes<kValues>) ? kKeys : kValues>::kBytes>;

 public:
  static constexpr int kSharedBytes =
      Pipeline::kBytes + TileQ::kBytes + sizeof(Work) + 2 * sizeof(int);

  static NK_DEVICE uint32_t queries() { return shared_memory() + Pipeline::kBytes; }
  static NK_DEVICE Work& work() { return shared_at<Work>(queries() + TileQ::kBytes); }

  // By one thread, while no other uses the last.
  static NK_DEVICE void assign(const Params& p, const Work& next) {
    work() = next;
    heads()[kKeys] = next.sequence.h / p.heads_per_k;
    heads()[kValues] = next.sequence.h / p.heads_per_v;
  }

  // Starts to copy the work's queries, and to fill all but one stage.
  NK_DEVICE explicit PortableLoader(const Params& p) : p_(p) {
    copy_queries();
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int place = work().keys.first + i / 2 * Traits::kTileN;
      i % 2 ? copy<kValues>(Pipeline::stage(i), place) : copy<kKeys>(Pipeline::stage(i), place);
    }
  }

  // The whole block asks for each tile in turn, and is then done with the one before.
  template <Side Which>
  NK_DEVICE uint32_t take(int place) {
    pipeline_.advance();
    if constexpr (kWidening > 1) widen<Tile<Which>>(pipeline_.full);
    __syncthreads();
    copy<Side((Which + kAhead) % 2)>(pipeline_.free, place + (Which + kAhead) / 2 * Traits::kTileN);
    return pipeline_.full;
  }

 private:
  static NK_DEVICE int* heads() { return reinterpret_cast<int*>(&work() + 1); }

  NK_DEVICE void copy_queries() const {
    const int before = Traits::kSplitKv ? work().tokens.first_query : 0;
    const char* const own = p_.q + work().sequence.b * p_.q_strides[0] + TileQ::own_byte();
#pragma unroll 1
    for (int pass = 0; pass < TileQ::kPasses; ++pass) {
      const Row row = Rows<Traits>::locate(p_, work(), pass * TileQ::kPassRows + TileQ::own_row());
      const char* const from =
          own + row.h * p_.q_strides[1] + (before + row.query) * p_.q_strides[2];
      TileQ::copy(queries(), pass, {from, p_.query_bytes - TileQ::own_byte()},
                  row.query < work().sequence.len_q);
    }
  }

  template <Side Which>
  NK_DEVICE void copy(uint32_t stage, int place) const {
    const Work& work = this->work();
    if (place < work.keys.end) {
      const int first =
          Traits::kBlockSparse ? work.listed_block(place, Traits::kTileN).first : place;
      const int before = Traits::kSplitKv ? work.tokens.first_key : 0;
      const KeyPlace at = {before + first, before + work.sequence.len_kv, heads()[Which],
                           work.sequence.b};
      // Only these kernels' tiles start before the first key that their queries see.
      constexpr bool kAligns = Traits::kBlockSparse || Traits::kHasDropout;
      const int dead = kAligns ? Traits::first_key(p_, work.sequence, 0) - first : 0;
      const bool is_whole = dead <= 0 && at.first + Traits::kTileN <= at.end &&
                            p_.row_bytes[Which] == kRowBytes<Which> / kWidening;
      if constexpr (Traits::kIsPaged) {
        p_.kv_alignment < kUnitBytes ? copy_misaligned<Which>(stage, at, dead)
                                     : copy_rows<Which>(stage, at, dead);
      } else {
        is_whole ? copy_whole<Which>(stage, at) : copy_rows<Which>(stage, at, dead);
      }
    }
    commit_copies();
  }

  // A quarter of the instructions of `copy_rows`.
  template <Side Which>
  NK_DEVICE void copy_whole(uint32_t stage, KeyPlace at) const {
    using Slabs = Tile<Which>;
    const int64_t* const strides = p_.kv_strides + 4 * Which;
    const int byte = Slabs::own_byte();
    const char* from = p_.kv[Which] + at.b * strides[0] + at.head * strides[1] +
                       (at.first + Slabs::own_row()) * strides[2] + byte;
#pragma unroll
    for (int pass = 0; pass < Slabs::kPasses; ++pass, from += Slabs::kPassRows * strides[2]) {
      Slabs::copy(stage, pass, {from, kRowBytes<Which> / kWidening - byte}, true);
    }
  }

  // Rows that no query of the sequence sees may hold NaN, which a weight of 0 would not hide. They
  // become zero.
  template <Side Which>
  NK_DEVICE void copy_rows(uint32_t stage, KeyPlace at, int dead) const {
    using Slabs = Tile<Which>;
    // A batch's pages are looked up together.
    constexpr int kBatch = Traits::kIsPaged ? Slabs::kPasses : 1;
#pragma unroll 1
    for (int first = 0; first < Slabs::kPasses; first += kBatch) {
      const char* rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = (first + i) * Slabs::kPassRows + Slabs::own_row();
        rows[i] = row < dead ? nullptr : find_row<Traits, Which>(p_, at, at.first + row);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int byte = Slabs::own_byte();
        Slabs::copy(stage, first + i, {rows[i] + byte, p_.row_bytes[Which] - byte}, rows[i]);
      }
    }
  }

  template <Side Which>
  NK_DEVICE void copy_misaligned(uint32_t stage, KeyPlace at, int dead) const {
    using Slabs = Tile<Which>;
#pragma unroll 1
    for (int i = 0; i < Slabs::kPasses * Slabs::kSlabs; ++i) {
      const int pass = i / Slabs::kSlabs, slab = i % Slabs::kSlabs;
      const int row = pass * Slabs::kPassRows + Slabs::own_row();
      copy_misaligned_unit<Traits, Which>(
          p_, Slabs::own_unit(stage, pass, slab),
          row < dead ? nullptr : find_row<Traits, Which>(p_, at, at.first + row),
          slab * kSlabRowBytes / kWidening + Slabs::own_byte());
    }
  }

  // In place, each unit by the thread that copied it.
  template <class Slabs>
  static NK_DEVICE void widen(uint32_t stage) {
#pragma unroll
    for (int i = 0; i < Slabs::kPasses * Slabs::kSlabs; ++i) {
      const uint32_t at = Slabs::own_unit(stage, i / Slabs::kSlabs, i % Slabs::kSlabs);
      store_widened<Traits>(shared_at<uint4>(at), at);
    }
  }

  const Params& p_;
  Pipeline pipeline_;
};

}  // namespace nk::attention
