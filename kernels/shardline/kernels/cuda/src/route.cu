// Chooses experts and groups rows by expert, without the host. Its cost is latency, part of which is
// the fetching of code that runs once.
//
// One block sorts the (choice, row) pairs by expert and cuts each expert's run into tiles for
// `product`. The order within a run varies from launch to launch, which changes no row's result.
#include "route.cuh"

struct Choices {
  int* experts;  // by pair, which is choice * rows + row
  float* weights;
  i64 rows;
};

struct Lists {
  int* pairs;
  ExpertTile* tiles;
  i64 max_tiles, tile_tokens;
};

// A thread has AT_ONCE loads in flight.
template <int AT_ONCE>
INLINE void sort_pairs(const int* chosen, int count, const Lists& lists) {
  __shared__ int counts[32 * PER_LANE], starts[32 * PER_LANE], first_tiles[32 * PER_LANE + 1];
  int experts[AT_ONCE], tile_tokens = lists.tile_tokens;
  auto for_each_pair = [&](bool has_experts, auto visit) {
#pragma unroll 1
    for (int base = threadIdx.x; base < count; base += AT_ONCE * blockDim.x) {
      UNROLL for (int n = 0, pair = base; n < AT_ONCE; n++, pair += blockDim.x)
        if (!has_experts) experts[n] = pair < count ? __ldcg(chosen + pair) : -1;
      UNROLL for (int n = 0; n < AT_ONCE; n++)
        if (experts[n] >= 0) visit(base + n * blockDim.x, experts[n]);
    }
  };
#pragma unroll 1
  for (int e = threadIdx.x; e < 32 * PER_LANE; e += blockDim.x) counts[e] = 0;
  __syncthreads();
  wait_for_inputs();
  for_each_pair(false, [&](int, int expert) { atomicAdd(counts + expert, 1); });
  __syncthreads();
  if (warp_id() == 0) {
    int start = 0, tile = 0;  // running sums over the experts
    UNROLL for (int i = 0, e = lane_id(); i < PER_LANE; i++, e += 32) {
      int own_tiles = (u32)(counts[e] + tile_tokens - 1) / tile_tokens;
      start += warp_scan(counts[e]), tile += warp_scan(own_tiles);
      starts[e] = start - counts[e], first_tiles[e] = tile - own_tiles;
      start = __shfl_sync(ALL_LANES, start, 31), tile = __shfl_sync(ALL_LANES, tile, 31);
    }
    if (lane_id() == 0) first_tiles[32 * PER_LANE] = tile;
  }
  __syncthreads();
#pragma unroll 1
  for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
#pragma unroll 1
    for (int at = 0, tile = first_tiles[e]; at < counts[e]; at += tile_tokens, tile++)
      lists.tiles[tile] = {e, starts[e] + at, min(tile_tokens, counts[e] - at)};
  }
#pragma unroll 1
  for (int i = first_tiles[32 * PER_LANE] + threadIdx.x; i < (int)lists.max_tiles; i += blockDim.x)
    lists.tiles[i] = {};
  __syncthreads();
  for_each_pair(count <= AT_ONCE * blockDim.x,
                [&](int pair, int expert) { lists.pairs[atomicAdd(starts + expert, 1)] = pair; });
}

// A warp has a row. A block that has all rows also sorts.
KERNEL __launch_bounds__(1024)
    route(Choices choices, Lists lists, Floats logits, Router router, float scale, const Step* step) {
  let_next_kernel_start();
  int rows = step->num_rows, row = blockIdx.x * (blockDim.x / 32) + warp_id();
  wait_for_inputs();
  auto add_logits = [&](float (&scores)[PER_LANE]) {
#pragma unroll 8
    for (int part = 0; part < (int)logits.parts; part++) {
      const float* own = logits.data + part * logits.part_stride + row * logits.stride;
      UNROLL for (int i = 0; i < PER_LANE; i++)
        scores[i] += own[own_expert(i)];
    }
  };
  Choice own = row < rows ? choose(router, logits.bias, scale, add_logits, [](int) {}) : Choice{};
  if (int pair = lane_id() * choices.rows + row; row < choices.rows && lane_id() < router.used)
    choices.experts[pair] = row < rows ? own.expert : -1, choices.weights[pair] = own.weight;
  if (choices.rows == 1) {  // one row's experts all differ, so there is nothing to sort
    if (int pair = threadIdx.x; pair < router.used)
      lists.pairs[pair] = pair, lists.tiles[pair] = {own.expert, pair, 1};
  } else if (gridDim.x == 1) {
    sort_pairs<1>(choices.experts, choices.rows * router.used, lists);
  }
}

// The first block sorts. Any others each copy a row of a wide Operand to one that is not.
KERNEL __launch_bounds__(1024)
    sort(const int* chosen, int count, Lists lists, Operand out, Operand x, int width) {
  let_next_kernel_start();
  if (blockIdx.x == 0)
    return (count <= blockDim.x ? sort_pairs<1>(chosen, count, lists)
                                : sort_pairs<16>(chosen, count, lists));
  wait_for_inputs();
  for (int row = blockIdx.x - 1, at = 4 * threadIdx.x; at < width; at += 4 * blockDim.x)
    *(uint2*)out.at(row, at) = make_uint2(*(u32*)x.at(row, at), *(u32*)x.at(row, at + 2));
}
