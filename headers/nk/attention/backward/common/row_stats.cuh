// What the preprocessing kernel leaves for each query, and for each tile of queries.
#pragma once

#include "nk/attention/backward/common/segments.cuh"

namespace nk::attention::backward {

// Of two neighbouring queries. A query that sees no key has an `lse` of +inf, and a `delta` of 0.
template <class Traits>
struct RowPair {
  // `lse` is in powers of two, unless there is a score functor. `delta` is rowsum(dO * O) - dstats,
  // times the share that dropout keeps. `excess` is what rounding took from a huge LSE, in powers
  // of two.
  enum Stat { kLse, kDelta, kExcess };
  float2 stats[2 + Traits::kHasExcess];
};

// Scratch memory pads each segment's queries to this many, so that no tile spans two.
constexpr int kPaddedQueries = 128;

template <class Traits, class Params>
NK_DEVICE uint32_t padded_row(const Params& p, const Segment& at, int query) {
  return Segments<Traits>::first_tile(p, at, kQueries, kPaddedQueries) * kPaddedQueries + query;
}

template <class Traits, class Params>
NK_DEVICE RowPair<Traits>* row_pairs(const Params& p, const Segment& at, int h, int query) {
  const uint64_t row = uint64_t(h) * p.padded_rows + padded_row<Traits>(p, at, query);
  return static_cast<RowPair<Traits>*>(p.row_stats) + row / 2;
}

// A tile of keys' place among those that a tile of queries sees, or 0 if the mask hides it.
struct Visit {
  uint32_t bits;

  static NK_DEVICE Visit of(bool is_masked, bool is_last, uint32_t rank) {
    return {1u | is_masked << 1 | is_last << 2 | rank << 3};
  }
  NK_DEVICE bool is_masked() const { return bits & 2; }
  NK_DEVICE bool is_last() const { return bits & 4; }
  NK_DEVICE uint32_t rank() const { return bits >> 3; }
};

// Under a user's mask, a table holds the visits of each tile of queries. Their count comes first.
template <class Traits, class Params>
NK_DEVICE uint32_t* listed_visits(const Params& p, uint32_t query_tile, int h) {
  const uint64_t row = uint64_t{query_tile} * p.listed_heads + (p.listed_heads > 1 ? h : 0);
  return p.visits + row * p.visits_stride + 1;
}

// All that any of a tile's queries sees.
template <class Traits, class Params>
NK_DEVICE KeyRange keys_seen(const Params& p, const Sequence& at, int query, int queries) {
  const int last = min(query + queries, at.len_q) - 1;
  if (last < query) return {0, 0};
  return {Traits::first_key(p, at, query), Traits::end_key(p, at, last)};
}

}  // namespace nk::attention::backward
