// Prints the GB/s at which some threads read memory: the limit on one stream's decode.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define BYTES (1L << 30)
#define ROUNDS 30

typedef struct {
    pthread_t thread;
    const uint64_t *words;
    long count;
    uint64_t sum;
} Share;

static void *read_share(void *argument) {
    Share *share = argument;
    uint64_t sum = 0;
    for (long i = 0; i < share->count; i += 8) {
        __builtin_prefetch(share->words + i + 1024);
        sum += share->words[i]; // one word brings in its whole cache line
    }
    share->sum = sum;
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    int threads = argc > 1 ? atoi(argv[1]) : 1;
    uint64_t *words = aligned_alloc(2 << 20, BYTES);
    madvise(words, BYTES, MADV_HUGEPAGE);
    memset(words, 1, BYTES);
    double best = 0;
    for (int round = 0; round < ROUNDS; round++) {
        Share shares[threads];
        long count = BYTES / 64 / threads * 8;
        double start = now();
        for (int i = 0; i < threads; i++) {
            shares[i] = (Share){.words = words + i * count, .count = count};
            pthread_create(&shares[i].thread, NULL, read_share, &shares[i]);
        }
        for (int i = 0; i < threads; i++) pthread_join(shares[i].thread, NULL);
        double rate = BYTES / (now() - start) / 1e9;
        if (rate > best) best = rate;
    }
    printf("%.1f\n", best);
}
