// Attention without a mask. A task is one head of a tile of queries, and a lane is a query. So the
// softmax never crosses lanes, and keys and values are read as they lie, whatever the head's size.
// Both products are bound by FMA throughput.
#include "stack.h"

#define TILE_QUERIES 128 // these two as `stacks.py` has them
#define MOST_HEAD_SIZE 128
#define KEYS_AT_ONCE 96

typedef struct {
    _Alignas(64) float queries[2][MOST_HEAD_SIZE][TILE];
    float sums[2][MOST_HEAD_SIZE][TILE];
    Floats largest[PAIR_VECTORS], total[PAIR_VECTORS];
} QueryPair;

typedef struct {
    QueryPair pairs[TILE_QUERIES / PAIR];
    float scores[2][KEYS_AT_ONCE][TILE];
    // Copies, since one head's rows would crowd a few sets of the cache.
    float keys[KEYS_AT_ONCE * MOST_HEAD_SIZE], values[KEYS_AT_ONCE * MOST_HEAD_SIZE];
} AttendScratch;

EXPORT const long stack_scratch_bytes =
    sizeof(AttendScratch) > sizeof(ProductScratch) ? sizeof(AttendScratch) : sizeof(ProductScratch);

typedef struct {
    const StackJob *job;
    Tensor out, qkv;
    long heads;
    Scratch scratch;
} StackAttend;

// Turns scores into weights, and brings the sums so far to their scale.
INLINE void weigh_keys(QueryPair *own, Pair scores, long keys, long size) {
    Floats top[PAIR_VECTORS];
    memcpy(top, own->largest, sizeof top);
    for (long k = 0; k < keys; k++) {
        UNROLL
        for (int v = 0; v < PAIR_VECTORS; v++) top[v] = maximum(top[v], *vector_at(scores, k, v));
    }
    for (int v = 0; v < PAIR_VECTORS; v++) {
        Floats shrink = exp_negative(own->largest[v] - top[v]), total = own->total[v] * shrink;
        for (long k = 0; k < keys; k++) {
            Floats *score = vector_at(scores, k, v);
            total += *score = exp_negative(*score - top[v]);
        }
        own->largest[v] = top[v], own->total[v] = total;
        for (long i = 0; i < size; i++)
            *vector_at((Pair){own->sums[0][0], MOST_HEAD_SIZE * TILE}, i, v) *= shrink;
    }
}

static void attend_keys(AttendScratch *s, QueryPair *own, long keys, long size) {
    Pair queries = {own->queries[0][0], MOST_HEAD_SIZE * TILE};
    Pair scores = {s->scores[0][0], KEYS_AT_ONCE * TILE};
    Pair sums = {own->sums[0][0], MOST_HEAD_SIZE * TILE};
    multiply_pair(scores, (Factors){s->keys, size, 1}, queries, keys, size, false);
    weigh_keys(own, scores, keys, size);
    multiply_pair(sums, (Factors){s->values, 1, size}, scores, size, keys, true);
}

// Lanes past the last query repeat it.
static void take_queries(QueryPair *own, const float *first, long stride, long count, long size) {
    float scale = 1 / sqrtf(size);
    for (long q = 0; q < PAIR; q++) {
        const float *query = first + smaller(q, count - 1) * stride;
        for (long i = 0; i < size; i++) own->queries[q / TILE][i][q % TILE] = query[i] * scale;
    }
    for (int h = 0; h < 2; h++) memset(own->sums[h], 0, size * sizeof own->sums[h][0]);
    for (int v = 0; v < PAIR_VECTORS; v++)
        own->largest[v] = splat(-INFINITY), own->total[v] = splat(0);
}

static void stack_attend_task(const Step *step, const void *args, long index, int thread) {
    const StackAttend *a = args;
    const int32_t *tile = a->job->tiles[index % a->job->num_tiles];
    long width = a->out.width, size = width / a->heads, column = index / a->job->num_tiles * size;
    long first = tile[0], end = tile[2], count = smaller(TILE_QUERIES, end - first);
    AttendScratch *s = scratch_of(a->scratch, thread);
    for (long q = 0; q < count; q += PAIR)
        take_queries(&s->pairs[q / PAIR], row_of(&a->qkv, first + q) + column, a->qkv.width,
                     count - q, size);
    for (long key = tile[1]; key < end; key += KEYS_AT_ONCE) {
        long keys = smaller(KEYS_AT_ONCE, end - key);
        for (long k = 0; k < keys; k++) {
            const float *row = row_of(&a->qkv, key + k) + column;
            memcpy(s->keys + k * size, row + width, size * sizeof(float));
            memcpy(s->values + k * size, row + 2 * width, size * sizeof(float));
        }
        for (long q = 0; q < count; q += PAIR) attend_keys(s, &s->pairs[q / PAIR], keys, size);
    }
    for (long q = 0; q < count; q++) {
        const QueryPair *own = &s->pairs[q / PAIR];
        float share = 1 / own->total[q % PAIR / LANES][q % LANES];
        float *to = row_of(&a->out, first + q) + column;
        for (long i = 0; i < size; i++) to[i] = own->sums[q % PAIR / TILE][i][q % TILE] * share;
    }
}

EXPORT void op_stack_attend(const Step *step, const void *args) {
    const StackAttend *a = args;
    run_slice(step, a->job, stack_attend_task, a, a->heads * a->job->num_tiles);
}
