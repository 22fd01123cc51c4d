// The thread team, and the loop that runs a recorded list of calls.
//
// The caller of `parallel` leads: it posts a job, takes tasks like any helper, and waits only for
// tasks that were taken. Each thread starts on its own share of adjacent tasks, which read memory
// as one stream, and then takes from the others' shares. No barrier needs every thread, so a helper
// that the system has set aside delays nobody unless it holds a task.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "step.h"

// A waiting thread spins until the first time, yields its core until the second, and then sleeps.
typedef struct {
    long spin_ns, yield_ns;
} Patience;

// A helper outlasts the pause between two steps of a busy stage, but gives way to the gateway.
static const Patience FOR_A_JOB = {5000, 500000};
// The leader never yields: it would lose a whole time slice, while a task takes microseconds.
static const Patience FOR_HELPERS = {100000, 100000};

// A number that only grows, so that a stale reading of it can never become true again.
typedef struct {
    _Alignas(64) atomic_long value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t grew;
} Counter;

typedef struct {
    _Alignas(64) atomic_long taken; // its share of the job is taken up to this task
    pthread_t helper;
} Member;

// Tasks are numbered over the team's life. The job is tasks `first` .. `posted` - 1.
struct Team {
    Counter posted, finished;
    _Alignas(64) atomic_long first, grain;
    // These stand still while any of the job's tasks is unfinished.
    Task *task;
    const Step *step;
    const void *args;

    atomic_bool closing;
    atomic_int started;
    int threads;
    Member members[];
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

static void await(Counter *counter, long target, Patience patience) {
    if (counter->value >= target) return;
    for (long start = now_ns(), waited = 0; waited < patience.yield_ns; waited = now_ns() - start) {
        if (waited < patience.spin_ns)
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

// Runs tasks from one member's share of a job until none is left, and returns how many.
static long take_share(Team *team, int owner, long first, long count, int thread) {
    long begin = first + divide_up(count * owner, team->threads), done = 0;
    long end = first + divide_up(count * (owner + 1), team->threads);
    atomic_long *taken = &team->members[owner].taken;
    for (long seen = *taken, next; (next = larger(seen, begin)) < end;) {
        long stop = smaller(end, next + team->grain);
        if (!atomic_compare_exchange_weak(taken, &seen, stop)) continue;
        for (long i = next; i < stop; i++) team->task(team->step, team->args, i - first, thread);
        done += stop - next;
        seen = stop;
    }
    return done;
}

// A late helper may come with the `end` of a job that is over. Then it finds nothing to take.
static void take_tasks(Team *team, long end, int thread) {
    long first = team->first;
    for (int i = 0; i < team->threads && team->finished.value < end; i++) {
        long done = take_share(team, (thread + i) % team->threads, first, end - first, thread);
        if (done) advance(&team->finished, done);
    }
}

static void *help(void *argument) {
    Team *team = argument;
    int thread = ++team->started;
    for (long seen = 0;;) {
        await(&team->posted, seen + 1, FOR_A_JOB);
        seen = team->posted.value;
        if (team->closing) return NULL;
        take_tasks(team, seen, thread);
    }
}

static void parallel(const Step *step, Task *task, const void *args, long count, long grain) {
    Team *team = step->team;
    if (count <= grain) {
        for (long i = 0; i < count; i++) task(step, args, i, 0);
        return;
    }
    long first = team->posted.value;
    team->task = task, team->step = step, team->args = args;
    atomic_store_explicit(&team->first, first, memory_order_release);
    atomic_store_explicit(&team->grain, grain, memory_order_relaxed);
    advance(&team->posted, count);
    take_tasks(team, first + count, 0);
    await(&team->finished, first + count, FOR_HELPERS);
}

EXPORT void team_close(Team *team) {
    team->closing = true;
    advance(&team->posted, 1);
    for (int i = 1; i < team->threads; i++) pthread_join(team->members[i].helper, NULL);
    free(team);
}

// `threads` counts the caller. Returns NULL if the system refuses a thread.
EXPORT Team *team_open(int threads) {
    Team *team = aligned_alloc(_Alignof(Team), sizeof(Team) + threads * sizeof(Member));
    *team = (Team){
        .posted = {.lock = PTHREAD_MUTEX_INITIALIZER, .grew = PTHREAD_COND_INITIALIZER},
        .finished = {.lock = PTHREAD_MUTEX_INITIALIZER, .grew = PTHREAD_COND_INITIALIZER},
    };
    memset(team->members, 0, threads * sizeof(Member));
    for (team->threads = 1; team->threads < threads; team->threads++) {
        if (pthread_create(&team->members[team->threads].helper, NULL, help, team)) {
            team_close(team);
            return NULL;
        }
    }
    return team;
}

typedef struct {
    void (*op)(const Step *step, const void *args);
    const void *args;
} Call;

EXPORT void run_calls(const Step *step, const Call *calls, long count) {
    for (long i = 0; i < count; i++) calls[i].op(step, calls[i].args);
}
