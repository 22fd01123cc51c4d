// Quantized matrices times many rows of a wide Operand, on sm_90a.
//
// An item of work is 16 row tiles, 32 rows for each warp, by a tile of up to TOKENS tokens. A stage
// of the ring has a slab of each row tile, still quantized, and those 128 columns of each token.
// Warps decode weights into the registers that `wgmma` reads while their last product runs, so
// with many tokens the tensor cores are the limit.
#include "wide_results.cuh"

constexpr int WIDTH_STEP = 32;  // of the products' widths, in tokens

struct Shared {
  u16 x[STAGES][TOKENS * 128];
  u8 weights[STAGES][SLOTS][SLOT_BYTES];
  Ring<STAGES> ring;
};

// Each warp has the copy engine bring four row tiles, and the first also the tokens. But where those
// lie apart, or their span ends in padding, eight threads take each.
INLINE void fetch(Shared& shared, Cursor<STAGES>& at, const Arguments& a, const Segments& segments,
                  const Item& item, bool read_once) {
  constexpr int APART = GATED ? 2 : 1;  // from a slot's row tile to the next one's
  const Tokens& tokens = item.tokens;
  int token = threadIdx.x / 8, slot = 4 * uniform_warp_id(), tile = item.row_tile(slot);
  bool second = GATED && slot >= SLOTS / 2;
  u32 tile_bytes, slab_bytes, sources[TOKENS / 16];
  with_formats<FORMATS>(item.segment.format, [&](auto first, auto other) INLINED {
    tile_bytes = second ? other.TILE : first.TILE, slab_bytes = second ? other.SLAB : first.SLAB;
  });
  u32 row_tile_bytes = ((u32)a.units + 7) / 8 * tile_bytes, bytes = tile_bytes - slab_bytes;
  const u8* weights = second ? segments.of[1].tiles : item.segment.tiles;
  weights += (tokens.group * item.segment.row_tiles + tile) * row_tile_bytes;
  int tiles = min(max(((int)item.segment.row_tiles - tile + APART - 1) / APART, 0), 4);
  UNROLL for (int i = 0; i < TOKENS / 16; i++)
    sources[i] = swizzled<128>(tokens.x_row(a, 16 * i + token), threadIdx.x % 8 * 8) / 8;

#pragma unroll 1
  for (u32 slab = item.begin; slab < item.end; slab++, at.advance()) {
    u32 span = (tokens.first_span(a) + slab) * ((u32)a.x.stride / 8);  // in pieces of 16 bytes
    u32 units = min((u32)a.units - 4 * slab, 4u);
    bool whole = !ROUTED && !tokens.pairs && units == 4;
    Barrier& full = shared.ring.claim(at);
    if (is_elected()) {
      const u8* from = weights + (slab / 2 * tile_bytes + slab % 2 * slab_bytes);
      u32 x_bytes = whole && slot == 0 ? (tokens.count + 7 & -8) * 256 : 0;
      full.arrive_for(tiles * bytes + x_bytes);
      UNROLL for (int i = 0; i < 4; i++)
        if (i < tiles)
          full.copy(shared.weights[at.stage][slot + i], from + APART * i * row_tile_bytes, bytes,
                    read_once);
      if (x_bytes)
        full.copy(shared.x[at.stage], (const uint4*)a.x.data + (span + 16 * tokens.start), x_bytes);
    }
    u16* to = shared.x[at.stage] + swizzled<128>(token, threadIdx.x % 8 * 8);
    auto copy_tokens = [&](int valid) INLINED {
      UNROLL for (int i = 0; i < TOKENS / 16; i++) {
        if (i % 2 == 0 && i && 16 * i >= tokens.count) break;
        const uint4* from = (const uint4*)a.x.data + (span + sources[i]);
        copy16(to + swizzled<128>(16 * i, 0), from, valid);
        copy16(to + swizzled<128>(16 * i, 64), from + swizzled<128>(0, 64) / 8, valid);
      }
    };
    if (units < 4)
      copy_tokens(4 * units);  // each 16 bytes have two columns of each unit
    else if (!whole)
      copy_tokens(16);
    whole ? full.arrive() : full.arrive_after_copies();
  }
}

constexpr int QUARTERS = TOKENS > 128 ? 2 : 4;  // as registers allow

// QUARTERS of a row tile's slab, as `wgmma` takes them. It reads them until its product ends.
struct Batch {
  uint4 fragments[2 * QUARTERS];

  // The assembler would decode early and hold up the products before. It cannot move a load, so
  // each batch reads its codes anew.
  template <class F>
  INLINE void decode(Slab<F>& own, const u8* slot, int lane, u32 slab, int first) {
    Slab<F> before = own;
    own.template load<SHARED>(slot - slab % 2 * F::SLAB, slab % 2, lane);
    if (first) own.scales = before.scales, own.headers = before.headers;
    UNROLL for (int i = 0; i < QUARTERS; i++) {
      uint4 upper = F::decode(own.unit(0), first + i), lower = F::decode(own.unit(1), first + i);
      fragments[2 * i] = {upper.x, lower.x, upper.y, lower.y};
      fragments[2 * i + 1] = {upper.z, lower.z, upper.w, lower.w};
    }
    pin(fragments);
  }

