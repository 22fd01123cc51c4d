// A warp ranks one row's EXPERTS scores, which its lanes hold.
#pragma once
#include "common.cuh"

constexpr int PER_LANE = (EXPERTS + 31) / 32;

struct Router {
  const float* bias;
  i64 used, sigmoid, normalize;
  const float* factors;
  i64 used_groups;
};

struct Choice {
  int expert;
  float weight;
};

// Gives the least key to the experts of all but the best of GROUPS. Lane g has group g's sum.
INLINE void drop_groups(u32 (&keys)[PER_LANE], int used_groups) {
  auto group_of = [](int i) { return (32 * i + lane_id()) / (EXPERTS / GROUPS); };
  float own_sum = 0;
  for (int group = 0; group < GROUPS; group++) {
    u32 best = 0, second = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++)
      if (group_of(i) == group) second = max(second, min(best, keys[i])), best = max(best, keys[i]);
    u32 top = __reduce_max_sync(ALL_LANES, best);
    u32 holder = __reduce_min_sync(ALL_LANES, best == top ? (u32)lane_id() : ~0u);
    u32 next = __reduce_max_sync(ALL_LANES, lane_id() == holder ? second : best);
    if (lane_id() == group) own_sum = unordered(top) + unordered(next);
  }
  int ahead = 0;
  for (int group = 0; group < GROUPS; group++) {
    float sum = __shfl_sync(ALL_LANES, own_sum, group);
    ahead += sum > own_sum || (sum == own_sum && group < lane_id());
  }
  UNROLL for (int i = 0; i < PER_LANE; i++)
    if (__shfl_sync(ALL_LANES, ahead, group_of(i) % 32) >= used_groups) keys[i] = min(keys[i], 1u);
}

// The expert whose score is the lane's ith. Past the last, it is the last.
INLINE int own_expert(int i) { return min(32 * i + lane_id(), EXPERTS - 1); }

// Returns the choice of the lane's number. `add_logits` adds the row's to the lane's scores, and
// `announce` is told the expert before its weight is worked out.
template <class Add, class Announce>
INLINE Choice choose(const Router& router, const float* logit_bias, float scale, Add add_logits,
                     Announce announce) {
  float scores[PER_LANE], top = LOWEST, total = 0;
  float biases[PER_LANE];
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    scores[i] = logit_bias ? logit_bias[own_expert(i)] : 0;
    biases[i] = router.bias ? router.bias[own_expert(i)] : 0;
  }
  int used = router.used;
  bool sigmoids = router.sigmoid;
  add_logits(scores);
  UNROLL for (int i = 0; i < PER_LANE; i++)
    top = fmaxf(top, scores[i] = 32 * i + lane_id() < EXPERTS ? scores[i] : LOWEST);
  top = unordered(__reduce_max_sync(ALL_LANES, ordered(top)));
  UNROLL for (int i = 0; i < PER_LANE; i++)
    total += scores[i] = sigmoids ? sigmoid(scores[i]) : __expf(scores[i] - top);
  float share = sigmoids ? 1.f : __fdividef(1.f, warp_reduce(total, Sum()));

  u32 keys[PER_LANE];  // 0 once taken; every float has a larger key, even a NaN
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    int expert = 32 * i + lane_id();
    scores[i] *= share;
    keys[i] = expert < EXPERTS ? max(ordered(scores[i] + biases[i]), 1u) : 0;
  }
  if (GROUPS > 1) drop_groups(keys, router.used_groups);
  Choice own = {};  // lane c keeps choice c
#pragma unroll 1
  for (int choice = 0; choice < used; choice++) {
    u32 best = 0, expert = ~0u;
    UNROLL for (int i = 0; i < PER_LANE; i++)
      best = max(best, keys[i]);
    best = __reduce_max_sync(ALL_LANES, best);
    UNROLL for (int i = PER_LANE - 1; i >= 0; i--)
      if (keys[i] == best) expert = 32 * i + lane_id();
    expert = __reduce_min_sync(ALL_LANES, expert);
    UNROLL for (int i = 0; i < PER_LANE; i++)
      if (expert == 32 * i + lane_id()) keys[i] = 0;
    if (lane_id() == choice) own.expert = expert;
  }
  announce(own.expert);
  UNROLL for (int i = 0; i < PER_LANE; i++) {
    float score = __shfl_sync(ALL_LANES, scores[i], own.expert % 32);
    if (own.expert / 32 == i && lane_id() < used) own.weight = score;
  }
  if (router.normalize) scale /= fmaxf(warp_reduce(own.weight, Sum()), 1e-20f);
  if (router.factors) scale *= router.factors[own.expert];
  return {own.expert, own.weight * scale};
}
