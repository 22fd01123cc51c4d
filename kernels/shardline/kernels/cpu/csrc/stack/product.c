// A stack's products, which have many rows. A task is up to HEIGHT rows by BREADTH columns, whose
// sums stay in L2. A part of the weights stays in L1, and all the rows stream past it.
#include "stack.h"

#define HEIGHT 132
#define BREADTH 384

#if defined(ISA_avx2) || defined(ISA_avx512)
#include "shorts.h"
#else
#include "floats.h"
#endif

enum { CURVE_NONE, CURVE_GELU_TANH, CURVE_GELU_ERF, CURVE_TANH };

typedef struct {
    _Alignas(64) float sums[BREADTH / TILE][HEIGHT][TILE];
    Stretch stretch;
} ProductScratch;

typedef struct {
    const StackJob *job;
    Tensor out, x;
    long column; // of `out`, where the product begins
    StackMatrix matrix;
    const float *bias;
    long curve, adds;
    Scratch scratch;
} StackProduct;

// Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
INLINE Floats gelu_erf(Floats x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    Floats z = magnitude(x) * 0.70710678f, t = 1 / multiply_add(z, splat(0.3275911f), splat(1));
    Floats series = splat(1.061405429f);
    UNROLL
    for (int i = 0; i < 5; i++) series = multiply_add(series, t, splat(terms[i]));
    Floats tail = 0.5f * series * exp_negative(-z * z);
    return x * choose(x < 0.0f, tail, 1 - tail);
}

INLINE Floats bend(int curve, Floats x) {
    if (curve == CURVE_GELU_TANH) return activate(ACTIVATION_GELU, x, splat(1));
    if (curve == CURVE_GELU_ERF) return gelu_erf(x);
    return curve == CURVE_TANH ? 2 * sigmoid(2 * x) - 1 : x;
}

typedef struct {
    long first, count; // rows
    long pair, pairs;
} Area;

static void sum_area(ProductScratch *s, const StackProduct *a, Area area) {
    const StackMatrix *m = &a->matrix;
    for (long t = 0; t < 2 * area.pairs; t++)
        memset(s->sums[t], 0, area.count * sizeof s->sums[t][0]);
    for (long k = 0; k < m->width; k += DEPTH_AT_ONCE) {
        long depth = depth_from(m, k);
        for (long i = 0; i < area.count; i++) {
            const float *x = row_of(&a->x, area.first + i) + k;
            for (long j = 0; j < depth; j += 16) __builtin_prefetch(x + 3 * a->x.width + j);
            take_row(&s->stretch, i, x, depth);
        }
        for (long p = 0; p < area.pairs; p++)
            add_part((Pair){s->sums[2 * p][0], HEIGHT * TILE}, &s->stretch,
                     part_of(m, area.pair + p, k), area.count, depth);
    }
}

INLINE void write_area(const ProductScratch *s, const StackProduct *a, Area area, int curve) {
    long first = area.pair * PAIR, columns = smaller(area.pairs * PAIR, a->matrix.rows - first);
    const float *bias = a->bias + first;
    for (long i = 0; i < area.count; i++) {
        float *to = row_of(&a->out, area.first + i) + a->column + first;
        for (long j = 0; j < columns; j += LANES) {
            long left = columns - j;
            Floats y = load(&s->sums[j / TILE][i][j % TILE]) + load_some(bias + j, left);
            if (curve == CURVE_NONE && a->adds) y += load_some(to + j, left);
            store_some(to + j, bend(curve, y), left);
        }
    }
}

typedef struct {
    const StackProduct *product;
    long height, pairs, across; // of a task's area, and how many of them lie side by side
} Areas;

static void product_task(const Step *step, const void *args, long index, int thread) {
    const Areas *all = args;
    const StackProduct *a = all->product;
    long first = index / all->across * all->height, pair = index % all->across * all->pairs;
    Area area = {first, smaller(all->height, job_rows(a->job, &a->x) - first), pair,
                 smaller(all->pairs, divide_up(a->matrix.rows, PAIR) - pair)};
    ProductScratch *s = scratch_of(a->scratch, thread);
    sum_area(s, a, area);
    if (a->curve == CURVE_NONE) write_area(s, a, area, CURVE_NONE);
    if (a->curve == CURVE_GELU_TANH) write_area(s, a, area, CURVE_GELU_TANH);
    if (a->curve == CURVE_GELU_ERF) write_area(s, a, area, CURVE_GELU_ERF);
    if (a->curve == CURVE_TANH) write_area(s, a, area, CURVE_TANH);
}

// Areas are of even height, and narrow where the threads would have too few. Neither changes a sum.
EXPORT void op_stack_product(const Step *step, const void *args) {
    const StackProduct *a = args;
    long rows = job_rows(a->job, &a->x), pairs = divide_up(a->matrix.rows, PAIR);
    long height = round_up(divide_up(rows, divide_up(rows, HEIGHT)), 2 * BAND_ROWS);
    long down = divide_up(rows, height);
    // Each area rounds its rows anew, which counts where they are so few.
    long wanted = (rows <= 32 ? 2 : 4) * step->team->threads * a->job->slices;
    long each = divide_up(pairs, larger(divide_up(pairs, BREADTH / PAIR), wanted / down));
    Areas areas = {a, height, each, divide_up(pairs, each)};
    run_slice(step, a->job, product_task, &areas, down * areas.across);
}
