// The online softmax of a thread's two rows. The four lanes of a quad share each row.
#pragma once

#include "nk/attention/common/exp_sum.cuh"
#include "nk/primitives/warp.cuh"

namespace nk::attention {

// A score's weight is 2^kLift * exp(scale * (score - reference)). The two classes below differ in
// when a row's reference moves. Each row decides for itself, so its bits never depend on another's.
class Softmax {
 public:
  NK_DEVICE Softmax() { reset(); }

  NK_DEVICE void reset() { rows_[0] = rows_[1] = {-kInfinity, 0}; }

  // `scale` is positive.
  NK_DEVICE void set_scale(float scale) { rate_ = scale * kLog2E; }

  NK_DEVICE ExpSum total(int half, float scale, int lift) const {
    return {rows_[half].reference * scale, join_lanes<kQuad>(rows_[half].sum, Add()) / (1 << lift)};
  }

 protected:
  static constexpr int kQuad = 4;

  struct Row {
    float reference, sum;
  };

  // Rounding such an offset would show, so the scores are first moved to their reference.
  static NK_DEVICE bool is_far(float offset) { return !(fabsf(offset) <= 1024); }

  // Four chains of maxima, so that none waits for its last result.
  template <class Scores>
  static NK_DEVICE void find_tops(const Scores& scores, float (&top)[2]) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < Scores::kSize; ++i) chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    top[0] = fmaxf(chains[0], chains[1]);
    top[1] = fmaxf(chains[2], chains[3]);
  }

  static NK_DEVICE float top_of_quad(float top) { return join_lanes<kQuad>(top, Larger()); }

  // A far row's scores are moved to its reference instead. Returns by how much.
  NK_DEVICE float drop_if_far(float& offset, int half) const {
    const bool far = is_far(offset), is_empty = rows_[half].reference == -kInfinity;
    offset = far ? 0 : offset;
    return far && !is_empty ? rows_[half].reference : 0;
  }

  template <class Scores>
  static NK_DEVICE void lower(Scores& scores, const float (&shift)[2]) {
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores[i] -= shift[Scores::half(i)];
  }

  // `after(i, sum)` follows each weight, with a sum that depends on all of them so far.
  template <int Lift, class Scores, class After>
  NK_DEVICE void exponentiate(Scores& scores, const float (&offset)[2], After after) {
    float sums[2][2] = {{rows_[0].sum}, {rows_[1].sum}};
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], rate_, -(offset[Scores::half(i)] - Lift)));
      sums[Scores::half(i)][i % 2] += scores[i];
      after(i, sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) rows_[half].sum = sums[half][0] + sums[half][1];
  }

  float rate_;  // powers of two for each unit of score
  Row rows_[2];
};

// For 16-bit weights. The reference need not be the row's largest score, only near enough that no
// weight overflows. So most steps need neither a shuffle nor a rescaled output.
template <class Weight>
class LazySoftmax : public Softmax {
 public:
  // The powers of two by which a score may pass the reference. bf16 has the range for many.
  static constexpr int kHeadroom = kSame<Weight, fp16> ? 8 : 24;
  // The rest of fp16's range, so that many small weights still count beside a large one.
  static constexpr int kLift = kSame<Weight, fp16> ? 15 - kHeadroom : 0;

  // Turns scores into weights. If it returns true, earlier weights must be scaled by `rescale`.
  template <class Scores>
  NK_DEVICE bool weigh(Scores& scores, float (&rescale)[2]) {
    float top[2], offset[2] = {rows_[0].reference * rate_, rows_[1].reference * rate_};
    find_tops(scores, top);
    const bool is_any_far = is_far(offset[0]) | is_far(offset[1]);
    const bool unusual =
        __any_sync(kAllLanes, is_any_far | outgrows(top[0], 0) | outgrows(top[1], 1));
    if (unusual) move_references(scores, top, offset, rescale);
    exponentiate<kLift>(scores, offset, [](int, float) {});
    return unusual;
  }

