// A warp's two products in the decode kernel, over its slice of the head.
#pragma once

#include "nk/attention/common/rows.cuh"
#include "nk/attention/decode/layout.cuh"
#include "nk/primitives/mma.cuh"

namespace nk::attention {

// FP8 stays FP8 in shared memory, and is widened in registers, just before its MMA. It becomes
// fp16, which takes one instruction for each pair, where bf16 would take four.
template <class Traits>
class DecodeProducts {
  using Params = typename Traits::Params;
  using Layout = DecodeLayout<Traits>;
  using Element = typename Traits::Element;
  using Stored = typename Traits::Stored;
  static constexpr bool kWidens = sizeof(Stored) == 1;
  static constexpr int kBlock = 16, kTurn = kBlock * Layout::kTeamWarps;
  static constexpr int kSteps = Traits::kHeadDimQk / kTurn,
                       kWidth = Traits::kHeadDimV / Layout::kTeamWarps;
  static constexpr int kBlockUnits = sizeof(Stored);
  static constexpr int kKeysAtOnce = kWidens ? 32 : 16;  // that one ldmatrix reads

 public:
  using Operand = Conditional<kWidens, fp16, Element>;
  using Scores = Accumulator<Layout::kTeamKeys>;
  using AccO = Accumulator<kWidth>;

  // Starts to read this warp's slice of the queries.
  NK_DEVICE DecodeProducts(const Params& p, const Work& work, int member) : member_(member) {
    const int own = query_byte(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = Rows<Traits>::locate(p, work, Scores::row(2 * half));
      const char* const from = p.q + work.sequence.b * p.q_strides[0] + row.h * p.q_strides[1] +
                               (work.tokens.first_query + row.query) * p.q_strides[2] + own;
      const int bytes = row.query < work.sequence.len_q ? p.query_bytes - own : 0;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int byte = query_byte(i) - own;
        q_[i / 2][i % 2 * 2 + half] =
            byte < bytes ? *reinterpret_cast<const uint32_t*>(from + byte) : 0;
      }
    }
  }

