// The thread pool, and the loop that runs a recorded list of calls.
//
// The caller of `parallel` leads: it posts a job, takes tasks like any helper, and waits only for
// tasks that were taken. No barrier needs every thread, so a helper that the system has set aside
// delays nobody unless it holds a task. A thread with nothing to do spins, then yields its core to
// whoever wants it, then sleeps.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "step.h"

#define SPIN_NS 5000
#define YIELD_NS 500000 // outlasts the pause between two steps of a busy stage

// A number that only grows, so that a stale reading of it can never become true again.
typedef struct {
    _Alignas(64) atomic_long value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t grew;
} Counter;

struct Pool {
    Counter posted, finished; // tasks, over the pool's life
    _Alignas(64) atomic_long taken;
    atomic_long grain;
    // The job. It stands still while any of its tasks is unfinished.
    Task *task;
    const Step *step;
    const void *args;
    long first;

    atomic_bool closing;
    atomic_int started;
    int threads;
    pthread_t *helpers;
};

static long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void spin(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void advance(Counter *counter, long by) {
    counter->value += by;
    if (!counter->sleepers) return;
    pthread_mutex_lock(&counter->lock);
    pthread_mutex_unlock(&counter->lock);
    pthread_cond_broadcast(&counter->grew);
}

static void await(Counter *counter, long target) {
    if (counter->value >= target) return;
    for (long start = now_ns(), waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        if (waited < SPIN_NS)
            spin();
        else
            sched_yield();
        if (counter->value >= target) return;
    }
    pthread_mutex_lock(&counter->lock);
    counter->sleepers++;
    while (counter->value < target) pthread_cond_wait(&counter->grew, &counter->lock);
    counter->sleepers--;
    pthread_mutex_unlock(&counter->lock);
}

// Runs tasks until all below `end` are taken. Shares start long, so that a thread streams through
// adjacent weights, and shrink, so that the threads finish together.
static void take_tasks(Pool *pool, long end, int thread) {
    long next = pool->taken;
    while (next < end) {
        long left = end - next;
        long share = smaller(left, larger(pool->grain, left / (2 * pool->threads)));
        if (!atomic_compare_exchange_weak(&pool->taken, &next, next + share)) continue;
        Task *task = pool->task;
        const Step *step = pool->step;
        const void *args = pool->args;
        long first = next - pool->first;
        for (long i = first; i < first + share; i++) task(step, args, i, thread);
        advance(&pool->finished, share);
        next = pool->taken;
    }
}

static void *help(void *argument) {
    Pool *pool = argument;
    int thread = ++pool->started;
    for (long seen = 0;;) {
        await(&pool->posted, seen + 1);
        seen = pool->posted.value;
        if (pool->closing) return NULL;
        take_tasks(pool, seen, thread);
    }
}

static void parallel(const Step *step, Task *task, const void *args, long count, long grain) {
    Pool *pool = step->pool;
    if (count <= grain) {
        for (long i = 0; i < count; i++) task(step, args, i, 0);
        return;
    }
    long first = pool->posted.value;
    pool->task = task, pool->step = step, pool->args = args, pool->first = first;
    atomic_store_explicit(&pool->grain, grain, memory_order_relaxed);
    advance(&pool->posted, count);
    take_tasks(pool, first + count, 0);
    await(&pool->finished, first + count);
}

EXPORT void pool_close(Pool *pool) {
    pool->closing = true;
    advance(&pool->posted, 1);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->helpers[i], NULL);
    free(pool->helpers);
    free(pool);
}

// `threads` counts the caller. Returns NULL if the system refuses a thread.
EXPORT Pool *pool_open(int threads) {
    Pool *pool = aligned_alloc(_Alignof(Pool), sizeof(Pool));
    *pool = (Pool){
        .posted = {.lock = PTHREAD_MUTEX_INITIALIZER, .grew = PTHREAD_COND_INITIALIZER},
        .finished = {.lock = PTHREAD_MUTEX_INITIALIZER, .grew = PTHREAD_COND_INITIALIZER},
        .helpers = calloc(threads, sizeof(pthread_t)),
    };
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        if (pthread_create(&pool->helpers[pool->threads], NULL, help, pool)) {
            pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

typedef struct {
    void (*op)(const Step *step, const void *args);
    const void *args;
} Call;

EXPORT void run_calls(const Step *step, const Call *calls, long count) {
    for (long i = 0; i < count; i++) calls[i].op(step, calls[i].args);
}
