// Flash attention without a mask, for heads of SIZE. It is bound by the tensor cores.
//
// A row is [queries | keys | values] in halves. A block has one head of up to 128 queries, which
// stay in registers while the input's keys and values pass through two stages of shared memory.
// Each warp has BANDS of 16 queries. With two, a fragment of keys or values serves twice.
#include "common.cuh"

constexpr int KEYS = 64, THREADS = 256 / BANDS;
// `mma` sums over sixteens, so keys end in zeros. An odd number of eights spreads rows over banks.
constexpr int DEPTH = (SIZE + 15) / 16 * 16, PITCH = DEPTH + 8;

struct Stage {
  u16 keys[KEYS][PITCH], values[KEYS][PITCH];
};

// Rows past the input's end become zeros.
INLINE void fetch(Stage& stage, const u16* head, int width, int first, int end) {
  constexpr int EIGHTS = DEPTH / 8;
  UNROLL for (int base = 0; base < KEYS * EIGHTS; base += THREADS) {
    int i = base + threadIdx.x, key = i / EIGHTS, column = i % EIGHTS * 8;
    if (KEYS * EIGHTS % THREADS && key >= KEYS) break;
    bool real = first + key < end && column < SIZE;
    const u16* from = head + (real ? (i64)(first + key) * 3 * width + column : 0);
    copy16(&stage.keys[key][column], from + width, real ? 16 : 0);
    copy16(&stage.values[key][column], from + 2 * width, real ? 16 : 0);
  }
  commit_copies();
}

// Sixteen queries. Lane 4g + t has rows g and g + 8, which are h = 0 and 1.
struct Band {
  u32 queries[DEPTH / 16][4];
  float scores[KEYS / 8][4], sums[SIZE / 8][4] = {}, top[2] = {LOWEST, LOWEST}, total[2] = {};

  INLINE void load(const u16* head, int width, int first, int end) {
    UNROLL for (int i = 0; i < DEPTH / 4; i++) {
      i64 row = min(first + lane_id() / 4 + i % 2 * 8, end - 1);
      const u16* two = head + row * 3 * width + i / 2 * 8 + lane_id() % 4 * 2;
      queries[i / 4][i % 4] = i / 2 * 8 < SIZE ? *(const u32*)two : 0;
    }
  }

  INLINE void hide_from(int key) {
    UNROLL for (int i = 0; i < KEYS / 2; i++)
      if (i / 4 * 8 + lane_id() % 4 * 2 + i % 2 >= key) scores[i / 4][i % 4] = LOWEST;
  }

  // Scores become weights. The difference comes before `scale`, so that the largest is exactly 1
  // however large both are.
  INLINE void weigh(float scale) {
    UNROLL for (int h = 0; h < 2; h++) {
      float most = top[h];
      UNROLL for (int i = 0; i < KEYS / 4; i++)
        most = fmaxf(most, scores[i / 2][2 * h + i % 2]);
      most = warp_reduce<4>(most, Max());
      float shrink = fast_exp2((top[h] - most) * scale);
      top[h] = most, total[h] *= shrink;
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        float& score = scores[i / 2][2 * h + i % 2];
        total[h] += score = fast_exp2((score - most) * scale);
      }
      UNROLL for (int i = 0; i < SIZE / 4; i++)
        sums[i / 2][2 * h + i % 2] *= shrink;
    }
  }

  INLINE void write(u16* head, int width, int first, int end) const {
    UNROLL for (int h = 0; h < 2; h++) {
      float share = 1 / warp_reduce<4>(total[h], Sum());
      i64 row = first + lane_id() / 4 + 8 * h;
      u32* to = (u32*)(head + row * width) + lane_id() % 4;
      UNROLL for (int n = 0; n < SIZE / 8; n++)
        if (row < end) to[4 * n] = to_half2(sums[n][2 * h] * share, sums[n][2 * h + 1] * share);
    }
  }
};

INLINE void score(Band (&bands)[BANDS], const Stage& stage) {
  int row = lane_id() / 16 * 8 + lane_id() % 8, column = lane_id() / 8 % 2 * 8;
  UNROLL for (int i = 0; i < BANDS * KEYS / 2; i++)
    bands[i % BANDS].scores[i / BANDS / 4][i / BANDS % 4] = 0;
  UNROLL for (int k = 0; k < DEPTH / 16; k++) {
    UNROLL for (int n = 0; n < KEYS / 8; n += 2) {
      uint4 keys = load_matrices(&stage.keys[8 * n + row][16 * k + column]);
      UNROLL for (int b = 0; b < BANDS; b++) {
        const u32* q = bands[b].queries[k];
        mma(bands[b].scores[n], q[0], q[1], q[2], q[3], keys.x, keys.y);
        mma(bands[b].scores[n + 1], q[0], q[1], q[2], q[3], keys.z, keys.w);
      }
    }
  }
}

INLINE void mix(Band (&bands)[BANDS], const Stage& stage) {
  UNROLL for (int k = 0; k < KEYS / 16; k++) {
    uint4 weights[BANDS];
    UNROLL for (int b = 0; b < BANDS; b++)
      weights[b] = to_fragment(bands[b].scores[2 * k], bands[b].scores[2 * k + 1]);
    UNROLL for (int n = 0; n < SIZE / 8; n += 2) {
      uint4 v = load_transposed(&stage.values[16 * k + lane_id() % 16][8 * n + lane_id() / 16 * 8]);
      UNROLL for (int b = 0; b < BANDS; b++) {
        uint4 w = weights[b];
        mma(bands[b].sums[n], w.x, w.y, w.z, w.w, v.x, v.y);
        if (n + 1 < SIZE / 8) mma(bands[b].sums[n + 1], w.x, w.y, w.z, w.w, v.z, v.w);
      }
    }
  }
}

// A tile is its first query, and its input's start and end. `scale` includes log2(e).
KERNEL __launch_bounds__(THREADS)
    attend(u16* out, int width, const u16* qkv, const int* tiles, float scale) {
  wait_for_inputs();
  Stage* stages = (Stage*)dynamic_shared();
  const int* tile = tiles + 3 * blockIdx.x;
  const u16* head = qkv + blockIdx.y * SIZE;
  int first = tile[0] + 16 * BANDS * warp_id(), start = tile[1], end = tile[2];
  fetch(stages[0], head, width, start, end);
  Band bands[BANDS];
  UNROLL for (int b = 0; b < BANDS; b++)
    bands[b].load(head, width, first + 16 * b, end);
  for (int key = start, at = 0; key < end; key += KEYS, at ^= 1) {
    wait_for_copies<0>();
    __syncthreads();  // this stage has come, and every warp has left the other
    if (key + KEYS < end) fetch(stages[at ^ 1], head, width, key + KEYS, end);
    if (first >= end) continue;
    score(bands, stages[at]);
    if (key + KEYS > end) {
      UNROLL for (int b = 0; b < BANDS; b++)
        bands[b].hide_from(end - key);
    }
    UNROLL for (int b = 0; b < BANDS; b++)
      bands[b].weigh(scale);
    mix(bands, stages[at]);
  }
  UNROLL for (int b = 0; b < BANDS; b++)
    bands[b].write(out + blockIdx.y * SIZE, width, first + 16 * b, end);
}
