// The sampler that `batch.OUTPUT` describes, and log-probabilities. A block per output.
//
// Nothing is sorted. Every filter is a threshold on the score, found by radix selection, and the
// draw is the largest score plus noise. Two passes over the vocabulary, bound by one
// multiprocessor's read rate, leave a short list of candidates for all the rest.
#include "common.cuh"
#include "records.h"

constexpr int THREADS = 1024;

struct Logits {
  float* data;
  i64 stride, vocab;
  int* candidates;  // scratch, shaped like `data`
};

INLINE float4 only(float4 v, u32 bits) {
  return make_float4(bits & 1 ? v.x : LOWEST, bits & 2 ? v.y : LOWEST, bits & 4 ? v.z : LOWEST,
                     bits & 8 ? v.w : LOWEST);
}

INLINE float largest(float4 v) { return fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)); }

// One output's scores. A token that is banned or masked scores LOWEST.
struct Scores {
  float* values;
  int* candidates;
  const u32* mask;
  int vocab, count;

  INLINE Scores(const Logits& logits, const u32* mask)
      : values(logits.data + blockIdx.x * logits.stride),
        candidates(logits.candidates + blockIdx.x * logits.stride),
        mask(mask),
        vocab(logits.vocab) {}

  // visit(first token, four logits, their scores) for this thread's share of the vocabulary. Past
  // its end, both are LOWEST.
  template <class Visit>
  INLINE void for_each_four(Visit visit) const {
    constexpr int AT_ONCE = 8;
    for (int base = 4 * threadIdx.x; base < vocab; base += 4 * AT_ONCE * THREADS) {
      float4 fours[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++)
        if (base + 4 * i * THREADS < vocab)
          fours[i] = *(const float4*)(values + base + 4 * i * THREADS);
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        int first = base + 4 * i * THREADS;
        if (first >= vocab) break;
        float4 logits = first + 4 > vocab ? only(fours[i], (1 << vocab - first) - 1) : fours[i];
        visit(first, logits, mask ? only(logits, mask[first / 32] >> first % 32) : logits);
      }
    }
  }

  template <class Visit>
  INLINE void for_each_candidate(Visit visit) const {
    for (int i = threadIdx.x; i < count; i += THREADS) visit(candidates[i], values[candidates[i]]);
  }

  INLINE void collect(float least) {
    __shared__ int found;
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    for_each_four([&](int first, float4, float4 scores) {
      if (largest(scores) < least) return;
      float four[4] = {scores.x, scores.y, scores.z, scores.w};
      UNROLL for (int i = 0; i < 4; i++)
        if (four[i] >= least && four[i] > LOWEST) candidates[atomicAdd(&found, 1)] = first + i;
    });
    __syncthreads();
    count = found;
  }

  // The highest score at which the weights of the candidates down to it reach `goal`, or LOWEST if
  // they never do. Weights are integers, so the order of the additions does not matter.
  template <class Weight>
  INLINE float threshold(u32 goal, Weight weight_of) const {
    __shared__ u32 bins[256], found_bin, still_needed;
    u32 prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      __syncthreads();
      if (threadIdx.x < 256) bins[threadIdx.x] = 0;
      if (threadIdx.x == 0) still_needed = 0;
      __syncthreads();
      for_each_candidate([&](int, float score) {
        u32 key = ordered(score) >> shift;
        if (key >> 8 != prefix) return;
        if (u32 weight = weight_of(score)) atomicAdd(bins + (key & 255), weight);
      });
      __syncthreads();
      if (warp_id() == 0) {
        u32 own[8], sum = 0, top = 255 - 8 * lane_id();
        UNROLL for (int i = 0; i < 8; i++)
          sum += own[i] = bins[top - i];
        u32 above = warp_scan(sum) - sum;
        UNROLL for (int i = 0; i < 8; above += own[i++])
          if (above < goal && above + own[i] >= goal)
            found_bin = top - i, still_needed = goal - above;
      }
      __syncthreads();
      if (still_needed == 0) return LOWEST;
      prefix = prefix << 8 | found_bin, goal = still_needed;
    }
    return unordered(prefix);
  }

  // The candidate with the highest value(token, score), the lowest id among equals.
  template <class Value>
  INLINE int best(Value value) const {
    unsigned long long own = 0;
    for_each_candidate([&](int token, float score) {
      own = Max()(own, (unsigned long long)ordered(value(token, score)) << 32 | ~(u32)token);
    });
    return ~(u32)block_reduce(own, Max(), 0ull);
  }

  INLINE float kth_best(int k) const {
    return threshold(k, [](float) { return 1u; });
  }
};

// A score that at least k tokens reach, from each thread's best: every warp gives its share of k.
INLINE float bound_for_top(int k, float own_best) {
  if (k > THREADS) return LOWEST;
  int better = 0;
  for (int lane = 0; lane < 32; lane++) better += __shfl_sync(ALL_LANES, own_best, lane) > own_best;
  return -block_reduce(better < (k + 31) / 32 ? -own_best : LOWEST, Max(), LOWEST);
}

INLINE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

INLINE float gumbel(u32 stream, int token) {
  u32 bits = mix(mix(stream ^ token) + stream);
  return -logf(-logf(((bits >> 9) + 0.5f) / (1 << 23)));
}

INLINE bool is_finite(float x) { return fabsf(x) <= -LOWEST; }

