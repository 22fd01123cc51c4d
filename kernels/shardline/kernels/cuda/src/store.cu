// Norms and turns heads, caches keys and values, and leaves queries as halves: [row][head][width].
// A warp takes heads of one row through shared memory, where any lane can reach a value's pair.
#include "pages.cuh"

constexpr int WARPS = 4;

struct Rope {
  const float* frequencies;
  i64 pairs, adjacent, period;
};

struct Gains {
  const float *q, *k, *v;
};

// A lane's four of every 128 values of a head.
template <int WIDTH>
struct Fours {
  static constexpr int COUNT = (WIDTH + 127) / 128;
  float4 at[COUNT];

  static INLINE bool has(int i) { return WIDTH % 128 == 0 || 128 * i + 4 * lane_id() < WIDTH; }

  // Without `values`, all are `otherwise`.
  INLINE Fours(const float* values, float otherwise) {
    UNROLL for (int i = 0; i < COUNT; i++) {
      at[i] = make_float4(otherwise, otherwise, otherwise, otherwise);
      if (values && has(i)) at[i] = ((const float4*)values)[32 * i + lane_id()];
    }
  }

  INLINE void add(const Fours& other) {
    UNROLL for (int i = 0; i < COUNT; i++)
      at[i] = at[i] + other.at[i];
  }
};

// Head `index` of a row. Its first part is on its way once this is made.
template <int WIDTH>
struct Head {
  const float* first;
  i64 parts, part_stride;
  Fours<WIDTH> bias, values;

  INLINE Head(const Floats& x, int row, int index)
      : first(x.data + row * x.stride + index * WIDTH), parts(x.parts), part_stride(x.part_stride),
        bias(x.bias ? x.bias + index * WIDTH : nullptr, 0), values(first, 0) {}

  // Normed, unless `epsilon` is negative.
  INLINE void put(float* head, float factor, const Fours<WIDTH>& gains, float epsilon) {
    constexpr int COUNT = Fours<WIDTH>::COUNT, AT_ONCE = COUNT > 2 ? 1 : COUNT > 1 ? 3 : 5;
#pragma unroll 1
    for (int done = 1; done < (int)parts; done += AT_ONCE) {
      Fours<WIDTH> more(nullptr, 0);
      UNROLL for (int i = 0; i < AT_ONCE; i++)
        more.add({done + i < (int)parts ? first + (done + i) * part_stride : nullptr, 0});
      values.add(more);
    }
    values.add(bias);
    float squares = 0;
    UNROLL for (int i = 0; i < COUNT; i++)
      squares += dot(values.at[i], values.at[i]);
    if (epsilon >= 0) factor *= rsqrtf(warp_reduce(squares, Sum()) / WIDTH + epsilon);
    UNROLL for (int i = 0; i < COUNT; i++)
      if (values.has(i)) ((float4*)head)[32 * i + lane_id()] = values.at[i] * factor * gains.at[i];
    __syncwarp();
  }
};

constexpr int OWN_PAIRS = ((LATENT ? KEY_WIDTH - VALUE_WIDTH : KEY_WIDTH) + 63) / 64;  // at most

// How a lane turns its pairs, in every head of a row.
struct Turns {
  float sines[OWN_PAIRS], cosines[OWN_PAIRS];

  // DOWN and ACROSS are `Rope.sections`, if there are any.
  INLINE Turns(const Rope& rope, float magnitude, Place place) {
    UNROLL for (int n = 0, i = lane_id(); n < OWN_PAIRS; n++, i += 32) {
      int position = place.time;
#ifdef DOWN
      if (i % 3 == 1 && i / 3 < DOWN) position = place.down;
      if (i % 3 == 2 && i / 3 < ACROSS) position = place.across;
#endif
      float angle = __fmul_rn(position, i < (int)rope.pairs ? rope.frequencies[i] : 0);
      // The fast sine is exact only near zero, so first take off whole turns, with 2 pi in two parts.
      float turns = rintf(angle * 0.15915494f);
      angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
      sines[n] = __sinf(angle) * magnitude, cosines[n] = __cosf(angle) * magnitude;
    }
  }

