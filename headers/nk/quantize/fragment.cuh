// What quantising and dequantising share: a block takes a 128 x 128 tile, and a thread 8 x 8 of it.
#pragma once

#include "nk/primitives/grid.cuh"
#include "nk/quantize/scales.cuh"

namespace nk::quantize {

constexpr int kTileSide = 128, kFragmentSide = 8, kFragmentsAcross = kTileSide / kFragmentSide;

// Columns are the axis that is contiguous, if any is. Arrays of strides list the columns' first,
// then the rows', then the batch axes'.
template <class Traits>
class Fragment {
  using Params = typename Traits::Params;
  using From = typename Traits::From;
  using To = typename Traits::To;

  template <class Element>
  struct alignas(sizeof(Element) == 1 ? 8 : 16) Row {
    uint32_t words[kFragmentSide * sizeof(Element) / 4];
  };

 public:
  float values[kFragmentSide][kFragmentSide];
  int row, column;
  int64_t scale_offset = 0, amax_offset = 0;  // of the fragment's matrix

  static NK_DEVICE int row_in_tile() { return threadIdx.x / kFragmentsAcross * kFragmentSide; }
  static NK_DEVICE int column_in_tile() { return threadIdx.x % kFragmentsAcross * kFragmentSide; }

  NK_DEVICE Fragment(const Params& p, uint64_t tile) : p_(p), from_(p.from), to_(p.to) {
    column = tile % p.tile_counts[0] * kTileSide + column_in_tile();
    tile /= p.tile_counts[0];
    row = tile % p.tile_counts[1] * kTileSide + row_in_tile();
    tile /= p.tile_counts[1];
#pragma unroll 1
    for (int axis = 2; axis < p.rank; ++axis) {
      const int64_t index = tile % p.tile_counts[axis];
      tile /= p.tile_counts[axis];
      from_ += index * p.from_strides[axis];
      to_ += index * p.to_strides[axis];
      scale_offset += index * p.scale_strides[axis];
      amax_offset += index * p.amax_strides[axis];
    }
    from_ += row * p.from_strides[1] + column * p.from_strides[0];
    to_ += row * p.to_strides[1] + column * p.to_strides[0];
  }

  // Values past the edges are zero.
  NK_DEVICE void load() {
    Row<From> rows[kFragmentSide] = {};
    if (p_.from_is_aligned && column + kFragmentSide <= p_.columns) {
#pragma unroll
      for (int i = 0; i < kFragmentSide; ++i) {
        const From* from = from_ + i * p_.from_strides[1];
        if (row + i < p_.rows) rows[i] = *reinterpret_cast<const Row<From>*>(from);
      }
    } else if (column < p_.columns) {
#pragma unroll
      for (int i = 0; i < kFragmentSide; ++i) {
        if (row + i < p_.rows) rows[i] = gather(from_ + i * p_.from_strides[1]);
      }
    }
#pragma unroll
    for (int i = 0; i < kFragmentSide; ++i) widen(rows[i], values[i]);
  }

  NK_DEVICE void store() const {
    const bool whole = p_.to_is_aligned && column + kFragmentSide <= p_.columns;
#pragma unroll
    for (int i = 0; i < kFragmentSide; ++i) {
      if (row + i >= p_.rows) break;
      To* const to = to_ + i * p_.to_strides[1];
      if (whole) {
        *reinterpret_cast<Row<To>*>(to) = narrow(values[i]);
      } else {
#pragma unroll
        for (int j = 0; j < kFragmentSide; ++j) {
          if (column + j < p_.columns) to[j * p_.to_strides[0]] = round_to<To>(values[i][j]);
        }
      }
    }
  }

 private:
  NK_DEVICE Row<From> gather(const From* from) const {
    constexpr int kPerWord = 4 / sizeof(From);
    Row<From> gathered = {};
#pragma unroll
    for (int j = 0; j < kFragmentSide; ++j) {
      if (column + j >= p_.columns) break;
      gathered.words[j / kPerWord] |= bits_of(from[j * p_.from_strides[0]])
                                      << j % kPerWord * 8 * sizeof(From);
    }
    return gathered;
  }

  static NK_DEVICE uint32_t bits_of(From value) {
    if constexpr (kSame<From, float>) {
      return __float_as_uint(value);
    } else if constexpr (kSame<From, int8_t>) {
      return uint8_t(value);
    } else {
      return value.bits;
    }
  }

  static NK_DEVICE void widen(const Row<From>& row, float (&wide)[kFragmentSide]) {
#pragma unroll
    for (int j = 0; j < kFragmentSide; j += 2) {
      float2 pair;
      if constexpr (kSame<From, float>) {
        pair = {__uint_as_float(row.words[j]), __uint_as_float(row.words[j + 1])};
      } else {
        pair = unpack<From>(row.words[j * sizeof(From) / 4] >> j * sizeof(From) % 4 * 8);
      }
      wide[j] = pair.x;
      wide[j + 1] = pair.y;
    }
  }

  static NK_DEVICE Row<To> narrow(const float (&wide)[kFragmentSide]) {
    Row<To> row;
#pragma unroll
    for (int word = 0; word < sizeof(row) / 4; ++word) {
      const float* own = wide + word * 4 / sizeof(To);
      if constexpr (kSame<To, float>) {
        row.words[word] = __float_as_uint(own[0]);
      } else if constexpr (sizeof(To) == 2) {
        row.words[word] = pack<To>(own[0], own[1]);
      } else {
        row.words[word] = join_pairs(pack<To>(own[0], own[1]), pack<To>(own[2], own[3]));
      }
    }
    return row;
  }

  const Params& p_;
  const From* from_;
  To* to_;
};

}  // namespace nk::quantize
