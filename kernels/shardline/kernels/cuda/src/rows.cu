// Kernels that go once over rows of activations. With few rows their cost is latency, not work.
#include "common.cuh"
#include "records.h"

// A product that has yet to be added to the residual stream. Either `data` may be null.
struct Addend {
  Floats value, gate;
  __align__(8) float halves_scale;  // unless 0, `value` is made of halves that are so much smaller
};

INLINE float4 sum_of_halves(const Floats& parts, int row, int column) {
  const u16* own = (const u16*)parts.data + row * parts.stride + column;
  float4 sum = {};
#pragma unroll 8
  for (int i = 0; i < (int)parts.parts; i++) {
    uint2 v = *(const uint2*)(own + i * parts.part_stride);
    sum = sum + make_float4(to_float(v.x), to_float(v.x >> 16), to_float(v.y), to_float(v.y >> 16));
  }
  return sum;
}

template <int AT_ONCE>
INLINE float4 add(float4 x, const Addend& addend, int row, int column) {
  if (!addend.value.data) return x;
  if (addend.halves_scale)
    return x + sum_of_halves(addend.value, row, column) * addend.halves_scale;
  float4 value = addend.value.four_at<AT_ONCE>(row, column);
  return x + (addend.gate.data ? value * sigmoid(addend.gate.at(row, 0)) : value);
}

// A block per row. It adds the addends to x in place, and then writes x's RMS norm to `out`, to
// `floats` or nowhere. With `step`, the rows are those that its outputs name. `units`, unless null,
// gets one over each row's RMS.
KERNEL __launch_bounds__(1024)
    rms_norm(Operand out, float* floats, Floats x, Addend first, Addend second, const float* gain,
             int width, float epsilon, const Step* step, float* units) {
  let_next_kernel_start();
  int row = blockIdx.x;
  if (step) row = row < step->num_outputs ? step->outputs[row].row : 0;
  float4* held = (float4*)dynamic_shared();  // [values | gains], each read by its writer only
  if (gain)
    for (int i = threadIdx.x; i < width / 4; i += blockDim.x)
      held[width / 4 + i] = ((const float4*)gain)[i];
  wait_for_inputs();

#pragma unroll 1
  for (int column = 4 * blockDim.x + 16 * threadIdx.x; column < width; column += 16 * blockDim.x)
    prefetch(x.data + row * x.stride + column);  // for the later turns of the next loop
  float squares = 0;
  for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
    float4 value = x.four_at<1>(row, 4 * i);
    value = add<4>(add<8>(value, first, row, 4 * i), second, row, 4 * i);
    if (first.value.data) ((float4*)(x.data + row * x.stride))[i] = value;
    held[i] = value;
    squares += dot(value, value);
  }
  if (!gain) return;
  float scale = rsqrtf(block_reduce(squares, Sum(), 0.f) / width + epsilon);
  if (units && threadIdx.x == 0) units[row] = scale;
  for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
    float4 value = held[i] * scale * held[width / 4 + i];
    if (floats)
      ((float4*)(floats + (i64)blockIdx.x * width))[i] = value;
    else
      out.set_four(blockIdx.x, 4 * i, value);
  }
}

// Floats to an Operand in which each head starts a span. A thread per four values.
KERNEL narrow(Operand out, Floats x, int width, int head_size, float scale) {
  let_next_kernel_start();
  wait_for_inputs();
  int row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  int place = column / head_size * ((head_size + 127) / 128 * 128) + column % head_size;
  if (column < width) out.set_four(row, place, x.four_at(row, column) * scale);
}

// The activation of gate and up, times scale. A thread per four values.
KERNEL gate(Operand out, Floats gate, Floats up, int width, float scale, int activation) {
  let_next_kernel_start();
  wait_for_inputs();
  int row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= width) return;
  float4 value = activate(activation, gate.four_at(row, column), up.four_at(row, column));
  out.set_four(row, column, value * scale);
}

// As `gate`, with norm(x) + own_scale * own as up. A warp per row.
KERNEL gated_input(Operand out, Floats gate, Floats x, const float4* gain, float epsilon, Floats own,
                   float own_scale, int width, float scale, int activation) {
  let_next_kernel_start();
  wait_for_inputs();
  int row = blockIdx.x;
  float squares = 0;
  for (int column = 4 * lane_id(); column < width; column += 128) {
    float4 value = x.four_at(row, column);
    squares += dot(value, value);
  }
  float unit = rsqrtf(warp_reduce(squares, Sum()) / width + epsilon);
  for (int column = 4 * lane_id(); column < width; column += 128) {
    float4 up = x.four_at(row, column) * unit * gain[column / 4];
    up = up + own.four_at(row, column) * own_scale;
    out.set_four(row, column, activate(activation, gate.four_at(row, column), up) * scale);
  }
}

// Adds pictures' features to their rows, or puts them in the rows' place. blockIdx.x counts through
// the pictured rows, and a thread takes four values.
KERNEL add_features(float* hidden, int width, const float* features, i64 stride, int adds,
                    const Step* step) {
  let_next_kernel_start();
  wait_for_inputs();
  int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (blockIdx.x >= step->num_pictured || column >= width) return;
  float4 value = *(const float4*)(features + blockIdx.x * stride + column);
  float4& row = *(float4*)(hidden + (i64)step->pictured[blockIdx.x] * width + column);
  row = adds ? row + value : value;
}

// cap * tanh(x / cap), in place. A thread per four values; rows are padded to more than that.
KERNEL soft_cap(float* x, i64 stride, int width, float cap) {
  let_next_kernel_start();
  wait_for_inputs();
  int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= width) return;
  float4& v = *(float4*)(x + blockIdx.x * stride + column);
  v = make_float4(tanhf(v.x / cap), tanhf(v.y / cap), tanhf(v.z / cap), tanhf(v.w / cap)) * cap;
}

// The norm of each `size` values, which have gains of their own. A block per row and group.
KERNEL group_norm(Operand out, Floats x, const float4* gain, int size, float epsilon) {
  let_next_kernel_start();
  wait_for_inputs();
  int row = blockIdx.x, first = blockIdx.y * size + 4 * threadIdx.x, end = (blockIdx.y + 1) * size;
  float squares = 0;
  for (int column = first; column < end; column += 4 * blockDim.x) {
    float4 value = x.four_at<1>(row, column);
    squares += dot(value, value);
  }
  float scale = rsqrtf(block_reduce(squares, Sum(), 0.f) / size + epsilon);
  for (int column = first; column < end; column += 4 * blockDim.x)
    out.set_four(row, column, x.four_at<1>(row, column) * scale * gain[column / 4]);
}

// The norm of each head of up to 128 values, times silu(gate). A warp per head.
KERNEL gated_norm(Operand out, Floats x, Floats gate, const float* gain, int width, int head_size,
                  float epsilon) {
  let_next_kernel_start();
  wait_for_inputs();
  int row = blockIdx.x, head = blockIdx.y * (blockDim.x / 32) + warp_id();
  int column = head * head_size + 4 * lane_id();
  bool active = 4 * lane_id() < head_size && column < width;
  float4 value = {}, factor = {};
  if (active) {
    value = x.four_at(row, column);
    factor = ((const float4*)gain)[lane_id()] * silu(gate.four_at(row, column));
  }
  float scale = rsqrtf(warp_reduce(dot(value, value), Sum()) / head_size + epsilon);
  if (active) out.set_four(row, column, value * scale * factor);
}
