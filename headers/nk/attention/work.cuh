// The unit of an attention kernel's work: a tile of queries, and the keys that they can see.
#pragma once

namespace nk::attention {

// What a mask or score functor knows, beside the query i and the key j.
struct Sequence {
  int b, h;
  int delta;  // query i lies on the diagonal at key i + delta
  int len_q, len_kv, start_kv;
};

struct KeyRange {
  int first, end;

  __device__ bool empty() const { return first >= end; }
};

// What the scales of FP8 tensors come to, for one head.
struct HeadScales {
  float of_scores, of_values, of_result;  // the last is a reciprocal
};

struct alignas(16) Work {
  KeyRange keys;      // that any of the queries sees; empty once there is no more work
  KeyRange unmasked;  // that all of them see
  Sequence sequence;
  int first_query;
  HeadScales scales;
};

}  // namespace nk::attention
