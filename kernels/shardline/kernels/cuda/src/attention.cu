// Paged flash attention with `mma`, for one Span and one KV head per block.
//
// A block has ROW_WARPS x VALUE_WARPS warps. Each holds ROW_TILES tiles of 16 rows, and a share of
// the value width that fits its registers. Keys pass through a ring of STAGES buffers, KEYS at a
// time. DECODE is bound by memory bandwidth, and prefill by the tensor cores.
//
// In a step of few rows, DECODE takes the longer sequences too, and its spans have SEVERAL rows.
//
// As the SECOND kernel of a step, DECODE runs beside the one for prompts. It starts only once that
// one has the inputs of both, and so waits at its end.
#include "attention.cuh"
#include "codes.cuh"

constexpr int THREADS = 32 * ROW_WARPS * VALUE_WARPS;
constexpr int ROWS = 16 * ROW_TILES * ROW_WARPS;
constexpr int PAGES = KEYS / PAGE_TOKENS;
constexpr int OWN_VALUES = VALUE_WIDTH / VALUE_WARPS;
// In halves. The padding puts eight successive rows in different banks.
constexpr int KEY_STRIDE = KEY_WIDTH + 8, VALUE_STRIDE = LATENT ? KEY_STRIDE : VALUE_WIDTH + 8;
constexpr int STAGE = KEYS * (KEY_STRIDE + (LATENT ? 0 : VALUE_STRIDE));

INLINE int value_share() { return VALUE_WARPS > 1 ? warp_id() / ROW_WARPS : 0; }

// Rows past `count` become zeros: what an earlier sequence left there may not be finite.
template <int STRIDE, int WIDTH, int BITS>
INLINE void fetch_page(u16* to, Rows<WIDTH, BITS> from, int count) {
  constexpr int PIECES = PAGE_TOKENS * WIDTH / 8;
  UNROLL for (int base = 0; base < PIECES; base += THREADS) {
    u32 piece = base + threadIdx.x, token = piece / (WIDTH / 8), column = piece % (WIDTH / 8) * 8;
    if (PIECES % THREADS && piece >= PIECES) break;
    u16* place = to + token * STRIDE + column;
    if constexpr (BITS == 16) {
      int valid = (int)token < count ? 16 : 0;
      if (DECODE)
        copy16_once(place, from.halves(token, column), valid);
      else
        copy16(place, from.halves(token, column), valid);
    } else {
      u32 scale = first2((int)token < count ? from.scales(token)[column / 32] : 0);
      const u8* codes = from.codes(token) + column * BITS / 8;
      if constexpr (BITS == 8) {
        *(uint4*)place = scaled(*(const uint2*)codes, 128, scale);
      } else {
        u32 word = *(const u32*)codes;
        *(uint4*)place = scaled(make_uint2(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f), 8, scale);
      }
    }
  }
}

struct Accumulator {
  Softmax<OWN_VALUES> tiles[ROW_TILES];

  INLINE void score(const u16* queries, const u16* keys) {
    int lane = lane_id();
    queries += lane % 16 * KEY_STRIDE + lane / 16 * 8;
    keys += (lane / 16 * 8 + lane % 8) * KEY_STRIDE + lane / 8 % 2 * 8;
    UNROLL for (int i = 0; i < ROW_TILES * KEYS / 2; i++)
      tiles[i / (KEYS / 2)].scores[i % (KEYS / 2) / 4][i % 4] = 0;
    UNROLL for (int base = 0; base < KEY_WIDTH; base += 16 * VALUE_WARPS) {
      int column = base + 16 * value_share();
      if (KEY_WIDTH % (16 * VALUE_WARPS) && column >= KEY_WIDTH) break;
      uint4 q[ROW_TILES];
      UNROLL for (int m = 0; m < ROW_TILES; m++)
        q[m] = load_matrices(queries + 16 * m * KEY_STRIDE + column);
      UNROLL for (int n = 0; n < KEYS / 16; n++) {
        uint4 k = load_matrices(keys + 16 * n * KEY_STRIDE + column);
        UNROLL for (int m = 0; m < ROW_TILES; m++) {
          mma(tiles[m].scores[2 * n], q[m].x, q[m].y, q[m].z, q[m].w, k.x, k.y);
          mma(tiles[m].scores[2 * n + 1], q[m].x, q[m].y, q[m].z, q[m].w, k.z, k.w);
        }
      }
    }
  }

  // Warps that share rows have each scored a part of the key's width. All of them get the sum.
  INLINE void join_scores(float4* exchange) {
    constexpr int FOURS = ROW_TILES * KEYS / 8;
    auto place = [&](int share, int i) {
      return exchange + ((share * ROW_WARPS + warp_id() % ROW_WARPS) * FOURS + i) * 32 + lane_id();
    };
    UNROLL for (int i = 0; i < FOURS; i++) {
      const float* s = tiles[i / (KEYS / 8)].scores[i % (KEYS / 8)];
      *place(value_share(), i) = make_float4(s[0], s[1], s[2], s[3]);
    }
    __syncthreads();
    UNROLL for (int i = 0; i < FOURS; i++) {
      float4 sum = *place(0, i);
      UNROLL for (int share = 1; share < VALUE_WARPS; share++)
        sum = sum + *place(share, i);
      float* s = tiles[i / (KEYS / 8)].scores[i % (KEYS / 8)];
      s[0] = sum.x, s[1] = sum.y, s[2] = sum.z, s[3] = sum.w;
    }
  }

