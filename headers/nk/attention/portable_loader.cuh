// A portable attention kernel's shared memory, and the copies that fill it.
#pragma once

#include "nk/attention/key_rows.cuh"
#include "nk/attention/rows.cuh"
#include "nk/portable/ring.cuh"
#include "nk/portable/tile.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk::attention {

// Keys and values share a ring, in the order K0, V0, K1, V1. The queries and the Work follow it.
template <class Traits>
class PortableLoader {
  using Params = typename Traits::Params;
  using Element = typename Traits::Element;
  static constexpr int kWidening = sizeof(Element) / sizeof(typename Traits::Stored);
  static constexpr int kAhead = Traits::kStages - 1;

  template <Side Which>
  static constexpr int kRowBytes =
      (Which == kKeys ? Traits::kDepthQk : Traits::kWidthV) * sizeof(Element);

 public:
  using TileQ = SlabTile<Traits::kTileM, kRowBytes<kKeys>, kWarpgroupSize>;
  template <Side Which>
  using Tile = SlabTile<Traits::kTileN, kRowBytes<Which>, kWarpgroupSize, kWidening>;

 private:
  using Ring = CopyRing<Traits::kStages,
                        Tile<(kRowBytes<kKeys> > kRowBytes<kValues>) ? kKeys : kValues>::kBytes>;

 public:
  static constexpr int kSharedBytes = Ring::kBytes + TileQ::kBytes + sizeof(Work);

  static NK_DEVICE uint32_t queries() { return shared_memory() + Ring::kBytes; }
  static NK_DEVICE Work& work() { return shared_at<Work>(queries() + TileQ::kBytes); }

  // Starts to copy the work's queries, and to fill all but one slot.
  NK_DEVICE explicit PortableLoader(const Params& p)
      : p_(p),
        head_k_(work().sequence.h / p.heads_per_k),
        head_v_(work().sequence.h / p.heads_per_v) {
    copy_queries();
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int place = work().keys.first + i / 2 * Traits::kTileN;
      i % 2 ? copy<kValues>(Ring::slot(i), place) : copy<kKeys>(Ring::slot(i), place);
    }
  }

  // The whole block asks for each tile in turn, and is then done with the one before.
  template <Side Which>
  NK_DEVICE uint32_t take(int place) {
    ring_.advance();
    if constexpr (kWidening > 1) widen<Tile<Which>>(ring_.full);
    __syncthreads();
    copy<Side((Which + kAhead) % 2)>(ring_.free, place + (Which + kAhead) / 2 * Traits::kTileN);
    return ring_.full;
  }

 private:
  NK_DEVICE void copy_queries() const {
    const int before = Traits::kIsPlanned ? work().tokens.first_query : 0;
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

  // Rows that no query of the sequence sees may hold NaN, which a weight of 0 would not hide. They
  // become zero.
  template <Side Which>
  NK_DEVICE void copy(uint32_t slot, int place) const {
    using Slabs = Tile<Which>;
    const Work& work = this->work();
    if (place < work.keys.end) {
      const int first = Traits::kListsKeys ? work.listed_at(place, Traits::kTileN).first : place;
      const int before = Traits::kIsPlanned ? work.tokens.first_key : 0;
      const KeyPlace at = {before + first, before + work.sequence.len_kv,
                           Which == kKeys ? head_k_ : head_v_, work.sequence.b};
      // Only a list's tiles start before the first key that their queries see.
      const int dead = Traits::kListsKeys ? Traits::first_key(p_, work.sequence, 0) - first : 0;
      int64_t offsets[Slabs::kPasses];
#pragma unroll
      for (int pass = 0; pass < Slabs::kPasses; ++pass) {
        const int row = pass * Slabs::kPassRows + Slabs::own_row();
        offsets[pass] = row < dead ? kAbsent : find_row<Traits, Which>(p_, at, at.first + row);
      }
#pragma unroll
      for (int pass = 0; pass < Slabs::kPasses; ++pass) {
        const char* const from = p_.kv[Which] + (offsets[pass] & ~kAbsent) + Slabs::own_byte();
        Slabs::copy(slot, pass, {from, p_.row_bytes[Which] - Slabs::own_byte()},
                    !(offsets[pass] & kAbsent));
      }
    }
    commit_copies();
  }

  // In place, each unit by the thread that copied it.
  template <class Slabs>
  static NK_DEVICE void widen(uint32_t slot) {
    const auto words = widen_words<Element, typename Traits::Stored>;
#pragma unroll
    for (int i = 0; i < Slabs::kPasses * Slabs::kSlabs; ++i) {
      const uint32_t at = Slabs::own_unit(slot, i / Slabs::kSlabs, i % Slabs::kSlabs);
      const uint4 unit = shared_at<uint4>(at);
      shared_at<uint4>(at) = words(unit.x, unit.y);
      shared_at<uint4>(at ^ kUnitBytes) = words(unit.z, unit.w);
    }
  }

  const Params& p_;
  const int head_k_, head_v_;
  Ring ring_;
};

}  // namespace nk::attention