  // The same bits without a search for the largest score, since a weight that outgrew the headroom
  // shows in the sums. If one did in any of the `voters`, this returns false: the scores are lost,
  // and nothing else has changed.
  template <class Scores, class Voters>
  NK_DEVICE bool try_to_weigh(Scores& scores, Voters voters) {
    const float offset[2] = {rows_[0].reference * rate_, rows_[1].reference * rate_};
    const float before[2] = {rows_[0].sum, rows_[1].sum};
    exponentiate<kLift>(scores, offset, [](int, float) {});
    const float added = (rows_[0].sum - before[0]) + (rows_[1].sum - before[1]);
    const bool fits = added < (1 << (kLift + kHeadroom - 1));  // with a margin for rounding
    if (!voters.any(!fits | is_far(offset[0]) | is_far(offset[1]))) return true;
    rows_[0].sum = before[0], rows_[1].sum = before[1];
    return false;
  }

 private:
  NK_DEVICE bool outgrows(float score, int half) const {
    return (score - rows_[half].reference) * rate_ > kHeadroom;
  }

  template <class Scores>
  NK_DEVICE void move_references(Scores& scores, float (&top)[2], float (&offset)[2],
                                 float (&rescale)[2]) {
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      top[half] = top_of_quad(top[half]);
      const bool moves = outgrows(top[half], half);
      rescale[half] = moves ? fast_exp2((row.reference - top[half]) * rate_) : 1;
      row = {moves ? top[half] : row.reference, row.sum * rescale[half]};
      offset[half] = row.reference * rate_;
      shift[half] = drop_if_far(offset[half], half);
    }
    if (__any_sync(kAllLanes, shift[0] != 0 || shift[1] != 0)) lower(scores, shift);
  }
};

// For FP8 weights, whose range is only 2^18. With `FollowsTiles` the reference is each tile's
// largest score, so that many small weights still count beside a large one elsewhere in the row.
// The fast sum would lose them anyway, so there it is the largest so far. That score's weight is
// exactly 256.
template <bool FollowsTiles>
class EagerSoftmax : public Softmax {
  // Powers of two below the row's maximum, past which even 2^28 keys count for nothing.
  static constexpr int kLowest = 48;

 public:
  static constexpr int kLift = 8;

  NK_DEVICE void set_scale(float scale) {
    Softmax::set_scale(scale);
    reach_ = __fdividef(kLowest, fmaxf(rate_, 0x1p-120f));
  }

  // Turns scores into weights, and earlier weights must be scaled by `rescale`. The next warpgroup
  // starts after the first `BeforePass` exponentials, since one warp cannot keep their unit busy.
  template <int BeforePass, class Scores, class PingPong>
  NK_DEVICE void weigh(Scores& scores, float (&rescale)[2], PingPong pingpong) {
    float top[2], offset[2], fall[2];
    find_tops(scores, top);
    if constexpr (FollowsTiles) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // Rounded up, so that huge scores cannot put the floor any lower.
        floors_[half] = fmaxf(floors_[half], __fsub_ru(top[half], reach_));
        top[half] = fmaxf(top[half], floors_[half]);
      }
    }
    pingpong.await();
    bool any_far = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (!FollowsTiles) top[half] = fmaxf(top[half], rows_[half].reference);
      any_far |= is_far(top[half] * rate_);
    }
    any_far = __any_sync(kAllLanes, any_far);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = top_of_quad(top[half]);
      fall[half] = rows_[half].reference - top[half];
      rows_[half].reference = top[half];
      offset[half] = top[half] * rate_;
    }
    if (__builtin_expect(any_far, 0)) {
      float shift[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shift[half] = drop_if_far(offset[half], half);
        fall[half] = rows_[half].reference == -kInfinity ? 0 : fall[half];
      }
      lower(scores, shift);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rescale[half] = fast_exp2(fall[half] * rate_);
      rows_[half].sum *= rescale[half];
    }
    if constexpr (BeforePass == 0) pingpong.pass();
    exponentiate<kLift>(scores, offset, [&](int i, float sum) {
      if (i == BeforePass - 1) pingpong.pass_after(sum);
    });
  }

 private:
  float reach_;
  float floors_[2] = {-kInfinity, -kInfinity};  // of the reference, from this lane's scores
};

}  // namespace nk::attention