  INLINE void add_values(const u16* values) {
    values += lane_id() % 16 * VALUE_STRIDE + lane_id() / 16 * 8;
    UNROLL for (int n = 0; n < KEYS / 16; n++) {
      uint4 p[ROW_TILES];
      UNROLL for (int m = 0; m < ROW_TILES; m++)
        p[m] = tiles[m].weights(n);
      UNROLL for (int c = 0; c < OWN_VALUES / 16; c++) {
        uint4 v = load_transposed(values + 16 * n * VALUE_STRIDE + 16 * c);
        UNROLL for (int m = 0; m < ROW_TILES; m++) {
          mma(tiles[m].sums[2 * c], p[m].x, p[m].y, p[m].z, p[m].w, v.x, v.y);
          mma(tiles[m].sums[2 * c + 1], p[m].x, p[m].y, p[m].z, p[m].w, v.z, v.w);
        }
      }
    }
  }
};

// blockIdx.x is the KV head, blockIdx.y which ROWS of the span's rows, and blockIdx.z the span.
KERNEL __launch_bounds__(THREADS) attend(Result result, Partials partials, const u16* queries,
                                         Pool pool, int heads, float scale, const Step* step) {
  if (DECODE) let_next_kernel_start();
  // A block with nothing to do leaves room, as long as one stays to wait.
  if (blockIdx.z >= (DECODE ? step->num_decode_spans : step->num_prefill_spans))
    return SECOND && blockIdx.z ? void() : wait_for_inputs();
  Span span = (DECODE ? step->decode_spans : step->prefill_spans)[blockIdx.z];
  int kv_head = blockIdx.x;
  Block<ROWS> block = {span, heads, heads / (int)pool.heads, kv_head, (int)blockIdx.y * ROWS, step};
  if (block.rows() <= 0) return wait_for_inputs();
  int end = block.end();

  u16* own_queries = (u16*)dynamic_shared();
  u16* ring = own_queries + ROWS * KEY_STRIDE;
  // A load returns only after the copies before it. So a warp looks up 32 pages at once, and early.
  auto look_up = [&](int first) {
    return block.page_of(span.begin + (first + lane_id()) * PAGE_TOKENS);
  };
  int pages = look_up(0), next_pages = look_up(32);
  auto fetch = [&](int tile) {
    int first_key = span.begin + tile * KEYS;
    if (first_key < end) {
      u16* keys = ring + (u32)tile % STAGES * STAGE;
      UNROLL for (int p = 0; p < PAGES; p++) {
        int count = end - first_key - PAGE_TOKENS * p;
        int page = __shfl_sync(ALL_LANES, pages, tile * PAGES + p);
        fetch_page<KEY_STRIDE>(keys + PAGE_TOKENS * p * KEY_STRIDE, pool.keys(page, kv_head), count);
        if (!LATENT)
          fetch_page<VALUE_STRIDE>(keys + KEYS * KEY_STRIDE + PAGE_TOKENS * p * VALUE_STRIDE,
                                   pool.values(page, kv_head), count);
      }
      if (int done = (tile + 1) * PAGES; done % 32 == 0)
        pages = next_pages, next_pages = look_up(done + 32);
    }
    commit_copies();
  };

  // Memory would otherwise idle until the queries come. Earlier steps wrote these keys.
  int old_keys = span.position - span.begin - (SEVERAL ? (int)step->num_rows : 0);
  int early = DECODE && !SECOND ? min(STAGES - 1, max(old_keys, 0) / KEYS) : 0;
#pragma unroll 1
  for (int tile = 0; tile < early; tile++) fetch(tile);
  int warp_row = warp_id() % ROW_WARPS * 16 * ROW_TILES;
  Limit limits[ROW_TILES][2];
  int first_value = value_share() * OWN_VALUES, seen_by_all = block.end_of(0);
  int newest_begin = block.newest_begin();
  auto row_of = [&](int m, int h) { return warp_row + 16 * m + 8 * h + lane_id() / 4; };
  UNROLL for (int i = 0; i < 2 * ROW_TILES; i++)
    limits[i / 2][i % 2] = block.limit_of(row_of(i / 2, i % 2));
  // In decoding, all that takes a trip to memory is done before the wait.
  constexpr int PIECES = ROWS * KEY_WIDTH / 8, OWN_PIECES = (PIECES + THREADS - 1) / THREADS;
  auto piece_row = [](int i) { return (i * THREADS + threadIdx.x) / (KEY_WIDTH / 8); };
  int query_rows[SEVERAL ? OWN_PIECES : 1];
  Destination destinations[2];
  UNROLL for (int i = 0; DECODE && i < (SEVERAL ? OWN_PIECES : 1); i++)
    query_rows[i] = block.query_row(SEVERAL ? piece_row(i) : 0);
  UNROLL for (int h = 0; DECODE && h < 2; h++)
    destinations[h] = block.destination(row_of(0, h));

  if (!SECOND) wait_for_inputs();
#pragma unroll(DECODE ? OWN_PIECES : 1)
  for (int i = 0; i < OWN_PIECES; i++) {
    int row = piece_row(i), column = (i * THREADS + threadIdx.x) % (KEY_WIDTH / 8) * 8;
    if (PIECES % THREADS && row >= ROWS) break;
    bool valid = row < block.rows();
    i64 from = SEVERAL  ? query_rows[i]
               : DECODE ? query_rows[0] + valid * row
                        : block.query_row(row);
    copy16(own_queries + row * KEY_STRIDE + column, queries + from * KEY_WIDTH + column,
           valid ? 16 : 0);
  }
  commit_copies();
#pragma unroll 1
  for (int tile = early; tile < STAGES - 1; tile++) fetch(tile);
  if (early) wait_for_copies<0>();  // the queries are not in the first group

  Accumulator a;
  for (int tile = 0, first_key = span.begin; first_key < end; tile++, first_key += KEYS) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(tile + STAGES - 1);
    const u16* keys = ring + (u32)tile % STAGES * STAGE;
    a.score(own_queries + warp_row * KEY_STRIDE, keys);
    if (VALUE_WARPS > 1) a.join_scores((float4*)(ring + STAGES * STAGE));
    if (first_key + KEYS > seen_by_all || (WINDOW && first_key < newest_begin)) {
      UNROLL for (int m = 0; m < ROW_TILES; m++)
        a.tiles[m].mask(limits[m], first_key, end);
    }
    UNROLL for (int m = 0; m < ROW_TILES; m++)
      a.tiles[m].weigh(scale);
    UNROLL for (int m = 0; m < ROW_TILES; m++)
      a.tiles[m].rescale();
    a.add_values(keys + (LATENT ? 0 : KEYS * KEY_STRIDE) + first_value);
  }

  wait_for_copies<0>();  // of the queries, if these rows saw no key
  UNROLL for (int i = 0; i < 2 * ROW_TILES; i++) {
    Destination to = DECODE ? destinations[i % 2] : block.destination(row_of(i / 2, i % 2));
    a.tiles[i / 2].write(i % 2, to, first_value, heads, result, partials);
  }
  if (SECOND) wait_for_inputs();
}