INLINE float adjusted(float logit, float bias, int count, const Output& o) {
  if (!is_finite(logit)) return logit;
  float score = logit + bias;
  if (count > 0) {
    score = score > 0 ? score / o.repeat_penalty : score * o.repeat_penalty;
    score -= o.presence_penalty + count * o.frequency_penalty;
  }
  return fminf(fmaxf(score, LOWEST), -LOWEST);
}

INLINE int choose(Scores& scores, const Output& o) {
  float own_best = LOWEST, zero = 0;  // times zero, only a NaN or an infinity leaves a trace
  scores.for_each_four([&](int, float4 logits, float4 four) {
    zero += dot(logits, make_float4(0, 0, 0, 0));
    own_best = fmaxf(own_best, largest(four));
  });
  if (__syncthreads_or(zero != 0)) return NO_TOKEN;
  if (o.forced >= 0) return o.forced;
  float top = block_reduce(own_best, Max(), LOWEST);
  if (top == LOWEST) return NO_TOKEN;
  if (o.temperature <= 0) {
    scores.collect(top);
    return scores.best([](int, float score) { return score; });
  }

  float floor = o.min_p > 0 ? fminf(top + logf(o.min_p), top) : LOWEST;
  float least = o.top_k > 0 ? bound_for_top(o.top_k, own_best) : LOWEST;
  scores.collect(o.top_p < 1 ? least
                             : fmaxf(least, floor));  // top p needs the mass below the floor
  if (o.top_k > 0) least = scores.kth_best(o.top_k);
  if (o.top_p < 1) {
    auto mass = [&](float score) { return score >= least ? expf(score - top) : 0.f; };
    float total = 0, whole = 1u << 31;
    scores.for_each_candidate([&](int, float score) { total += mass(score); });
    float unit = whole / block_reduce(total, Sum(), 0.f);
    least = fmaxf(least, scores.threshold(max((u32)(o.top_p * whole), 1u), [&](float score) {
      return (u32)(mass(score) * unit + 0.5f);
    }));
  }
  least = fmaxf(least, floor);

  u32 stream = mix(mix(o.seed) + o.position);
  return scores.best([&](int token, float score) {
    return score >= least ? (score - top) / o.temperature + gumbel(stream, token) : LOWEST;
  });
}

// Edits are made in the logits themselves and undone afterwards, for `report`.
KERNEL __launch_bounds__(THREADS)
    sample(int* tokens, int* last_samples, Logits logits, const Step* step) {
  if (blockIdx.x >= step->num_outputs) return wait_for_inputs();
  Output o = step->outputs[blockIdx.x];
  Scores scores(logits, o.mask >= 0 ? step->masks + o.mask * step->mask_words : nullptr);
  Edit* edits = step->edits + o.edits;
  wait_for_inputs();

  // A stage without the token table is never sent LAST_SAMPLE.
  int input = min(max(step->rows[o.row].token, 0), scores.vocab - 1);
  bool listed = false;
  for (int i = threadIdx.x; i < o.num_edits; i += THREADS) {
    Edit edit = edits[i];
    listed |= edit.token == input;
    float logit = edits[i].bias = scores.values[edit.token];
    scores.values[edit.token] = adjusted(logit, edit.bias, edit.count + (edit.token == input), o);
  }
  bool edits_input = !__syncthreads_or(listed) && threadIdx.x == 0;
  float input_logit = edits_input ? scores.values[input] : 0;
  if (edits_input) scores.values[input] = adjusted(input_logit, 0, 1, o);
  __syncthreads();

  int token = choose(scores, o);
  if (threadIdx.x == 0) {
    tokens[blockIdx.x] = token;
    if (o.slot >= 0) last_samples[o.slot] = token;
  }
  if (o.num_logprobs < 0) return;
  __syncthreads();
  for (int i = threadIdx.x; i < o.num_edits; i += THREADS)
    scores.values[edits[i].token] = edits[i].bias;
  if (edits_input) scores.values[input] = input_logit;
}

// Each output's row of `width` entries gets the chosen token, then the best ones in no order.
KERNEL __launch_bounds__(THREADS)
    report(Candidate* entries, int width, const int* tokens, Logits logits, const Step* step) {
  __shared__ int written;
  wait_for_inputs();
  int wanted = step->outputs[blockIdx.x].num_logprobs, chosen = tokens[blockIdx.x];
  if (wanted < 0 || chosen == NO_TOKEN) return;
  Scores scores(logits, nullptr);
  entries += (i64)blockIdx.x * width;

  float own_best = LOWEST, total = 0;
  scores.for_each_four([&](int, float4 v, float4) { own_best = fmaxf(own_best, largest(v)); });
  float top = block_reduce(own_best, Max(), LOWEST);
  scores.for_each_four([&](int, float4 v, float4) {
    total += __expf(v.x - top) + __expf(v.y - top) + __expf(v.z - top) + __expf(v.w - top);
  });
  float log_total = logf(block_reduce(total, Sum(), 0.f));
  auto entry = [&](int token) { return Candidate{token, scores.values[token] - top - log_total}; };
  if (threadIdx.x == 0) entries[0] = entry(chosen), written = 0;
  if (wanted == 0) return;

  scores.collect(bound_for_top(wanted, own_best));
  float least = scores.kth_best(wanted);
  for (int ties = 0; ties < 2; ties++) {  // ties fill what room the better ones leave
    scores.for_each_candidate([&](int token, float score) {
      if (ties ? score != least : score <= least) return;
      if (int place = atomicAdd(&written, 1); place < wanted) entries[1 + place] = entry(token);
    });
    __syncthreads();
  }
}