  INLINE void apply(float* head, const Rope& rope) const {
    UNROLL for (int n = 0, i = lane_id(); n < OWN_PAIRS; n++, i += 32) {
      if (i >= (int)rope.pairs) break;
      int a = rope.adjacent ? 2 * i : i, b = rope.adjacent ? a + 1 : a + rope.pairs;
      float x = head[a], y = head[b];
      head[a] = x * cosines[n] - y * sines[n], head[b] = x * sines[n] + y * cosines[n];
    }
    __syncwarp();
  }
};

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

// blockIdx.x is the row. Warps count through runs of RUN query heads, then of key heads, then of
// value heads. When LATENT, a head is [q or k | its turned part], and the turned parts come in
// `q_turned` and `v`. Without `k`, there are only queries.
KERNEL __launch_bounds__(32 * WARPS, VALUE_WIDTH > 256 ? 5 : 8)
    store(u16* queries, Pool pool, Floats q, Floats q_turned, Floats k, Floats v,
          Gains gains, float epsilon, Rope rope, float magnitude, float temperature,
          int heads, const Step* step) {
  __shared__ __align__(16) float held[WARPS][KEY_WIDTH];
  let_next_kernel_start();
  int row = blockIdx.x, first = (blockIdx.y * WARPS + warp_id()) * RUN;
  int kv_heads = k.data ? pool.heads : 0;
  int first_key = (heads + RUN - 1) & -RUN, first_value = first_key + ((kv_heads + RUN - 1) & -RUN);
  bool query = first < first_key, value = first >= first_value;
  first -= value ? first_value : query ? 0 : first_key;
  int end = min(first + RUN, query ? heads : value && LATENT ? 0 : kv_heads);
  bool active = row < step->num_rows && first < end;
  Row entry = active ? step->rows[row] : Row{};
  int position = entry.position, page = entry.cell / PAGE_TOKENS, token = entry.cell % PAGE_TOKENS;
  if (WINDOW && active) page = window_page(step->sequences[entry.sequence], position / PAGE_TOKENS);
  Place place = {position, position, position};
#ifdef DOWN
  if (active && step->places) place = step->places[row];
#endif
  float factor = 1;
  if (temperature && query) factor += temperature * log1pf(position / (int)rope.period);
  const float* gain = query ? gains.q : value ? gains.v : gains.k;
  Fours<VALUE_WIDTH> own_gains(gain, 1);
  Turns turns(rope, magnitude, place);
  wait_for_inputs();
  if (!active) return;

  float* head = held[warp_id()];
  Floats x = k;
  if (query) x = q;
  if (value) x = v;
  if (LATENT && query) v = q_turned;
  UNROLL for (int base = VALUE_WIDTH; base < RUN * VALUE_WIDTH; base += 512)
    if (int at = first * VALUE_WIDTH + base + 16 * lane_id(); at < end * VALUE_WIDTH)
      prefetch(x.data + row * x.stride + at);
#pragma unroll 1
  for (int index = first; index < (RUN > 1 ? end : first + 1); index++, __syncwarp()) {
    Head<VALUE_WIDTH> own_head(x, row, index);
#if LATENT
    Head<KEY_WIDTH - VALUE_WIDTH>(v, row, index).put(head + VALUE_WIDTH, factor, {nullptr, 1}, -1);
#endif
    own_head.put(head, factor, own_gains, gain ? epsilon : -1);
    if (value) {
      if (VALUE_BITS == 16 && entry.ends_chunk) clear_after(pool.values(page, index), token);
      cache(pool.values(page, index), token, head);
      continue;
    }
    turns.apply(head + (LATENT ? VALUE_WIDTH : 0), rope);
    if (KEY_BITS == 4 && !LATENT) spread(head);
    u16* own = queries + ((i64)row * heads + index) * KEY_WIDTH;
    if (query)
      store_halves<KEY_WIDTH>(head, [&](int column) { return own + column; });
    else
      cache(pool.keys(page, index), token, head);
  }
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
