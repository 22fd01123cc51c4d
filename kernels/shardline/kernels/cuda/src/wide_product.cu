// Quantized matrices times many rows of a wide Operand, on sm_90a.
//
// An item of work is 16 row tiles, two for each warp, by a tile of up to TOKENS tokens. A stage of
// the ring has a slab of each row tile, still quantized, and those 128 columns of each token.
// Warps decode weights into the registers that `wgmma` reads while their last product runs, so
// with many tokens the tensor cores are the limit.
#include "product.cuh"
#include "warpgroups.cuh"

constexpr int SLOTS = 2 * CONSUMER_WARPS;
constexpr int WIDTH_STEP = 32;  // of the products' widths, in tokens

struct Shared {
  u16 x[STAGES][TOKENS * 128];
  u8 weights[STAGES][SLOTS][SLOT_BYTES];
  Ring<STAGES> ring;
};

struct Shape {
  i64 tiles, blocks, splits;  // of tokens, along the rows, and along a row's length
};

struct Item {
  Tokens tokens;
  Segment segment;
  int block, part;
  u32 begin, end;  // slabs

  INLINE int row_tile(int warp) const { return (block * CONSUMER_WARPS + warp) * (GATED ? 1 : 2); }
};

// Items that run together share their weights, or if ROUTED their tokens.
template <bool FIRST_ONLY = false, class Visit>
INLINE void for_own_items(const Arguments& a, const Segments& segments, Shape shape, Visit visit) {
  u32 tiles = shape.tiles, blocks = shape.blocks, splits = shape.splits;
  u32 slabs = ((u32)a.units + 3) / 4;
#pragma unroll 1
  for (u32 index = blockIdx.x; index < tiles * blocks * splits; index += gridDim.x) {
    int block = ROUTED ? index % blocks : index / tiles % blocks;
    int part = ROUTED ? 0 : index / (tiles * blocks);
    Tokens tokens = find_tokens(a, ROUTED ? index / blocks : index % tiles);
    Segment segment = find_segment(segments, block);
    if (tokens.count > 0)
      visit(Item{tokens, segment, block - (int)segment.first_block, part, slabs * part / splits,
                 slabs * (part + 1) / splits});
    if (FIRST_ONLY) break;
  }
}

// Eight threads take a token. The first of them also has a row tile: a warp starts its bulk copies
// one by one, so all four share them.
INLINE void fetch(Shared& shared, Cursor<STAGES>& at, const Arguments& a, const Segments& segments,
                  const Item& item) {
  int token = threadIdx.x / 8, slot = token, second = slot % 2;
  int tile = item.row_tile(slot / 2) + (GATED ? 0 : second);
  u32 tile_bytes, slab_bytes, sources[TOKENS / 16];
  with_formats<FORMATS>(item.segment.format, [&](auto first, auto other) {
    tile_bytes = second ? other.TILE : first.TILE, slab_bytes = second ? other.SLAB : first.SLAB;
  });
  const u8* weights = GATED && second ? segments.of[1].tiles : item.segment.tiles;
  weights += (item.tokens.group * item.segment.row_tiles + tile) * ((a.units + 7) / 8 * tile_bytes);
  bool has_tile = tile < item.segment.row_tiles;
  UNROLL for (int i = 0; i < TOKENS / 16; i++)
    sources[i] = item.tokens.x_piece(a, 16 * i + token) + threadIdx.x % 8;

#pragma unroll 1
  for (u32 slab = item.begin; slab < item.end; slab++, at.advance()) {
    Barrier& full = shared.ring.claim(at);
    if (threadIdx.x % 8 == 0 && has_tile)
      full.arrive_with(shared.weights[at.stage][slot],
                       weights + (slab / 2 * tile_bytes + slab % 2 * slab_bytes),
                       tile_bytes - slab_bytes);
    else if (threadIdx.x % 8 == 0)
      full.arrive();
    // Each 16 bytes have two columns of each of the slab's units. Those past the row are padding.
    int valid = 4 * min((u32)a.units - 4 * slab, 4u);
    u16* to = shared.x[at.stage] + swizzled<128>(token, threadIdx.x % 8 * 8);
    UNROLL for (int i = 0; i < TOKENS / 16; i++) {
      if (16 * i + token >= item.tokens.count) break;
      const uint4* from = (const uint4*)a.x.data + (sources[i] + 16 * slab);
      copy16(to + swizzled<128>(16 * i, 0), from, valid);
      copy16(to + swizzled<128>(16 * i, 64), from + 8, valid);
    }
    full.arrive_after_copies();
  }
}

