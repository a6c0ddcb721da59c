#ifndef RUNTIME_BENCHMARK_BENCH_H
#define RUNTIME_BENCHMARK_BENCH_H

/* Times a model on made-up inputs. A decoder computes logits for its last position only, as in generation. */

#include "runtime/inputs/roles.h"
#include "runtime/session.h"

/* A size of 0 takes the model's fixed one or a default. */
typedef struct {
    int64_t batch;
    int64_t shortest, longest; /* new tokens in a row. The first row is the longest, and the others are drawn evenly */
    const int64_t *lengths;    /* or NULL: exactly these, one for each row, in place of the range */
    int64_t context;           /* tokens already in the cache. With one, the length defaults to 1 */
    bool stream;               /* each run has a new batch, with all its lengths drawn, padded to its longest row */
    int64_t runs;              /* 0 for as many as take about a second, or 200 in a stream */
    uint64_t seed;
} BenchOptions;

typedef struct {
    int64_t batch, shortest, longest, context, runs; /* as they were run */
    double tokens;                                   /* real new tokens in a run; the mean in a stream */
    double median_seconds, least_seconds;            /* with a wait after each run */
    double queued_seconds;                           /* for each run when they follow back to back, with one wait */
    double tokens_per_second;                        /* by the median; in a stream, by the time back to back */
} BenchResult;

/* Call it under arena_guard. It frees what it takes from `arena`. */
Status bench_run(Session *session, const Roles *roles, const BenchOptions *options, Arena *arena, BenchResult *result,
                 Error *err);

#endif
