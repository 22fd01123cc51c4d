// Attention for prompts on sm_90a, over a cache of halves. It is bound by the tensor cores.
//
// The copy engine brings whole pages, which are stored as `wgmma` reads them. Each of two
// warpgroups has 64 rows. They take turns to start their products, so that one's softmax runs
// beside the other's products, and also beside its own last sum of values.
#include "attention.cuh"
#include "warpgroups.cuh"

constexpr int ROWS = 128, WIDTH = KEY_WIDTH, TILE = KEYS * WIDTH, PAGES = KEYS / PAGE_TOKENS;
constexpr int TURN = 1, QUERIES = 3;  // the first of each two barriers

struct Shared {
  u16 queries[ROWS * WIDTH], keys[STAGES][TILE], values[STAGES][TILE];
  Ring<STAGES> key_ring, value_ring;
};

// Spans come longest first. Blocks take them back and forth, which evens out their work.
template <class Visit>
INLINE void for_own_blocks(const Step* step, int heads, int kv_heads, int per_span, Visit visit) {
  int count = step->num_prefill_spans * per_span * kv_heads;
  for (int round = 0;; round++) {
    int item = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (item >= count) return;
    Span span = step->prefill_spans[item / kv_heads / per_span];
    Block<ROWS> block = {
        span, heads, heads / kv_heads, item % kv_heads, item / kv_heads % per_span * ROWS, step};
    if (block.rows() > 0) visit(block);
  }
}

// A lane for each page of a tile. Values are used a turn later than their keys.
INLINE void fetch(Shared& shared, Cursor<STAGES>& at, const Block<ROWS>& block, Pool pool,
                  bool values) {
  Ring<STAGES>& ring = values ? shared.value_ring : shared.key_ring;
  u16* to = (values ? shared.values : shared.keys)[0] + lane_id() * PAGE_TOKENS * WIDTH;
#pragma unroll 1
  for (int key = block.span.begin, end = max(block.end(), key + 1); key < end; key += KEYS) {
    u8* page = pool.keys(block.page_of(key + lane_id() * PAGE_TOKENS), block.kv_head).base;
    ring.claim(at).arrive_with(to + at.stage * TILE, page + values * Pool::Keys::BYTES,
                               Pool::Keys::BYTES);
    at.advance();
  }
}

INLINE void load_queries(Shared& shared, const Block<ROWS>& block, const u16* queries) {
  int row = 16 * consumer_warp() + lane_id() / 2;
  const u16* query = queries + (i64)block.query_row(row) * KEY_WIDTH;
  UNROLL for (int i = 0; i < WIDTH / 16; i++) {
    int column = 16 * i + lane_id() % 2 * 8;
    copy16(shared.queries + swizzled<WIDTH>(row, column), query + column);
  }
  commit_copies();
}

INLINE void consume(Shared& shared, Cursor<STAGES>& at, const Block<ROWS>& block,
                    const u16* queries, float scale, const Result& result,
                    const Partials& partials) {
  int own = consumer_warp() / 4, row = 16 * consumer_warp() + lane_id() / 4;
  load_queries(shared, block, queries);
  Limit limits[2] = {block.limit_of(row), block.limit_of(row + 8)};
  int newest_begin = block.newest_begin();
  int key = block.span.begin, end = block.end(), seen_by_all = block.end_of(64 * own);
  Descriptor<WIDTH> own_queries(shared.queries + 64 * own * WIDTH);
  Softmax<WIDTH> softmax;
  uint4 weights[KEYS / 16];

  auto start_scores = [&] {
    Descriptor<WIDTH> keys(shared.keys[at.stage]);
    begin_products();
    UNROLL for (int k = 0; k < WIDTH; k += 16)
      Wgmma<KEYS>::run(softmax.scores[0], own_queries.at(0, k), keys.at(0, k), k > 0);
    commit_products();
  };
  auto start_sums = [&](Cursor<STAGES> earlier) {
    Descriptor<WIDTH> values(shared.values[earlier.stage]);
    shared.value_ring.await(earlier);
    begin_products();
    UNROLL for (int k = 0; k < KEYS; k += 16)
      Wgmma<WIDTH>::template run<true>(softmax.sums[0], weights[k / 16], values.at(k, 0), true);
    commit_products();
  };
  auto weigh = [&] {
    pin(softmax.scores);
    shared.key_ring.release(at.stage);
    if (key + KEYS > seen_by_all || (WINDOW && key < newest_begin)) softmax.mask(limits, key, end);
    softmax.weigh(scale);
  };
  // As a branch, this also keeps the assembler from waiting for the sums before the softmax.
  auto await_next_keys = [&] {
    pin(softmax.scores);
    Cursor<STAGES> next = at;
    next.advance();
    if (key + KEYS < end) shared.key_ring.await(next);
  };
  auto finish_sums = [&](Cursor<STAGES> earlier) {
    wait_for_products<0>();
    pin(softmax.sums);
    shared.value_ring.release(earlier.stage);
  };
  auto keep_weights = [&] {
    UNROLL for (int i = 0; i < KEYS / 16; i++)
      weights[i] = softmax.weights(i);
    pin(weights), pin(softmax.sums);
  };

  wait_for_copies<0>();
  publish_shared();
  meet(QUERIES + own, GROUP);
  shared.key_ring.await(at);
  start_scores();
  wait_for_products<0>();
  weigh();
  await_next_keys();
  keep_weights();
  for (key += KEYS; key < end; key += KEYS) {
    Cursor<STAGES> earlier = at;
    at.advance();
    meet(TURN + own, 2 * GROUP);
    start_scores();
    start_sums(earlier);
    signal(TURN + 1 - own, 2 * GROUP);
    wait_for_products<1>();
    weigh();
    await_next_keys();
    finish_sums(earlier);
    softmax.rescale();
    keep_weights();
  }
  start_sums(at);
  Destination to[2] = {block.destination(row), block.destination(row + 8)};
  finish_sums(at);
  at.advance();
  UNROLL for (int h = 0; h < 2; h++)
    softmax.write(h, to[h], 0, block.heads, result, partials);
}

KERNEL __launch_bounds__(THREADS, 1)
    attend(Result result, Partials partials, const u16* queries, Pool pool, int heads, float scale,
           const Step* step, int blocks_per_span) {
  Shared& shared = *(Shared*)aligned_shared();
  if (threadIdx.x == 0) shared.key_ring.init(PAGES), shared.value_ring.init(PAGES);
  __syncthreads();
  wait_for_inputs();
  let_next_kernel_start();  // not sooner; see SECOND in `attention.cu`
  Cursor<STAGES> at;
  if (consumer_warp() < 0) {
    shrink_registers<40>();
    if (warp_id() < 2 && lane_id() < PAGES)
      for_own_blocks(step, heads, pool.heads, blocks_per_span,
                     [&](const Block<ROWS>& block) { fetch(shared, at, block, pool, warp_id()); });
  } else {
    grow_registers<232>();
    if (consumer_warp() >= 4) signal(TURN, 2 * GROUP);
    for_own_blocks(step, heads, pool.heads, blocks_per_span, [&](const Block<ROWS>& block) {
      consume(shared, at, block, queries, scale, result, partials);
    });
    if (consumer_warp() < 4) meet(TURN, 2 * GROUP);
  }
}
