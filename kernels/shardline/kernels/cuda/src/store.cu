// Norms and turns heads, caches keys and values, and leaves queries as halves: [row][head][width].
// A warp takes one head of one row through shared memory, where any lane can reach a value's pair.
#include "pages.cuh"

constexpr int WARPS = 4;

struct Rope {
  const float* frequencies;
  i64 pairs, adjacent, period;
};

struct Gains {
  const float *q, *k, *v;
};

// Head `index` of a row, normed if there is a gain.
template <int WIDTH>
INLINE void load(float* head, Floats x, int row, int index, const float* gain, float epsilon,
                 float factor = 1) {
  float4 values[(WIDTH + 127) / 128] = {}, gains[(WIDTH + 127) / 128];
  float squares = 0;
  UNROLL for (int i = 0; 128 * i < WIDTH; i++) {
    int column = 128 * i + 4 * lane_id();
    if (column >= WIDTH) break;
    gains[i] = gain ? *(const float4*)(gain + column) : make_float4(1, 1, 1, 1);
    values[i] = x.four_at(row, index * WIDTH + column);
    squares += dot(values[i], values[i]);
  }
  float scale = gain ? rsqrtf(warp_reduce(squares, Sum()) / WIDTH + epsilon) * factor : factor;
  UNROLL for (int i = 0; 128 * i < WIDTH; i++)
    if (int column = 128 * i + 4 * lane_id(); column < WIDTH)
      *(float4*)(head + column) = values[i] * scale * gains[i];
  __syncwarp();
}

// DOWN and ACROSS are `Rope.sections`, if there are any.
INLINE void turn(float* head, const Rope& rope, float magnitude, Place place) {
  for (int i = lane_id(); i < rope.pairs; i += 32) {
    int position = place.time;
#ifdef DOWN
    if (i % 3 == 1 && i / 3 < DOWN) position = place.down;
    if (i % 3 == 2 && i / 3 < ACROSS) position = place.across;
#endif
    // The fast sine is exact only near zero, so first take off whole turns, with 2 pi in two parts.
    float angle = __fmul_rn(position, rope.frequencies[i]), turns = rintf(angle * 0.15915494f);
    angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
    float sine = __sinf(angle) * magnitude, cosine = __cosf(angle) * magnitude;
    int a = rope.adjacent ? 2 * i : i, b = rope.adjacent ? a + 1 : a + rope.pairs;
    float x = head[a], y = head[b];
    head[a] = x * cosine - y * sine, head[b] = x * sine + y * cosine;
  }
  __syncwarp();
}

// `place` gives the address of a column.
template <int WIDTH, class Address>
INLINE void store_halves(const float* head, Address place) {
  for (int column = 4 * lane_id(); column < WIDTH; column += 128) {
    float4 v = *(const float4*)(head + column);
    *(uint2*)place(column) = make_uint2(to_half2(v.x, v.y), to_half2(v.z, v.w));
  }
}

// `wide_attention.cu` reads whole pages, and a stale NaN would outlast a weight of zero.
INLINE void clear_after(Pool::Values values, int last_token) {
  for (int token = last_token + 1; token < PAGE_TOKENS; token++)
    for (int column = 8 * lane_id(); column < VALUE_WIDTH; column += 256)
      *(uint4*)values.halves(token, column) = {};
}

// The orthonormal Hadamard transform, over the longest power of two that divides the head.
INLINE void spread(float* head) {
  for (int apart = 1; KEY_WIDTH % (2 * apart) == 0; apart *= 2) {
    for (int pair = lane_id(); pair < KEY_WIDTH / 2; pair += 32) {
      int i = pair / apart * 2 * apart + pair % apart;
      float x = head[i] * 0.70710678f, y = head[i + apart] * 0.70710678f;
      head[i] = x + y, head[i + apart] = x - y;
    }
    __syncwarp();
  }
}

template <int WIDTH, int BITS>
INLINE void cache(Rows<WIDTH, BITS> rows, int token, const float* head) {
  if (BITS == 16)
    return store_halves<WIDTH>(head, [&](int column) { return rows.halves(token, column); });
  for (int block = 0; block < WIDTH / 32; block++) {
    int column = 32 * block + lane_id();
    float value = head[column], largest = warp_reduce(fabsf(value), Max()), step = largest / 127;
    if (BITS == 8) {
      rows.codes(token)[column] = 128 + (int)rintf(value / fmaxf(step, 1e-30f));
    } else {  // the value of the largest magnitude gets the code -8, which has no opposite
      step = (warp_reduce(value, Max()) == largest ? -largest : largest) / 8;
      int code = 8 + (largest > 1e-30f ? min((int)rintf(value / step), 7) : 0);
      code |= __shfl_xor_sync(ALL_LANES, code, 4) << 4;
      if (column % 8 < 4) rows.codes(token)[column / 8 * 4 + column % 4] = code;
    }
    if (lane_id() == 0) rows.scales(token)[block] = to_half(step);
  }
}

