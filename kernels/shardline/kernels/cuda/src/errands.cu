// Hands a product to the CPU and takes its result, through pinned host memory. The other side is
// `cpu/csrc/errands.c`. These kernels are bound by the latency of the bus.
#include "tokens.cuh"

struct Mailbox {
  volatile i64 job;  // zero again once the CPU is done
  i64 rows;
};

struct Letter {
  Mailbox* mailbox;
  i64 job;
  u32* arrived;
};

// Whether every other block has passed this point. `arrived` is left at zero for the next launch.
INLINE bool is_last_block(u32* arrived) {
  if (gridDim.x > 1) __threadfence();
  __syncthreads();
  if (gridDim.x == 1) return true;
  bool last =
      __syncthreads_or(threadIdx.x == 0 && atomicInc(arrived, gridDim.x - 1) == gridDim.x - 1);
  __threadfence();
  return last;
}

// The rows that the CPU computes: the batch's, its outputs', or else their pairs sorted by expert.
struct Places {
  const Step* step;
  i64 of_outputs, used;
  const int* pairs;

  INLINE int count() const { return (of_outputs ? step->num_outputs : step->num_rows) * used; }
  INLINE int row(int place) const { return pairs ? pairs[place] : place; }
};

// The CPU's Tensor. Either form may be null.
struct Parcel {
  float* values;
  uint4* blocks;  // [width / 32, places], each the three words of a Block
  i64 width;
};

// One of the two is null.
struct Source {
  Operand halves;
  Floats floats;
  i64 rows;

  INLINE float4 four_at(int row, int column) const {
    if (floats.data) return floats.four_at(row, column);
    u32 a = *(const u32*)halves.at(row, column), b = *(const u32*)halves.at(row, column + 2);
    return make_float4(to_float(a), to_float(a >> 16), to_float(b), to_float(b >> 16));
  }
};

struct Words {
  int* to;
  const int* from;
  i64 count;
};

INLINE int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

INLINE void post(const Letter& letter, int rows) {
  if (thread_index() == 0) letter.mailbox->rows = rows;
  __threadfence_system();
  if (is_last_block(letter.arrived) && threadIdx.x == 0) {
    if (gridDim.x > 1) __threadfence_system();
    letter.mailbox->job = letter.job;
  }
}

// As the CPU's `quantize_block`.
INLINE void write_block(uint4* to, const float (&x)[32]) {
  float largest = 0, zero = 0;  // or a NaN, if any value is not finite
  UNROLL for (int i = 0; i < 32; i++)
    largest = fmaxf(largest, fabsf(x[i])), zero += x[i] * 0;
  float scale = largest / 127 + zero, inverse = scale > 1e-37f ? 1 / scale : 0;
  u32 codes[8] = {};
  int sums[2] = {};
  UNROLL for (int i = 0; i < 32; i++) {
    int code = inverse ? (int)rintf(x[i] * inverse) : 0;
    codes[i / 4] |= (code & 255u) << i % 4 * 8, sums[i / 16] -= code;
  }
  to[0] = make_uint4(codes[0], codes[1], codes[2], codes[3]);
  to[1] = make_uint4(codes[4], codes[5], codes[6], codes[7]);
  to[2] = make_uint4(__float_as_uint(scale), sums[0] + sums[1], sums[0], sums[1]);
}

// A thread per 32 values. `tiles` are the router's.
KERNEL __launch_bounds__(512)
    hand_over(Letter letter, Parcel parcel, Source x, float scale, Places places, Words tiles) {
  let_next_kernel_start();
  int count = places.count(), place = thread_index() % max(count, 1);
  int column = thread_index() / max(count, 1) * 32;
  wait_for_inputs();
  for (int i = thread_index(); i < tiles.count; i += gridDim.x * blockDim.x)
    tiles.to[i] = tiles.from[i];
  if (place < count && column < parcel.width) {
    int row = places.row(place) % (int)x.rows;
    float values[32];
    UNROLL for (int i = 0; i < 32; i += 4) {
      float4 v = x.four_at(row, column + i) * scale;
      values[i] = v.x, values[i + 1] = v.y, values[i + 2] = v.z, values[i + 3] = v.w;
      if (parcel.values) *(float4*)(parcel.values + place * parcel.width + column + i) = v;
    }
    if (parcel.blocks) write_block(parcel.blocks + 3 * (i64)thread_index(), values);
  }
  post(letter, count);
}

// A thread per row.
KERNEL hand_over_tokens(Letter letter, int* tokens, const Step* step, const int* last_samples) {
  let_next_kernel_start();
  wait_for_inputs();
  if (int row = thread_index(); row < step->num_rows)
    tokens[row] = step->rows[row].token = token_of(step, row, last_samples);
  post(letter, step->num_rows);
}

// One warp, since every look at the mailbox takes its line from the CPU's cache.
KERNEL await_errand(const Mailbox* mailbox) {
  let_next_kernel_start();
  wait_for_inputs();
  while (mailbox->job) continue;
  __threadfence_system();
}

// A thread per value. blockIdx.x is the place. `weights` are by pair, or null.
KERNEL collect(float* out, i64 stride, const volatile float* result, int width, Places places,
               const float* weights) {
  let_next_kernel_start();
  int place = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x, count = places.count();
  wait_for_inputs();
  if (place >= count || column >= width) return;
  float value = result[(i64)place * width + column];
  int row = places.row(place);
  out[row * stride + column] = weights ? value * weights[row] : value;
}
