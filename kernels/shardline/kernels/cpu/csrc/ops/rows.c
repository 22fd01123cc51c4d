// Ops on single rows: RMS norms, and the rounding of activations for integer products.
#include "../step.h"

static void normalize(float *to, const float *x, const Norm *norm) {
    long size = norm->size;
    float factor = 1 / sqrtf(sum_squares(x, size) / size + (float)norm->epsilon);
    for (long i = 0; i < size; i += LANES) {
        long left = size - i;
        store_some(to + i, load_some(x + i, left) * factor * load_some(norm->gain + i, left), left);
    }
}

typedef struct {
    Tensor out, x;
    Norm norm;   // of each `size` values of a row
    Tensor gate; // optional: multiplies the result by its silu
} Normalize;

static void norm_task(const Step *step, const void *args, long row, int thread) {
    const Normalize *a = args;
    long width = a->x.width,
         source = a->out.per_output > a->x.per_output ? step->outputs[row].row : row;
    float *to = row_of(&a->out, row);
    for (long i = 0; i < width; i += a->norm.size)
        normalize(to + i, row_of(&a->x, source) + i, &a->norm);
    if (!a->gate.values) return;
    for (long i = 0; i < width; i += LANES) {
        Floats gate = silu(load_some(row_of(&a->gate, row) + i, width - i));
        store_some(to + i, load_some(to + i, width - i) * gate, width - i);
    }
}

EXPORT void op_norm(const Step *step, const void *args) {
    const Tensor *out = &((const Normalize *)args)->out;
    parallel(step, norm_task, args, rows_of(step, out), grain_for(out->width));
}

// Rounds 32 values to multiples of the scale that it returns, which is a NaN if any is not finite.
INLINE float round_block(int8_t *codes, Floats rounded[BLOCK / LANES], const float *x) {
    Floats top = {0};
    UNROLL
    for (int i = 0; i < BLOCK; i += LANES) top = maximum(top, magnitude(load(x + i)));
    float scale = max_lanes(top) / 127, inverse = scale > 1e-37f ? 1 / scale : 0;
    UNROLL
    for (int i = 0; i < BLOCK; i += LANES) {
        Floats shifted = multiply_add(load(x + i), splat(inverse), splat(ROUNDER));
        store_bytes(codes + i, (Ints)((Words)shifted - (Words)splat(ROUNDER)));
        rounded[i / LANES] = shifted - ROUNDER;
    }
    return scale;
}

static void quantize_block(Block *to, const float *x) {
    Floats rounded[BLOCK / LANES], halves[2] = {{0}};
    float scale = round_block(to->codes, rounded, x);
    UNROLL
    for (int i = 0; i < BLOCK; i += LANES) halves[i / 16] -= rounded[i / LANES];
    float low = sum_lanes(halves[0]), high = sum_lanes(halves[1]);
    if (isnan(low + high)) scale = NAN, low = high = 0;
    to->scale = scale;
    to->minus_sum = (int32_t)(low + high);
    to->minus_half_sums[0] = (int32_t)low;
    to->minus_half_sums[1] = (int32_t)high;
}

typedef struct {
    const Tensor *x;
    long rows;
} Quantize;

static void quantize_task(const Step *step, const void *args, long row, int thread) {
    const Quantize *a = args;
    for (long i = 0; i < a->x->width / BLOCK; i++)
        quantize_block(a->x->blocks + i * a->rows + row, row_of(a->x, row) + i * BLOCK);
}

static void quantize(const Step *step, const Tensor *x, long rows) {
    // Four rows' blocks fill whole cache lines.
    parallel(step, quantize_task, &(Quantize){x, rows}, rows, larger(4, grain_for(x->width)));
}

EXPORT void op_quantize(const Step *step, const void *args) {
    quantize(step, args, rows_of(step, args));
}
