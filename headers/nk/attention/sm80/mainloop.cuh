// One tile of queries on mma.sync. Each of four warps has 16 rows of every strip of 64.
#pragma once

#include "nk/attention/common/epilogue.cuh"
#include "nk/attention/common/scoring.cuh"
#include "nk/attention/sm80/loader.cuh"
#include "nk/primitives/mma.cuh"

namespace nk::attention {

template <class Traits>
class PortableMainloop {
  using Params = typename Traits::Params;
  using Loader = PortableLoader<Traits>;
  using Scores = Accumulator<Traits::kTileN>;
  using AccO = Accumulator<Traits::kHeadDimV>;
  static constexpr int kStripRows = Rows<Traits>::kStripRows, kStrips = Traits::kTileM / kStripRows;
  static constexpr int kBlock = 16, kPerUnit = kUnitBytes / sizeof(typename Traits::Element);

 public:
  NK_DEVICE PortableMainloop(const Params& p, int warp) : p_(p), warp_(warp) {}

  NK_DEVICE void run() {
    const Work& work = Loader::work();
    Loader loader(p_);
#pragma unroll
    for (auto& softmax : softmaxes_) softmax.set_scale(scoring(0).softmax_scale(work));
#pragma unroll 1
    for (int place = work.keys.first; place < work.keys.end; place += Traits::kTileN) {
      Scores scores[kStrips] = {};
      multiply_keys(scores, loader.template take<kKeys>(place));
      const uint32_t values = loader.template take<kValues>(place);
      const KeyTile keys = find_keys<Traits>(work, work.unmasked, place);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        float rescale[2];
        if (scoring(strip).weigh(scores[strip], softmaxes_[strip], rescale, work, keys)) {
          acc_o_[strip].scale_rows(rescale);
        }
      }
      multiply_values(scores, values);
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const float scale = scoring(strip).softmax_scale(work);
      float norms[2];
      Epilogue<Traits>::close_rows(p_, work, first_row(strip), softmaxes_[strip], scale, norms);
      Epilogue<Traits>::store(p_, work, first_row(strip), acc_o_[strip], norms);
    }
  }

 private:
  NK_DEVICE int first_row(int strip) const { return strip * kStripRows + warp_ * kWarpRows; }
  NK_DEVICE Scoring<Traits> scoring(int strip) const { return {p_, first_row(strip)}; }

  NK_DEVICE void multiply_keys(Scores (&scores)[kStrips], uint32_t keys) const {
#pragma unroll
    for (int d = 0; d < Traits::kHeadDimQk; d += kBlock) {
      uint32_t q[kStrips][4];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        Loader::TileQ::template read<true>(q[strip], Loader::queries(), first_row(strip),
                                           d / kPerUnit);
      }
#pragma unroll
      for (int key = 0; key < Traits::kTileN; key += kBlock) {
        uint32_t k[4];
        Loader::template Tile<kKeys>::template read<false>(k, keys, key, d / kPerUnit);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          warp_mma<typename Traits::Atom>(scores[strip].values + key / 2, q[strip], k);
        }
      }
    }
  }

  NK_DEVICE void multiply_values(const Scores (&weights)[kStrips], uint32_t values) {
#pragma unroll
    for (int key = 0; key < Traits::kTileN; key += kBlock) {
      uint32_t rounded[kStrips][4];
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) {
        const float* const pair = weights[i / 4].values + key / 2 + i % 4 * 2;
        rounded[i / 4][i % 4] = pack<typename Traits::Element>(pair[0], pair[1]);
      }
#pragma unroll
      for (int column = 0; column < Traits::kHeadDimV; column += kBlock) {
        uint32_t v[4];
        Loader::template Tile<kValues>::template read<true, true>(v, values, key,
                                                                  column / kPerUnit);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          warp_mma<typename Traits::Atom>(acc_o_[strip].values + column / 2, rounded[strip], v);
        }
      }
    }
  }

  const Params& p_;
  const int warp_;
  LazySoftmax<typename Traits::Element> softmaxes_[kStrips];
  AccO acc_o_[kStrips] = {};
};

}  // namespace nk::attention