// Joins a row's parts. blockIdx.x is the row, and blockIdx.z picks 128 values, four per lane. Along
// blockIdx.y, each head has so many `warps`, which take turns over the parts.
KERNEL __launch_bounds__(256)
    merge(Result result, Partials partials, int heads, int warps, const Step* step) {
  auto sums = (float4(*)[32])dynamic_shared();  // by warp, and then their totals
  float2* totals = (float2*)(sums + blockDim.x / 32);
  let_next_kernel_start();
  int turn = warp_id() % warps, head = (blockIdx.y * (blockDim.x / 32) + warp_id()) / warps;
  int row = blockIdx.x, column = 128 * blockIdx.z + 4 * lane_id();
  if (row >= step->num_merged) return wait_for_inputs();
  Parts parts = step->parts[row];
  if (head >= heads) parts.count = 0;
  wait_for_inputs();

  float4 sum = {};
  float largest = -1e30f, total = 0;
  auto join = [&](float4 other_sum, float2 other) {
    float top = fmaxf(largest, other.x), own = fast_exp2(largest - top),
          its = fast_exp2(other.x - top);
    sum = sum * own + other_sum * its, total = total * own + other.y * its, largest = top;
  };
#pragma unroll 4
  for (int i = turn; i < parts.count; i += warps) {
    i64 part = (i64)(parts.first + i) * heads + head;
    const float* values = partials.sums + part * VALUE_WIDTH + min(column, VALUE_WIDTH - 4);
    join(*(const float4*)values, partials.totals[part]);
  }
  sums[warp_id()][lane_id()] = sum;
  if (lane_id() == 0) totals[warp_id()] = make_float2(largest, total);
  __syncthreads();
  if (turn > 0 || column >= VALUE_WIDTH || head >= heads) return;
  for (int w = 1; w < min(warps, parts.count); w++)
    join(sums[warp_id() + w][lane_id()], totals[warp_id() + w]);
  sum = sum * (1 / result.whole(total, largest, head));
  column += head * VALUE_WIDTH;
  if (result.gate.data) {
    float4 gate = result.gate.four_at(row, column);
    sum = sum * make_float4(sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w));
  }
  result.out.set_four(row, column, sum);
}
