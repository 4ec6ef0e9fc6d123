// The unit of an attention kernel's work: a tile of queries, and the keys that they can see.
#pragma once

#include "nk/primitives/base.cuh"

namespace nk::attention {

// What a mask or score functor knows, beside the query i and the key j.
struct Sequence {
  int b, h;
  int delta;  // query i lies on the diagonal at key i + delta
  int len_q, len_kv, start_kv;
};

// Where a varlen sequence starts in the tensors, and how many rows it has there, padded or not.
struct Tokens {
  int first_query, first_key, queries;
};

struct KeyRange {
  int first, end;

  __device__ bool empty() const { return first >= end; }
};

// What the scales of FP8 tensors come to, for one head.
struct HeadScales {
  float of_scores, of_values, of_result;  // the last is a reciprocal
};

// start + offset, in a tile that starts at a multiple of its width. Spelled so, it lets the
// compiler read a table of blocks, as in `t[i >> 7, j >> 7]`, once and not for every score.
template <int Width>
NK_DEVICE int within_tile(int start, int offset) {
  return (Width & Width - 1) == 0 ? start | offset : start + offset;
}

// The keys of one step.
struct KeyTile {
  int first;
  bool is_masked;

  __device__ int as_entry() const { return first + is_masked; }
  static __device__ KeyTile of_entry(int entry) { return {entry & ~1, bool(entry & 1)}; }
};

// Steps count through `keys`, a tile's width at a time. Under a mask of the user's those are not
// the keys themselves but places in its block-sparse list, which has only the visible tiles.
struct alignas(16) Work {
  KeyRange keys;      // that any of the queries sees; empty once there is no more work
  KeyRange unmasked;  // that all of them see
  Sequence sequence;
  int first_query;
  HeadScales scales;
  const int* block_list;
  uint2 dropout_origin;

  // Only a split-KV kernel has the rest.
  static constexpr int kWhole = -1;
  Tokens tokens;
  int partial, split;  // `partial` indexes the partial results, unless it is kWhole
  int merged_splits;   // all of the tile's, if this kernel adds them up itself, and otherwise 1

  __device__ KeyTile listed_block(uint32_t place, uint32_t width) const {
    return KeyTile::of_entry(block_list[place / width]);
  }
};

template <class Traits>
NK_DEVICE KeyTile find_keys(const Work& work, KeyRange unmasked, int place) {
  if constexpr (Traits::kBlockSparse) {
    return KeyTile::of_entry(uniform(work.listed_block(place, Traits::kTileN).as_entry()));
  }
  return {place, place < unmasked.first || place + Traits::kTileN > unmasked.end};
}

}  // namespace nk::attention
