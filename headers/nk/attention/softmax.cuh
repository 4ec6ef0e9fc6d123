// The online softmax of a thread's two rows. The four lanes of a quad share each row.
#pragma once

#include "nk/attention/turns.cuh"
#include "nk/primitives/numeric.cuh"

namespace nk::attention {

struct RowTotal {
  float sum;  // of the weights
  float log_sum_exp;
};

// A score's weight is 2^Lift * exp(scale * (score - reference)). The reference need not be the
// row's largest score, only near enough that no weight overflows. So it moves only when a score
// passes it by Headroom powers of two, and most steps need neither a shuffle nor a rescaled output.
// Each row decides for itself, so its bits never depend on its neighbours.
template <int Headroom, int Lift>
class Softmax {
  // Past this, rounding reference * scale would show, so scores are first moved to the reference.
  static constexpr float kFar = 1024;

  struct Row {
    float reference, sum;
  };

 public:
  NK_DEVICE Softmax() { reset(); }

  NK_DEVICE void reset() { rows_[0] = rows_[1] = {-kInfinity, 0}; }

  // `scale` is positive.
  NK_DEVICE void set_scale(float scale) { rate_ = scale * kLog2E; }

  NK_DEVICE RowTotal total(int half, float scale) const {
    float sum = rows_[half].sum;
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    return {sum, fmaf(rows_[half].reference, scale, __logf(sum / (1 << Lift)))};
  }

  // Turns scores into weights. If it returns true, earlier weights must shrink by `shrink`.
  // A turn covers only the first exponentials, since one warp cannot keep their unit busy.
  template <class Scores, int Consumers = 1>
  NK_DEVICE bool weigh(Scores& scores, float (&shrink)[2], Turns<Consumers> turns = {}) {
    constexpr int kInTurn = Scores::kSize / (Consumers == 2 ? 2 : 8);
    float top[2], offset[2];
    find_tops(scores, top);
    turns.await();
    bool unusual = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offset[half] = rows_[half].reference * rate_;
      unusual |= outgrows(top[half], half) | !(fabsf(offset[half]) <= kFar);
    }
    unusual = __any_sync(kAllLanes, unusual);
    if (unusual) move_references(scores, top, offset, shrink);

    float sums[2][2] = {{rows_[0].sum}, {rows_[1].sum}};
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], rate_, -(offset[Scores::half(i)] - Lift)));
      sums[Scores::half(i)][i % 2] += scores[i];
      if (i == kInTurn - 1) turns.pass_after(sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) rows_[half].sum = sums[half][0] + sums[half][1];
    return unusual;
  }

 private:
  // Four chains of maxima, so that none waits for its last result.
  template <class Scores>
  static NK_DEVICE void find_tops(const Scores& scores, float (&top)[2]) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < Scores::kSize; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    top[0] = fmaxf(chains[0], chains[1]);
    top[1] = fmaxf(chains[2], chains[3]);
  }

  NK_DEVICE bool outgrows(float score, int half) const {
    return (score - rows_[half].reference) * rate_ > Headroom;
  }

  template <class Scores>
  NK_DEVICE void move_references(Scores& scores, float (&top)[2], float (&offset)[2],
                                 float (&shrink)[2]) {
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      top[half] = fmaxf(top[half], __shfl_xor_sync(kAllLanes, top[half], 1));
      top[half] = fmaxf(top[half], __shfl_xor_sync(kAllLanes, top[half], 2));
      const bool moves = outgrows(top[half], half);
      shrink[half] = moves ? fast_exp2((row.reference - top[half]) * rate_) : 1;
      row = {moves ? top[half] : row.reference, row.sum * shrink[half]};

      const bool far = !(fabsf(row.reference * rate_) <= kFar);
      offset[half] = far ? 0 : row.reference * rate_;
      shift[half] = far && row.reference != -kInfinity ? row.reference : 0;
    }
    if (__any_sync(kAllLanes, shift[0] != 0 || shift[1] != 0)) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) scores[i] -= shift[Scores::half(i)];
    }
  }

  float rate_;  // powers of two for each unit of score
  Row rows_[2];
};

}  // namespace nk::attention
