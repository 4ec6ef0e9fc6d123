// The split-KV schedule, which the planner writes on the device for the kernels after it.
#pragma once

#include "nk/attention/common/lengths.cuh"

namespace nk::attention {

// A tile holds some queries of a group of heads that share their keys. A unit of work is one split
// of a tile's keys, or all of them in a chain. A partial is room for one unit's result.
struct PlanCounts {
  uint32_t units, partials, tiles;  // the last, for one group
};

struct alignas(16) PlanEntry {
  PlanCounts first;
  uint32_t splits;  // of each of its tiles
  Sequence sequence;
  Tokens tokens;
  uint32_t tiles, steps;  // the second, of its last tile, if that may be split
  uint32_t units;         // of each of its tiles
};

struct alignas(16) Plan {
  PlanCounts total;
  uint32_t claimed;  // units, beyond each block's first
  PlanEntry entries[1];
};

// What the combine kernel needs to know of a partial result.
struct alignas(16) PartialInfo {
  int b, h, first_token, queries;
  int split, splits;
  float result_scale;  // a reciprocal
};

// A sequence ends at the largest of these so far, so bad cu_seqlens only make sequences empty.
template <class Params>
NK_DEVICE uint32_t read_offset(const Params& p, int side, uint32_t index) {
  const int tokens = side ? p.seq_kv : p.seq_q;
  if (!p.cu_seqlens[side] || index > p.batch) return tokens;
  const volatile int* const offsets = p.cu_seqlens[side];  // as the lengths are
  return max(0, min(offsets[index * p.cu_seqlens_strides[side]], tokens));
}

// Fills in `sequence` and `tokens`, from where the queries and the keys start and end. After
// a varlen batch, two more sequences hold the padding: the queries past the last offset, and then
// those before the first.
template <class Params>
NK_DEVICE void describe_sequence(const Params& p, PlanEntry& entry, uint32_t b,
                                 const uint32_t (&starts)[2], const uint32_t (&ends)[2]) {
  const bool leads = b > p.batch;
  int queries = leads ? read_offset(p, 0, 0) : max(ends[0], starts[0]) - starts[0];
  const int keys = max(ends[1], starts[1]) - starts[1];
  // Spelled out, since in a conditional NVRTC leaves omitted members unset.
  Sequence at =
      b < p.batch ? read_sequence(p, b, 0, queries, keys) : Sequence{int(b), 0, 0, 0, 0, 0};

  // Where two launches share a batch, the first clears the rows of the second's short sequences.
  queries = at.len_q > p.most_len_q ? 0 : min(queries, p.most_len_q);
  if (at.len_q < p.least_len_q || at.len_q > p.most_len_q) at.len_q = 0;
  entry.sequence = at;
  entry.tokens = {leads ? 0 : int(starts[0]), int(starts[1]), queries};
}

// Of a sequence's last tile.
template <class Params>
NK_DEVICE uint32_t count_steps(const Params& p, const Sequence& at, uint32_t tile_keys) {
  const int first = max(at.start_kv, max(at.len_q - int(p.tile_queries), 0) + at.delta - p.left);
  const int end = min(at.len_kv, at.len_q + at.delta + p.right);
  return at.len_q && first < end ? divide_up(end - first, tile_keys) : 0;
}

// Leaves `work` one split of its keys, and returns how many there are. With fewer steps than were
// wanted, the last splits have no keys.
template <int TileKeys>
NK_DEVICE uint32_t cut_keys(Work& work, uint32_t split, uint32_t wanted) {
  const KeyRange keys = work.keys;
  const uint32_t steps = divide_up(keys.end - keys.first, TileKeys);
  const uint32_t splits = max(1u, min(wanted, steps));
  const auto start = [&](uint32_t i) -> int {
    return min(keys.first + int(steps * i / splits) * TileKeys, keys.end);
  };
  work.keys = split < splits ? KeyRange{start(split), start(split + 1)} : KeyRange{};
  work.split = split;
  return splits;
}

// A whole warp moves `b` on, to the sequence that holds this unit or tile.
template <uint32_t PlanCounts::* Count, class Params>
NK_DEVICE void seek_sequence(const Params& p, uint32_t index, uint32_t& b) {
  for (uint32_t passed = kWarpSize; passed == kWarpSize; b += passed) {
    const uint32_t next = b + 1 + lane_index();
    const bool begun = next < p.sequences && p.plan->entries[next].first.*Count <= index;
    passed = __popc(__ballot_sync(kAllLanes, begun));
  }
}

}  // namespace nk::attention