  // Apart from the loads, so that other work can hide them.
  NK_DEVICE void prepare_queries(const Params& p) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (p.query_bytes % sizeof(uint32_t)) {
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i) {
          if (query_byte(i) + sizeof(Element) == p.query_bytes)
            q_[i / 2][i % 2 * 2 + half] &= 0xffff;
        }
      }
      if constexpr (!kSame<Operand, Element>) narrow_queries(half);
    }
  }

  NK_DEVICE Scores multiply_keys(uint32_t slabs) const {
    const int row = kWidens ? lane_index() : lane_index() % 8 + lane_index() / 16 * 8;
    const uint32_t own = slabs + own_offset(row, kWidens ? 0 : lane_index() / 8 % 2);
    // With few keys, two chains of MMAs halve the wait for the last.
    constexpr int kChains = Layout::kTeamKeys == kBlock && kSteps > 1 ? 2 : 1;
    Scores chains[kChains] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int key = 0; key < Layout::kTeamKeys; key += kKeysAtOnce) {
        uint32_t k[4];
        load_matrices(k, address(own, key, step));
        float* const sums = chains[step % kChains].values + key / 2;
        if constexpr (kWidens) {
          multiply(sums, q_[step], k[0], k[1]);
          multiply(sums + 8, q_[step], k[2], k[3]);
        } else {
          warp_mma<typename Traits::Atom>(sums, q_[step], k);
        }
      }
    }
    Scores& scores = chains[0];
    if constexpr (kChains > 1) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) scores[i] += chains[1][i];
    }
    if constexpr (!kSame<Operand, Element>) scores.scale_rows(unscale_);
    return scores;
  }

  NK_DEVICE void multiply_values(AccO& acc_o, const Scores& weights, uint32_t slabs) const {
    const uint32_t own = slabs + own_offset(lane_index() % kKeysAtOnce, lane_index() / kKeysAtOnce);
    uint32_t rounded[Layout::kTeamKeys / kBlock][4];
#pragma unroll
    for (int i = 0; i < Scores::kSize / 2; ++i) {
      rounded[i / 4][i % 4] = pack<Operand>(weights[2 * i], weights[2 * i + 1]);
    }
#pragma unroll
    for (int key = 0; key < Layout::kTeamKeys; key += kKeysAtOnce) {
#pragma unroll
      for (int column = 0; column < kWidth; column += kBlock) {
        uint32_t v[4];
        load_transposed_matrices(v, address(own, key, column / kBlock));
        float* const sums = acc_o.values + column / 2;
        if constexpr (kWidens) {
          // A word has two columns of two keys. The even columns go to one MMA, the odd to another.
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            multiply(sums, rounded[key / kBlock + i], __byte_perm(v[2 * i], v[2 * i + 1], 0x6420),
                     __byte_perm(v[2 * i], v[2 * i + 1], 0x7531));
          }
        } else {
          warp_mma<typename Traits::Atom>(sums, rounded[key / kBlock], v);
        }
      }
    }
  }

  // Calls `use(column, pair)` for each two neighbours that the thread has in one of its rows.
  template <class Use>
  NK_DEVICE void for_each_pair(const AccO& acc_o, int half, Use use) const {
#pragma unroll
    for (int pair = 0; pair < kWidth / 8; ++pair) {
      const float* const block = acc_o.values + pair / 2 * 8 + 2 * half;
      const int first = member_ * kBlock + pair / 2 * kTurn, odd = pair % 2;
      if constexpr (kWidens) {
        use(first + lane_index() % 4 * 4 + 2 * odd, float2{block[odd], block[4 + odd]});
      } else {
        use(first + lane_index() % 4 * 2 + 8 * odd, float2{block[4 * odd], block[4 * odd + 1]});
      }
    }
  }

 private:
  // Where a lane's i-th pair lies in a query. ldmatrix gives it four neighbours of FP8, so then its
  // queries follow that order of depths.
  NK_DEVICE int query_byte(int i) const {
    constexpr int kLaneBytes = kWidens ? 8 : 4, kPairBytes = kWidens ? 4 : 16;
    const int column = i / 2 * kTurn + member_ * kBlock;
    return column * sizeof(Element) + lane_index() % 4 * kLaneBytes + i % 2 * kPairBytes;
  }

  // Of the unit that this lane gives ldmatrix, in the member's first block of columns.
  NK_DEVICE uint32_t own_offset(int row, int unit) const {
    return slab_offset(row, member_ * kBlockUnits + unit);
  }

  static NK_DEVICE uint32_t address(uint32_t own, int key, int turn) {
    const int byte = turn * kTurn * sizeof(Stored);
    return (own ^ byte % kSlabRowBytes) + byte / kSlabRowBytes * Layout::kSlabBytes +
           key * kSlabRowBytes;
  }

  // Each word of FP8 is a lane's share of one 16 x 8 operand.
  static NK_DEVICE void multiply(float* sums, const uint32_t (&a)[4], uint32_t left,
                                 uint32_t right) {
    const uint4 b = widen_words<Operand, Stored>(left, right);
    warp_mma<typename Traits::Atom>(sums, a, {b.x, b.y, b.z, b.w});
  }

  // From bf16 to fp16, by a power of two that puts the row's largest at the top of fp16's range.
  // That is exact for all that is at least 2^-31 of the largest.
  NK_DEVICE void narrow_queries(int half) {
    float top = 0x1p-112f;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const float2 pair = unpack<Element>(q_[i / 2][i % 2 * 2 + half]);
      top = fmaxf(top, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    const int shift = (__float_as_int(join_lanes<4>(top, Larger())) >> 23) - 127 - 14;
    const float scale = __int_as_float(127 - shift << 23);
    unscale_[half] = __int_as_float(127 + shift << 23);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      uint32_t& word = q_[i / 2][i % 2 * 2 + half];
      const float2 pair = unpack<Element>(word);
      word = pack<Operand>(pair.x * scale, pair.y * scale);
    }
  }

  const int member_;
  uint32_t q_[kSteps][4];
  float unscale_[2];
};

}  // namespace nk::attention
