// Gated DeltaNet's recurrence, for heads of SIZE. State is float32, one run per slot.
#include "common.cuh"
#include "records.h"

constexpr int COLUMNS = 16;       // of values per block; each has 8 lanes
constexpr int FOURS = SIZE / 32;  // of keys per lane
constexpr int CHUNK = 16;         // rows staged at once

struct Rule {
  i64 key_heads;
  const float *decay_rate, *decay_bias;
};

struct Staged {
  float4 queries[CHUNK][SIZE / 4], keys[CHUNK][SIZE / 4];
  float values[CHUNK][COLUMNS], decay[CHUNK], beta[CHUNK];
};

// Stages the queries and keys of `count` rows at unit length. Eight lanes take a head, and all of
// a thread's loads are in flight together.
INLINE void stage_heads(Staged& staged, const Floats& qkv, int row, int count, int query_head,
                        int key_head, float epsilon) {
  static_assert(CHUNK == COLUMNS);
  int t = threadIdx.x / 8, part = threadIdx.x % 8;
  float4 query[FOURS] = {}, key[FOURS] = {};
  float query_squares = 0, key_squares = 0;
  if (t < count) {
    const float4* from = (const float4*)(qkv.data + (row + t) * qkv.stride) + part;
    UNROLL for (int i = 0; i < FOURS; i++)
      query[i] = from[query_head * SIZE / 4 + 8 * i], key[i] = from[key_head * SIZE / 4 + 8 * i];
  }
  UNROLL for (int i = 0; i < FOURS; i++)
    query_squares += dot(query[i], query[i]), key_squares += dot(key[i], key[i]);
  float query_scale = rsqrtf((warp_reduce<8>(query_squares, Sum()) + epsilon) * SIZE);
  float key_scale = rsqrtf(warp_reduce<8>(key_squares, Sum()) + epsilon);
  UNROLL for (int i = 0; i < FOURS; i++) {
    staged.queries[t][8 * i + part] = query[i] * query_scale;
    staged.keys[t][8 * i + part] = key[i] * key_scale;
  }
}

// State is [head][value][key]. Its value columns are independent, so a block keeps COLUMNS of one
// head in registers while it walks a sequence's rows. Decode is bound by the state's trip through
// memory, and prefill by the latency of each row's two reductions. `qkv` has one part and no bias.
KERNEL __launch_bounds__(8 * COLUMNS)
    delta_rule(float* out, Floats qkv, Floats beta, Floats alpha, Rule rule, float epsilon,
               float* slots, const Step* step) {
  __shared__ Staged staged;
  let_next_kernel_start();
  wait_for_inputs();
  int head = blockIdx.y, heads = gridDim.y, key_heads = rule.key_heads, key_head = head % key_heads;
  int own = threadIdx.x / 8, column = head * SIZE + blockIdx.x * COLUMNS + own,
      part = threadIdx.x % 8;

  // The longest sequences come last in the batch, and should start first.
  for (int s = step->num_sequences - 1 - blockIdx.z; s >= 0; s -= gridDim.z) {
    Sequence sequence = step->sequences[s];
    float4* home = (float4*)(slots + ((i64)sequence.slot * heads * SIZE + column) * SIZE) + part;
    float4 state[FOURS] = {};
    if (sequence.position > 0) {
      UNROLL for (int i = 0; i < FOURS; i++)
        state[i] = home[8 * i];
    }

    for (int row = sequence.row, end = row + sequence.count; row < end; row += CHUNK) {
      int count = min(CHUNK, end - row);
      __syncthreads();
      int staged_row = row + min(own, count - 1);
      const float* values =
          qkv.data + staged_row * qkv.stride + 2 * key_heads * SIZE + column - own;
      float2 two = ((const float2*)values)[part];
      float a = alpha.at(staged_row, head) + rule.decay_bias[head], b = beta.at(staged_row, head);
      stage_heads(staged, qkv, row, count, key_head, key_heads + key_head, epsilon);
      staged.values[own][2 * part] = two.x, staged.values[own][2 * part + 1] = two.y;
      if (part == 0) {
        staged.decay[own] = expf(rule.decay_rate[head] * (a > 20 ? a : log1pf(expf(a))));
        staged.beta[own] = sigmoid(b);
      }
      __syncthreads();

#pragma unroll 4
      for (int t = 0; t < count; t++) {
        float4 key[FOURS];
        float recalled = 0, read = 0, decay = staged.decay[t];
        UNROLL for (int i = 0; i < FOURS; i++)
          recalled += dot(state[i], key[i] = staged.keys[t][8 * i + part]);
        float error = staged.values[t][own] - decay * warp_reduce<8>(recalled, Sum());
        UNROLL for (int i = 0; i < FOURS; i++) {
          state[i] = state[i] * decay + key[i] * (error * staged.beta[t]);
          read += dot(state[i], staged.queries[t][8 * i + part]);
        }
        read = warp_reduce<8>(read, Sum());
        if (part == 0) out[(i64)(row + t) * heads * SIZE + column] = read;
      }
    }
    UNROLL for (int i = 0; i < FOURS; i++)
      home[8 * i] = state[i];
  }
}
