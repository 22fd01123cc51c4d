// Gated DeltaNet's recurrence, for heads of SIZE. State is float32, one run per slot.
#include "step.cuh"

constexpr int COLUMNS = 16;        // of values per block; each has 8 lanes
constexpr int FOURS = SIZE / 32;   // of keys per lane
constexpr int CHUNK = 16;          // rows staged at once

struct Rule {
  i64 key_heads;
  const float *decay_rate, *decay_bias;
};

struct Staged {
  float4 queries[CHUNK][SIZE / 4], keys[CHUNK][SIZE / 4];
  float values[CHUNK][COLUMNS], decay[CHUNK], beta[CHUNK];
};

// One warp scales a head to the given length.
INLINE void stage_head(float4* to, const Floats& qkv, int row, int head, float epsilon, float length) {
  bool active = lane_id() < SIZE / 4;
  float4 v = active ? qkv.four_at(row, head * SIZE + 4 * lane_id()) : make_float4(0, 0, 0, 0);
  float scale = length * rsqrtf(warp_reduce(dot(v, v), Sum()) + epsilon);
  if (active) to[lane_id()] = v * scale;
}

// State is [head][value][key]. Its value columns are independent, so a block keeps COLUMNS of one
// head in registers while it walks a sequence's rows. Decode is bound by the state's trip through
// memory, and prefill by the latency of each row's two reductions.
KERNEL __launch_bounds__(8 * COLUMNS) delta_rule(float* out, Floats qkv, Floats beta, Floats alpha,
                                                 Rule rule, float epsilon, float* slots,
                                                 const Step* step) {
  __shared__ Staged staged;
  let_next_kernel_start();
  wait_for_inputs();
  int head = blockIdx.y, heads = gridDim.y, key_heads = rule.key_heads, key_head = head % key_heads;
  int own = threadIdx.x / 8, column = head * SIZE + blockIdx.x * COLUMNS + own, part = threadIdx.x % 8;

  // The longest sequences come last in the batch, and should start first.
  for (int s = step->num_sequences - 1 - blockIdx.z; s >= 0; s -= gridDim.z) {
    Sequence sequence = step->sequences[s];
    float4* home = (float4*)(slots + ((i64)sequence.slot * heads * SIZE + column) * SIZE) + part;
    float4 state[FOURS] = {};
    if (sequence.position > 0) UNROLL for (int i = 0; i < FOURS; i++) state[i] = home[8 * i];

    for (int row = sequence.row, end = row + sequence.count; row < end; row += CHUNK) {
      int count = min(CHUNK, end - row);
      __syncthreads();
      for (int i = threadIdx.x; i < count * COLUMNS; i += blockDim.x)
        staged.values[i / COLUMNS][i % COLUMNS] =
            qkv.at(row + i / COLUMNS, 2 * key_heads * SIZE + column - own + i % COLUMNS);
      if (int t = blockDim.x - 1 - threadIdx.x; t < count) {
        float a = alpha.at(row + t, head) + rule.decay_bias[head];
        staged.decay[t] = expf(rule.decay_rate[head] * (a > 20 ? a : log1pf(expf(a))));
        staged.beta[t] = sigmoid(beta.at(row + t, head));
      }
      for (int i = warp_id(); i < 2 * count; i += blockDim.x / 32) {
        int t = i / 2;
        if (i % 2)
          stage_head(staged.queries[t], qkv, row + t, key_head, epsilon, rsqrtf(SIZE));
        else
          stage_head(staged.keys[t], qkv, row + t, key_heads + key_head, epsilon, 1);
      }
      __syncthreads();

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
    UNROLL for (int i = 0; i < FOURS; i++) home[8 * i] = state[i];
  }
}
