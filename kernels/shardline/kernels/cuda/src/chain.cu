// Products of up to 8 rows that follow each other, with the norms and the routing between them, as
// one kernel for sm_90a. Each multiprocessor has one block, and blocks wait for each other's mail.
//
// Memory idles at the end of every kernel. Here one warp has the copy engine fill a ring with the
// block's weights, far into the next phases, since only experts depend on any result. Sixteen warps
// multiply them faster than memory brings them, and so catch up after each wait. The last warp
// writes results.
#include "chain_results.cuh"
#include "chain_weights.cuh"

template <class First, class... Rest>
INLINE void multiply_slab(float (&sums)[4], u32 format, const u8* chunk, int slab,
                          const uint4 (&x)[4]) {
  if constexpr (sizeof...(Rest) > 0)
    if (format > 0) return multiply_slab<Rest...>(sums, format - 1, chunk, slab, x);
  Slab<First> own;
  own.template load<true>(chunk, slab, lane_id());
  UNROLL for (int i = 0; i < 4; i++) {
    uint4 upper = First::decode(own.unit(0), i), lower = First::decode(own.unit(1), i);
    mma(sums, upper.x, lower.x, upper.y, lower.y, x[i].x, x[i].y);
    mma(sums, upper.z, lower.z, upper.w, lower.w, x[i].z, x[i].w);
  }
}

// Every block routes all rows for itself, a warp for each.
INLINE void route_rows(Shared& shared) {
  const Routing& routing = shared.chain.routing;
  const Floats& logits = routing.logits;
  Chosen& chosen = shared.chosen;
  if (int row = uniform_warp_id(); row < (int)shared.chain.rows) {
    bool made = lane_id() < (int)routing.router.used && row < (int)routing.step->num_rows;
    Choice choice = choose(routing.router, logits.bias, routing.scale, [&](float (&scores)[PER_LANE]) {
      float own[PER_LANE];
      UNROLL for (int i = 0; i < PER_LANE; i++)
        own[i] = missing_if(true);
      receive(own, [&](int i) { return logits.data + row * logits.stride + own_expert(i); });
      UNROLL for (int i = 0; i < PER_LANE; i++)
        scores[i] += own[i];
    }, [&](int expert) {
      if (made) atomicOr(chosen.taken + expert / 32, 1u << expert % 32);
      signal(ROWS_ROUTED, THREADS - 32);
    });
    u32 size = __float_as_uint(made ? fmaxf(fabsf(choice.weight), 1e-20f) : 0.f);
    float largest = __uint_as_float(__reduce_max_sync(ALL_LANES, size));
    if (made) chosen.choices[row][lane_id()] = {choice.expert, __fdividef(choice.weight, largest)};
    if (lane_id() == 0) chosen.largest[row] = largest;
  } else {
    signal(ROWS_ROUTED, THREADS - 32);
  }
  meet(EXPERTS_LISTED, THREADS);
}

// Many requests for the same lines hold up everything else. So only the first row waits for mail,
// and the others have theirs by then, or nearly.
INLINE void read_slab(uint4 (&x)[4], const uint4* from, bool wanted, bool awaited) {
  if (!awaited || WEAK) {
    UNROLL for (int i = 0; i < 4; i++)
      if (wanted) x[i] = load_global(from + 4 * i);
    if (!awaited) return;
  } else {
    UNROLL for (int i = 0; i < 4; i++)
      if (wanted) x[i] = load_latest(from + 4 * i);
  }
  if (!__any_sync(ALL_LANES, is_missing(x))) return;
#pragma unroll 1
  for (int turn = 0; turn < 2; turn++) {
    if (turn || lane_id() < 4) receive(x, [&](int i) { return from + 4 * i; });
    __syncwarp();
  }
}

