// Products of up to 8 rows that follow each other, with the norms and the routing between them, as
// one kernel for sm_90a. Each multiprocessor has one block, and blocks wait for each other's mail.
//
// Memory idles at the end of every kernel. Here one warp has the copy engine fill a ring with the
// block's weights, far into the next phases, since only experts depend on any result. Sixteen warps
// multiply them faster than memory brings them, and so catch up after each wait. The last one or
// two write results.
#include "chain_results.cuh"
#include "chain_weights.cuh"

// `format` has a bit for each. A number would become a table of jumps, which is slower.
template <class First, class... Rest>
INLINE void multiply_slab(float (&sums)[4], u32 format, const u8* chunk, int slab,
                          const uint4 (&x)[4]) {
  if constexpr (sizeof...(Rest) > 0)
    if (!(format & 1)) return multiply_slab<Rest...>(sums, format >> 1, chunk, slab, x);
  Slab<First> own;
  UNROLL for (int i = 0; i < 4; i++) {
    if (i == 0 || First::WORDS > 6)  // registers have no room for all of such a slab
      own.template load<SHARED>(chunk, slab, lane_id()), pin(sums[0]);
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
    auto add_logits = [&](float (&scores)[PER_LANE]) {
      float own[PER_LANE];
      UNROLL for (int i = 0; i < PER_LANE; i++)
        own[i] = missing_if(true);
      receive(own, [&](int i) { return logits.data + row * logits.stride + own_expert(i); });
      UNROLL for (int i = 0; i < PER_LANE; i++)
        scores[i] += own[i];
    };
    Choice choice = choose(routing.router, logits.bias, routing.scale, add_logits, [&](int expert) {
      if (made) atomicOr(chosen.takers + expert, 1u << row);
      signal(ROWS_ROUTED, 32 * FIRST_WRITER);
    });
    u32 size = __float_as_uint(made ? fmaxf(fabsf(choice.weight), 1e-20f) : 0.f);
    float largest = __uint_as_float(__reduce_max_sync(ALL_LANES, size));
    if (made) chosen.choices[row][lane_id()] = {choice.expert, __fdividef(choice.weight, largest)};
    if (lane_id() == 0) chosen.largest[row] = largest;
    shared.listed.arrive();
  } else {
    signal(ROWS_ROUTED, 32 * FIRST_WRITER);
  }
}

// A slab of x. Lane 4g + t has unit t of row g.
INLINE void read_slab(uint4 (&x)[4], const uint4* from, bool wanted, bool is_mail) {
  UNROLL for (int i = 0; i < 4; i++)
    x[i] = {};
  UNROLL for (int i = 0; i < 4; i++)
    if (wanted) x[i] = load_global(from + 4 * i);
  u32 waiting = is_mail ? __ballot_sync(ALL_LANES, is_missing(x)) : 0;
  // Many requests for the same lines hold up everything else. So only one row waits, and the
  // others have theirs by then, or nearly.
#pragma unroll 1
  for (int turn = 0; waiting && turn < 2; turn++) {
    if (turn || lane_id() / 4 == (__ffs(waiting) - 1) / 4)
      receive(x, [&](int i) { return from + 4 * i; });
    __syncwarp();
  }
}