// blockIdx.x is the row. Warps count through the query heads, then the key heads, then the value
// heads. When LATENT, a head is [q or k | its turned part], and the turned parts come in `q_turned`
// and `v`. Without `k`, there are only queries.
KERNEL __launch_bounds__(32 * WARPS)
    store(u16* queries, Pool pool, Floats q, Floats q_turned, Floats k, Floats v,
          Gains gains, float epsilon, Rope rope, float magnitude, float temperature,
          int heads, const Step* step) {
  __shared__ __align__(16) float held[WARPS][KEY_WIDTH];
  let_next_kernel_start();
  int row = blockIdx.x, index = blockIdx.y * WARPS + warp_id(), kv_heads = k.data ? pool.heads : 0;
  bool active = row < step->num_rows && index < heads + kv_heads * (LATENT ? 1 : 2);
  Row entry = active ? step->rows[row] : Row{};
  int position = entry.position, page = entry.cell / PAGE_TOKENS, token = entry.cell % PAGE_TOKENS;
  if (WINDOW && active) page = window_page(step->sequences[entry.sequence], position / PAGE_TOKENS);
  Place place = {position, position, position};
#ifdef DOWN
  if (active && step->places) place = step->places[row];
#endif
  float factor = 1;
  if (temperature && index < heads) factor += temperature * log1pf(position / (int)rope.period);
  wait_for_inputs();
  if (!active) return;

  float* head = held[warp_id()];
  if (index >= heads + kv_heads) {
    index -= heads + kv_heads;
    load<VALUE_WIDTH>(head, v, row, index, gains.v, epsilon);
    if (VALUE_BITS == 16 && entry.ends_chunk) clear_after(pool.values(page, index), token);
    return cache(pool.values(page, index), token, head);
  }
  bool query = index < heads;
  if (!query) index -= heads;
  if (query)
    load<VALUE_WIDTH>(head, q, row, index, gains.q, epsilon, factor);
  else
    load<VALUE_WIDTH>(head, k, row, index, gains.k, epsilon);
#if LATENT
  load<KEY_WIDTH - VALUE_WIDTH>(head + VALUE_WIDTH, query ? q_turned : v, row, index, nullptr, 0,
                                factor);
#endif
  turn(head + (LATENT ? VALUE_WIDTH : 0), rope, magnitude, place);
  if (KEY_BITS == 4 && !LATENT) spread(head);
  u16* own = queries + ((i64)row * heads + index) * KEY_WIDTH;
  if (query)
    store_halves<KEY_WIDTH>(head, [&](int column) { return own + column; });
  else
    cache(pool.keys(page, index), token, head);
}

// Copies the last scratch pages of long chunks to their rings. blockIdx.y is the head, and a block
// takes the pages that begin in its PAGE_TOKENS rows: one at most for each of two chunks.
KERNEL __launch_bounds__(256) slide(Pool pool, const Step* step) {
  let_next_kernel_start();
  int row = blockIdx.x * PAGE_TOKENS + lane_id() % PAGE_TOKENS, from = 0, to = 0;
  if (row < step->num_rows) {
    Row entry = step->rows[row];
    Sequence sequence = step->sequences[entry.sequence];
    int index = entry.position / PAGE_TOKENS;
    bool kept = (sequence.position + sequence.count - 1) / PAGE_TOKENS - index < RING_PAGES;
    if (kept && entry.position % PAGE_TOKENS == 0)
      from = window_page(sequence, index), to = ring_page(sequence, index);
  }
  wait_for_inputs();
  for (int lane = 0; lane < PAGE_TOKENS; lane++) {
    int source = __shfl_sync(ALL_LANES, from, lane), target = __shfl_sync(ALL_LANES, to, lane);
    if (source >= 0) continue;
    const uint4* old = (const uint4*)pool.keys(source, blockIdx.y).base;
    uint4* place = (uint4*)pool.keys(target, blockIdx.y).base;
    for (int i = threadIdx.x; i < Pool::HEAD_BYTES / 16; i += 256) place[i] = old[i];
  }
}