// Lane 4g + t reads unit t of each of the warp's slabs, from row g of x.
INLINE void multiply(Shared& shared, const Phase& p, u32& chunk, u32& items) {
  if (has_layout(p, EACH_EXPERT)) route_rows(shared);
  Share share(p, shared.chosen);
  int warp = uniform_warp_id(), row = lane_id() / 4;
  int units = has_layout(p, ALL_EXPERTS) ? 8 * share.length * share.groups : p.units;
  int warp_units = units - 4 * warp, own_units = warp_units - lane_id() % 4;
  if (row >= (int)shared.chain.rows) own_units = 0;
  const uint4* own_x = (const uint4*)(p.x + row * p.x_stride) + 16 * warp + lane_id() % 4;
  bool awaited = (int)p.x_is_mail;
  if (&p == shared.chain.phases) wait_for_inputs();
#pragma unroll 1
  for (int tile = share.first; tile < share.end; tile += Share::STRIDE) {
    const uint4* first_x = own_x;
    if (has_layout(p, BY_HEAD)) first_x += tile / (u32)p.matrices->row_tiles * ((units + 3) / 4 * 16);
    bool both = tile + share.apart < share.end;
    float sums[2][4] = {};
#pragma unroll 1
    for (int done = 0; done < units; done += 4 * WARPS) {
      uint4 x[4] = {};
      read_slab(x, first_x + 4 * done, done < own_units, awaited);
      UNROLL for (int t = 0; t < 2; t++) {
        if (t && !both) break;
        u32 slot = chunk % SLOTS;
        shared.full[slot].wait(parity_of(chunk++));
        uint2 own = shared.chunks[slot];
        if (done < warp_units) multiply_slab<FORMATS>(sums[t], own.y, shared.ring() + own.x, warp, x);
        __syncwarp();
        if (lane_id() == 0) shared.empty[slot].arrive();
      }
    }
    if (!WEAK) awaited &= has_layout(p, BY_HEAD);  // or else the next tiles have the same x
    shared.taken.wait(~items++ % 2);
    UNROLL for (int t = 0; t < 2; t++)
      shared.sums[warp][t][lane_id()] = make_float4(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    __syncwarp();
    if (lane_id() == 0) shared.summed.arrive();
  }
}

// The bounds leave registers for the small kernels that run before and after.
KERNEL __launch_bounds__(BOUND, 1) chain(const __grid_constant__ Chain arguments) {
  Shared& shared = *(Shared*)dynamic_shared();
  let_next_kernel_start();
  int count = arguments.count, warp = uniform_warp_id();
  int words = (sizeof(Chain) - (MOST_PHASES - count) * sizeof(Phase)) / 8;
  if (threadIdx.x < words) ((i64*)&shared.chain)[threadIdx.x] = ((const i64*)&arguments)[threadIdx.x];
  for (int i = threadIdx.x; EXPERTS > 1 && i < sizeof(Chosen) / 4; i += THREADS)
    ((u32*)&shared.chosen)[i] = 0;
  if (warp == WARPS + 1) {
    if (lane_id() < SLOTS) shared.full[lane_id()].init(CHUNK_TILES), shared.empty[lane_id()].init(WARPS);
    if (lane_id() == 0) shared.summed.init(WARPS), shared.taken.init(1);
    publish_shared();
  }
  __syncthreads();

  const Phase *phase = shared.chain.phases, *end = phase + count;
  if (warp < WARPS) {
    u32 chunk = 0, items = 0;
#pragma unroll 1
    for (; phase < end; phase++) multiply(shared, *phase, chunk, items);
    wait_for_inputs();
    int pieces = shared.chain.next_mail_bytes / 16;
    for (int i = 32 * (warp * BLOCKS + blockIdx.x) + lane_id(); i < pieces; i += 32 * WARPS * BLOCKS)
      shared.chain.next_mail[i] = make_uint4(NO_MAIL, NO_MAIL, NO_MAIL, NO_MAIL);
  } else if (warp == WARPS) {
    Loader loader(shared);
#pragma unroll 1
    for (; phase < end; phase++) loader.run(*phase);
    loader.end();
  } else {
    wait_for_inputs();
    Writer writer(shared);
#pragma unroll 1
    for (; phase < end; phase++) writer.run(*phase);
    writer.end();
  }
}
