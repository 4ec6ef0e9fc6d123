// Which query of which head each row of a tile holds.
#pragma once

#include "nk/attention/common/work.cuh"

namespace nk::attention {

struct Row {
  int query, h;
};

// In a split-KV kernel a group of heads shares a tile (packed GQA), so its keys are read once. Each
// consumer's strip then has `strip_queries` queries, each with a row for every head. Rows that are
// left over hold no query.
template <class Traits>
struct Rows {
  using Params = typename Traits::Params;
  static constexpr uint32_t kStripRows = Traits::kTileM < 64 ? Traits::kTileM : 64;
  static constexpr int kNoQuery = 1 << 29;

  static NK_DEVICE int tile_queries(const Params& p) {
    if constexpr (Traits::kSplitKv) return p.tile_queries;
    return Traits::kTileM;
  }

  static NK_DEVICE int end_query(const Params& p, const Work& work) {
    return Traits::kSplitKv ? work.tokens.queries : p.seq_q;
  }

  static NK_DEVICE Row locate(const Params& p, const Work& work, uint32_t row) {
    if constexpr (Traits::kSplitKv) {
      const int within = row % kStripRows, query = within * p.group_reciprocal >> 16;
      const int before = work.first_query + row / kStripRows * p.strip_queries;
      return {query < p.strip_queries ? before + query : kNoQuery,
              work.sequence.h + within - query * int(p.group_heads)};
    }
    return {work.first_query + int(row), work.sequence.h};
  }

  static NK_DEVICE Sequence sequence(const Work& work, Row row) {
    Sequence at = work.sequence;
    at.h = row.h;
    return at;
  }
};

}  // namespace nk::attention
