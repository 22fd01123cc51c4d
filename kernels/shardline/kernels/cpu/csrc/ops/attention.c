// Paged causal attention with a running softmax.
//
// A task takes up to QUERIES queries that share a key head: some heads of some adjacent rows. It
// walks the cache a SPAN of tokens at a time, widening each to floats once for all its queries.
// Keys are transposed on the way, so that a lane is a token and scores need no sums across lanes.
// Spans start at fixed positions, so a query's result does not depend on the rest of the batch.
#include "cache.h"

#define QUERIES 64
#define SPAN 64
#define STRIP 64 // values of a head that are widened at once: 16 KB for a span, which stays in L1

EXPORT const long attention_queries = QUERIES;

typedef struct {
    int32_t row, count;
} Run;

typedef struct {
    Tensor out, q;
    Tensor gate;        // optional
    const float *sinks; // optional
    Pages pages;
    double scale;
    long threads;
    Run *runs;       // room for one for each row
    Scratch scratch; // QUERIES keys and values as floats, each padded to a multiple of 16
} Attend;

typedef struct {
    const Attend *args;
    long runs;
    long group;         // query heads for each key head
    long heads, splits; // a group is cut into `splits` tasks of `heads` heads
} Division;

// A task's progress. Query i is head i % heads of row i / heads.
typedef struct {
    long queries, heads, first_position;
    long window;         // the whole context, if there is none
    const Place *places; // of its rows, if the step has any
    Panel q, mixed;
    float tops[QUERIES];
    Floats totals[QUERIES];
    _Alignas(64) float scores[QUERIES][SPAN];
} Softmax;

// The keys or the values of a span.
typedef struct {
    const uint8_t *pages[2 * SPAN / PAGE_TOKENS]; // its own, then the next span's
    long row_bytes, tokens;
} Span;

// Pages are scattered, so the processor cannot guess the next: each load asks for the same bytes
// of the next span. That spreads the requests evenly, which is twice as fast as making them at
// once.
INLINE Floats load_ahead(const Span *span, long page, long token, unsigned long i, int bits) {
    long row = token * span->row_bytes;
    __builtin_prefetch(span->pages[page + SPAN / PAGE_TOKENS] + row +
                       (bits < 16 ? i * CACHE_BLOCK_BYTES(bits) / BLOCK : 2 * i));
    return load_cached(span->pages[page] + row, i, bits);
}

// Spare lanes read stale keys from the last page, whose scores are then masked.
INLINE void widen_keys(float *to, Span keys, long first, long count, int bits) {
    for (long t = 0; t < keys.tokens; t += LANES) {
        for (long i = 0; i < count; i += LANES) {
            Floats square[LANES];
            UNROLL
            for (int j = 0; j < LANES; j++)
                square[j] = load_ahead(&keys, t / PAGE_TOKENS, t % PAGE_TOKENS + j, first + i, bits);
            transpose(square);
            UNROLL
            for (int j = 0; j < LANES; j++) store(to + (i + j) * SPAN + t, square[j]);
        }
    }
}

INLINE void widen_values(float *to, Span values, long first, long count, int bits) {
    for (long t = 0; t < values.tokens; t++) {
        UNROLL
        for (long i = 0; i < STRIP; i += LANES)
            if (i < count)
                store(to + t * STRIP + i,
                      load_ahead(&values, t / PAGE_TOKENS, t % PAGE_TOKENS, first + i, bits));
    }
}

#define WITH_CONSTANT_BITS(bits, widen, ...)                                                       \
    (bits == 16  ? widen(__VA_ARGS__, 16)                                                          \
     : bits == 8 ? widen(__VA_ARGS__, 8)                                                           \
                 : widen(__VA_ARGS__, 4))

static void score(Softmax *s, const Pages *pages, Span keys) {
    _Alignas(64) float strip[STRIP * SPAN];
    memset(s->scores, 0, s->queries * sizeof s->scores[0]);
    for (long i = 0; i < pages->key_width; i += STRIP) {
        long count = smaller(STRIP, pages->key_width - i);
        WITH_CONSTANT_BITS(pages->key_bits, widen_keys, strip, keys, i, count);
        add_product((Panel){s->scores[0], SPAN}, panel_at(s->q, 0, i), (Panel){strip, SPAN},
                    s->queries, round_up(keys.tokens, LANES), count);
    }
}

// Turns scores into weights relative to the top score so far, and rescales the past to match.
static void weigh(Softmax *s, long start, long tokens) {
    for (long i = 0; i < s->queries; i++) {
        int32_t visible = s->first_position + i / s->heads + 1 - start;
        float *scores = s->scores[i];
        int32_t too_old = larger(visible - s->window, 0);
        if (s->places) visible = s->places[i / s->heads].sight - start;
        Floats tops = splat(s->tops[i]);
        for (int t = 0; t < tokens; t += LANES) {
            Ints keys = lane_numbers() + t, seen = (keys < visible) & (keys >= too_old);
            Floats x = choose(seen, load(scores + t), splat(-INFINITY));
            store(scores + t, x);
            tops = maximum(tops, x);
        }
        float top = max_lanes(tops);
        if (top > s->tops[i]) {
            float fade = exp_negative(splat(s->tops[i] - top))[0],
                  *mixed = panel_at(s->mixed, i, 0).values;
            copy_scaled(mixed, mixed, fade, s->mixed.stride);
            s->totals[i] *= fade;
            s->tops[i] = top;
        }
        Floats total = s->totals[i];
        for (int t = 0; t < tokens; t += LANES) {
            Floats weights = exp_negative(load(scores + t) - top);
            store(scores + t, weights);
            total += weights;
        }
        s->totals[i] = total;
    }
}