INLINE void multiply(Shared& shared, const Phase& p, u32& chunk, u32& items, int& experts) {
  if (EXPERTS > 1 && (int)p.routes) wait_for_inputs(), route_rows(shared);
  if (has_layout(p, EACH_EXPERT)) experts = await_experts(shared);
  Share share(p, experts);
  int warp = uniform_warp_id(), row = lane_id() / 4;
  bool all_experts = has_layout(p, ALL_EXPERTS);
  float expert_share = __fdividef(1.f, share.length);  // of a tile
  int units = all_experts ? 8 * share.length * share.groups : p.units;
  int own_units = row < (int)shared.chain.rows ? units - 4 * warp - lane_id() % 4 : 0;
  const uint4* own_x = (const uint4*)(p.x + row * p.x_stride) + 16 * warp + lane_id() % 4;
  bool is_mail = (int)p.x_is_mail, by_head = has_layout(p, BY_HEAD);
  const uint4* held = nullptr;  // where x is from
  uint4 x[4];
  if (&p == shared.chain.phases) wait_for_inputs();
#pragma unroll 1
  for (int tile = share.first; tile < share.end; tile += share.stride) {
    const uint4* from = own_x;
    if (by_head) from += tile / (u32)p.matrices->row_tiles * ((units + 3) / 4 * 16);
    bool both = tile + share.apart < share.end;
    float sums[2][4] = {};
#pragma unroll 1
    for (int done = 0; done < units; done += 4 * WARPS, from += 16 * WARPS) {
      bool wanted = done < own_units;
      if (all_experts && wanted)  // most rows have not chosen it
        wanted = shared.chosen.masks[(int)((done / 8 + warp / 2 + 0.5f) * expert_share)] >> row & 1;
      if (from != held) read_slab(x, held = from, wanted, is_mail);
      UNROLL for (int t = 0; t < 2; t++) {
        if (t && !both) break;
        u32 slot = chunk % SLOTS;
        shared.full[slot].wait(parity_of(chunk++));
        uint2 own = shared.chunks[slot];
        if (done + 4 * warp < units)
          multiply_slab<FORMATS>(sums[t], own.y, shared.ring() + own.x, warp, x);
        __syncwarp();
        shared.empty[slot].arrive();
      }
    }
    shared.taken.wait(~items++ % 2);
    UNROLL for (int i = 0; i < 2; i++) {
      shared.sums[warp][sum_place(lane_id() % 4 * 2 + i, row)] =
          make_float4(sums[0][i], sums[0][i + 2], sums[1][i], sums[1][i + 2]);
    }
    signal(SUMMED, 32 * (WARPS + writers(shared.chain)));
  }
}

// Bounds above THREADS leave registers for the small kernels that run before and after.
KERNEL __launch_bounds__(768, 1) chain(const __grid_constant__ Chain arguments) {
  Shared& shared = *(Shared*)dynamic_shared();
  let_next_kernel_start();
  int count = arguments.count, warp = uniform_warp_id();
  int words = (sizeof(Chain) - (MOST_PHASES - count) * sizeof(Phase)) / 8;
  if (threadIdx.x < words)
    ((i64*)&shared.chain)[threadIdx.x] = ((const i64*)&arguments)[threadIdx.x];
  for (int i = threadIdx.x; EXPERTS > 1 && i < sizeof(Chosen) / 4; i += THREADS)
    ((u32*)&shared.chosen)[i] = 0;
  if (warp == WARPS + 1) {
    // Every lane arrives: racecheck does not take one's word for its warp.
    if (lane_id() < SLOTS)
      shared.full[lane_id()].init(CHUNK_TILES), shared.empty[lane_id()].init(32 * WARPS);
    if (lane_id() == 0) {
      shared.taken.init(32 * writers(arguments));
      shared.listed.init(32 * (1 + (int)arguments.rows));
    }
    publish_shared();
  }
  __syncthreads();

  const Phase *phase = shared.chain.phases, *end = phase + count;
  if (warp < WARPS) {
    u32 chunk = 0, items = 0;
    int experts = 0;
#pragma unroll 1
    for (; phase < end; phase++)
      multiply(shared, *phase, chunk, items, experts);
    wait_for_inputs();
    int pieces = shared.chain.next_mail_bytes / 16;
    for (int i = 32 * (warp * BLOCKS + blockIdx.x) + lane_id(); i < pieces;
         i += 32 * WARPS * BLOCKS)
      shared.chain.next_mail[i] = make_uint4(NO_MAIL, NO_MAIL, NO_MAIL, NO_MAIL);
  } else if (warp == WARPS) {
    Loader loader(shared);
#pragma unroll 1
    for (; phase < end; phase++)
      loader.run(*phase);
  } else if (warp < FIRST_WRITER + writers(shared.chain)) {
    wait_for_inputs();
    Writer writer(shared);
#pragma unroll 1
    for (; phase < end; phase++)
      writer.run(*phase);
    writer.end();
  }
}