  template <int WIDTH>
  INLINE void start(float* sums, Descriptor<128> x, int first) {
    begin_products();
    UNROLL for (int k = 0; k < 2 * QUARTERS; k++)
      Wgmma<WIDTH>::template run<false>(sums, fragments[k], x.at(0, 32 * first + 16 * k), true);
    commit_products();
  }
};

// With the narrowest product that holds the item's tokens. One batch runs while the next is decoded.
template <int WIDTH, class A, class B, class Hook>
INLINE void multiply(Sums& sums, Shared& shared, Cursor<STAGES>& at, const Item& item,
                     Hook before_last_slab) {
  if constexpr (WIDTH < TOKENS)
    if (item.tokens.count > WIDTH)
      return multiply<WIDTH + WIDTH_STEP, A, B>(sums, shared, at, item, before_last_slab);
  int slot = own_slot(0), lane = 4 * own_pair(0) + lane_id() % 4;
  Batch batches[2];
  Slab<A> first = {};
  Slab<B> second = {};
  auto decode = [&](u32 slab, int quarter) INLINED {
    Batch& batch = batches[quarter / QUARTERS % 2];
    auto slots = shared.weights[at.stage] + slot;
    if (quarter == 0) shared.ring.await(at);
    if (quarter < 4)
      batch.decode(first, slots[0], lane, slab, quarter);
    else
      batch.decode(second, slots[GATED ? SLOTS / 2 : 0], lane + 4 * !GATED, slab, quarter - 4);
  };
  decode(item.begin, 0);
#pragma unroll 1
  for (u32 slab = item.begin; slab < item.end; slab++) {
    u32 stage = at.stage;
    Descriptor<128> x(shared.x[stage]);
    if (ROUTED && !GATED && slab + 1 == item.end) before_last_slab();
    UNROLL for (int quarter = 0; quarter < 8; quarter += QUARTERS) {
      batches[quarter / QUARTERS % 2].start<WIDTH>(sums[quarter / 4][0], x, quarter % 4);
      wait_for_products<1>();
      if (quarter + QUARTERS < 8) decode(slab, quarter + QUARTERS);
    }
    at.advance();
    if (slab + 1 < item.end) decode(slab + 1, 0);
    // With a product in flight across turns of this loop, the assembler runs them all one by one.
    wait_for_products<0>();
    shared.ring.release(stage);
  }
  pin(sums);
}

INLINE void consume(Shared& shared, Cursor<STAGES>& at, const Arguments& a, const Item& item,
                    float scale, const BiasTables& tables) {
  Targets targets;
  auto find_targets = [&]() INLINED {
    UNROLL for (int i = 0; i < ROUNDS; i++)
      targets.rows[i] = item.tokens.out_row(min(32 * i + lane_id(), item.tokens.count - 1));
  };
  auto before_last_slab = [&]() INLINED {
    UNROLL for (int i = 0; i < ROUNDS; i++)
      targets.weights[i] = weight_of(a, targets.rows[i]);
  };
  if (ROUTED) find_targets();  // ahead of their use, since each takes a trip to memory
  Sums sums = {};
  pin(sums);
  with_formats<FORMATS>(item.segment.format, [&](auto first, auto second) INLINED {
    multiply<WIDTH_STEP, decltype(first), decltype(second)>(sums, shared, at, item,
                                                            before_last_slab);
  });
  if (!ROUTED) find_targets();
  store_sums(sums, a, item, targets, scale, tables);
}

// While the kernel before it runs, a warp asks L2 for the start of two of the first row tiles.
INLINE void fetch_ahead(const Arguments& a, const Segments& segments, const Item& item) {
  with_formats<FORMATS>(item.segment.format, [&](auto first, auto second) INLINED {
    auto ask = [&](auto format, const u8* tiles, int slot) INLINED {
      int tile = item.row_tile(slot);
      if (tile >= item.segment.row_tiles) return;
      tiles += (item.tokens.group * item.segment.row_tiles + tile) * format.row_tile_bytes(a.units);
#pragma unroll 1
      for (u32 slab = item.begin; slab < min(item.begin + AHEAD, item.end); slab++)
        Slab<decltype(format)>::fetch_ahead(tiles, slab);
    };
    ask(first, item.segment.tiles, consumer_warp());
    ask(second, GATED ? segments.of[1].tiles : item.segment.tiles, consumer_warp() + SLOTS / 2);
  });
}

KERNEL __launch_bounds__(THREADS, 1)
    product(Arguments args, Segments segments, float scale, BiasTables tables, Shape shape) {
  Shared& shared = *(Shared*)aligned_shared();
  let_next_kernel_start();
  if (threadIdx.x == 0) shared.ring.init(GROUP + GROUP / 32);
  __syncthreads();
  if (!ROUTED && consumer_warp() >= 0)
    for_own_items<true>(args, segments, shape,
                        [&](const Item& item) INLINED { fetch_ahead(args, segments, item); });
  wait_for_inputs();
  Cursor<STAGES> at;
  if (consumer_warp() < 0) {
    shrink_registers<40>();
    for_own_items(args, segments, shape, [&](const Item& item) INLINED {
      fetch(shared, at, args, segments, item, shape.read_once);
    });
    commit_copies();
    wait_for_copies<0>();
  } else {
    grow_registers<232>();
    for_own_items(args, segments, shape, [&](const Item& item) INLINED {
      consume(shared, at, args, item, scale, tables);
    });
  }
}