static void mix(Softmax *s, const Pages *pages, Span values) {
    _Alignas(64) float strip[SPAN * STRIP];
    for (long i = 0; i < s->mixed.stride; i += STRIP) {
        long count = smaller(STRIP, s->mixed.stride - i);
        WITH_CONSTANT_BITS(pages->value_bits, widen_values, strip, values, i, count);
        add_product(panel_at(s->mixed, 0, i), (Panel){s->scores[0], SPAN}, (Panel){strip, STRIP},
                    s->queries, count, values.tokens);
    }
}

static void walk_cache(const Step *step, Softmax *s, const Pages *pages, const Sequence *sequence,
                       long head, long length) {
    long oldest = larger(s->first_position + 1 - s->window, 0);
    for (long start = oldest / SPAN * SPAN; start < length; start += SPAN) {
        long tokens = smaller(SPAN, length - start);
        Span keys = {.row_bytes = pages->key_bytes, .tokens = tokens};
        Span values = {.row_bytes = pages->value_bytes ? pages->value_bytes : pages->key_bytes,
                       .tokens = tokens};
        for (long i = 0; i < 2 * SPAN / PAGE_TOKENS; i++) {
            // Pages that no query sees may hold anything, so one that is seen stands in for them.
            long position = smaller(larger(start + i * PAGE_TOKENS, oldest), length - 1);
            position -= position % PAGE_TOKENS;
            keys.pages[i] = cached_row(step, pages, sequence, head, position, false);
            values.pages[i] = cached_row(step, pages, sequence, head, position, true);
        }
        score(s, pages, keys);
        weigh(s, start, tokens);
        mix(s, pages, values);
    }
}

static void attend_task(const Step *step, const void *args, long index, int thread) {
    const Division *d = args;
    const Attend *a = d->args;
    Run run = a->runs[index % d->runs];
    long key_head = index / d->runs / d->splits, skipped = index / d->runs % d->splits * d->heads;
    long first_head = key_head * d->group + skipped;
    long key_width = a->pages.key_width, width = a->pages.value_width;
    const Sequence *sequence = sequence_of(step, run.row);

    Softmax s;
    s.heads = smaller(d->heads, d->group - skipped);
    s.queries = s.heads * run.count;
    s.first_position = position_of(sequence, run.row);
    s.window = a->pages.window ? a->pages.window : INT32_MAX;
    s.places = step->places ? step->places + run.row : NULL;
    s.mixed = (Panel){scratch_of(a->scratch, thread), round_up(width, LANES)};
    s.q = (Panel){s.mixed.values + s.queries * s.mixed.stride, key_width};
    memset(s.mixed.values, 0, s.queries * s.mixed.stride * sizeof(float));
    for (long i = 0; i < s.queries; i++) {
        const float *q =
            row_of(&a->q, run.row + i / s.heads) + (first_head + i % s.heads) * key_width;
        copy_scaled(panel_at(s.q, i, 0).values, q, (float)a->scale, key_width);
        s.tops[i] = a->sinks ? a->sinks[first_head + i % s.heads] : -1e30f;
        s.totals[i] = splat(a->sinks ? 1.0f / LANES : 0);
    }

    long length = s.places ? s.places[run.count - 1].sight : s.first_position + run.count;
    walk_cache(step, &s, &a->pages, sequence, key_head, length);

    for (long i = 0; i < s.queries; i++) {
        long at = (run.row + i / s.heads) * a->out.width + (first_head + i % s.heads) * width;
        float factor = 1 / sum_lanes(s.totals[i]);
        for (long j = 0; j < width; j += LANES) {
            Floats y = load(panel_at(s.mixed, i, j).values) * factor;
            if (a->gate.values) y *= sigmoid(load_some(a->gate.values + at + j, width - j));
            store_some(a->out.values + at + j, y, width - j);
        }
    }
}

EXPORT void op_attend(const Step *step, const void *args) {
    const Attend *a = args;
    Division d = {.args = a, .group = a->q.width / a->pages.key_width / a->pages.heads};
    long rows = larger(1, QUERIES / d.group);
    for (const Sequence *s = step->sequences; s < step->sequences + step->num_sequences; s++)
        for (long i = 0; i < s->count; i += rows)
            a->runs[d.runs++] = (Run){s->row + i, smaller(rows, s->count - i)};
    // Cutting a group repeats the widening, so it is done only to give every thread a task.
    long whole = d.runs * a->pages.heads;
    d.heads = smaller(QUERIES, divide_up(d.group, divide_up(a->threads, whole)));
    d.splits = divide_up(d.group, d.heads);
    parallel(step, attend_task, &d, whole * d.splits, 1);
}