// Starts the products of a row tile's slab, a quarter at a time, each after the last but one ends.
template <int WIDTH, class F>
INLINE void multiply_slab(float* sums, const u8* slot, u32 slab, Descriptor<128> x) {
  Slab<F> own;
  UNROLL for (int i = 0; i < 4; i++) {
    if (i == 0 || F::WORDS > 8)  // registers have no room for a whole slab of halves
      own.template load<true>(slot - slab % 2 * F::SLAB, slab % 2, lane_id());
    uint4 upper = F::decode(own.unit(0), i), lower = F::decode(own.unit(1), i);
    uint4 a[2] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
    pin(a);
    begin_products();
    UNROLL for (int k = 0; k < 2; k++)
      Wgmma<WIDTH>::template run<false>(sums, a[k], x.at(0, 32 * i + 16 * k), true);
    commit_products();
    wait_for_products<1>();
  }
}

// With the narrowest product that holds the item's tokens.
template <int WIDTH, class A, class B>
INLINE void multiply(Sums& sums, Shared& shared, Cursor<STAGES>& at, const Item& item) {
  if constexpr (WIDTH < TOKENS)
    if (item.tokens.count > WIDTH) return multiply<WIDTH + WIDTH_STEP, A, B>(sums, shared, at, item);
#pragma unroll 1
  for (u32 slab = item.begin; slab < item.end; slab++, at.advance()) {
    auto slots = shared.weights[at.stage] + 2 * consumer_warp();
    Descriptor<128> x(shared.x[at.stage]);
    shared.ring.await(at);
    multiply_slab<WIDTH, A>(sums[0][0], slots[0], slab, x);
    multiply_slab<WIDTH, B>(sums[1][0], slots[1], slab, x);
    // With a product in flight across turns of this loop, the assembler runs them all one by one.
    wait_for_products<0>();
    shared.ring.release(at.stage);
  }
  pin(sums);
}

INLINE void consume(Shared& shared, Cursor<STAGES>& at, const Arguments& a, const Item& item,
                    float scale, const BiasTables& tables) {
  const Tokens& tokens = item.tokens;
  int rows[TOKENS / 32];  // a lane looks up every 32nd token's, ahead of their use
  UNROLL for (int i = 0; i < TOKENS / 32; i++)
    rows[i] = tokens.out_row(min(32 * i + lane_id(), tokens.count - 1));
  Sums sums = {};
  pin(sums);
  with_formats<FORMATS>(item.segment.format, [&](auto first, auto second) {
    multiply<WIDTH_STEP, decltype(first), decltype(second)>(sums, shared, at, item);
  });

  int tile = item.row_tile(consumer_warp());
  if (tile >= item.segment.row_tiles) return;
  Biases biases(tables, tokens.group * item.segment.row_tiles + tile);
  if (!ROUTED) tile += tokens.group * item.segment.row_tiles;
  float factors[TOKENS / 32];
  UNROLL for (int i = 0; i < TOKENS / 32; i++)
    factors[i] = scale * weight_of(a, rows[i]);
  UNROLL for (int n = 0; n < 2 * EIGHTS; n++) {
    if (n % 8 == 0 && 4 * n >= tokens.count) break;
    int token = own_token(n);
    int row = ROUTED ? __shfl_sync(ALL_LANES, rows[n / 8], token) : tokens.out_row(token);
    float factor = ROUTED && !GATED ? __shfl_sync(ALL_LANES, factors[n / 8], token) : scale;
    if (token < tokens.count)
      store_token(sums, biases, n, a, item.part, row, item.segment.first_column + 16 * tile,
                  factor);
  }
}

// While the kernel before it runs, a warp asks L2 for the start of its first row tiles.
INLINE void fetch_ahead(const Arguments& a, const Segments& segments, const Item& item) {
  int tile = item.row_tile(consumer_warp());
  if (tile >= item.segment.row_tiles) return;
  with_formats<FORMATS>(item.segment.format, [&](auto first, auto second) {
    auto ask = [&](auto format, const u8* tiles, int own) {
      tiles += (item.tokens.group * item.segment.row_tiles + own) * format.row_tile_bytes(a.units);
#pragma unroll 1
      for (u32 slab = item.begin; slab < min(item.begin + AHEAD, item.end); slab++)
        Slab<decltype(format)>::fetch_ahead(tiles, slab);
    };
    ask(first, item.segment.tiles, tile);
    ask(second, GATED ? segments.of[1].tiles : item.segment.tiles, tile + !GATED);
  });
}

KERNEL __launch_bounds__(THREADS, 1)
    product(Arguments args, Segments segments, float scale, Shape shape, BiasTables tables) {
  Shared& shared = *(Shared*)aligned_shared();
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.ring.init(GROUP + SLOTS);
  __syncthreads();
  if (!ROUTED && consumer_warp() >= 0)
    for_own_items<true>(args, segments, shape,
                        [&](const Item& item) { fetch_ahead(args, segments, item); });
  wait_for_inputs();
  Cursor<STAGES> at;
  if (consumer_warp() < 0) {
    shrink_registers<40>();
    for_own_items(args, segments, shape,
                  [&](const Item& item) { fetch(shared, at, args, segments, item); });
    commit_copies();
    wait_for_copies<0>();
  } else {
    grow_registers<232>();
    for_own_items(args, segments, shape,
                  [&](const Item& item) { consume(shared, at, args, item, scale, tables); });
  }
}
