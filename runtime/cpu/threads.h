#ifndef RUNTIME_CPU_THREADS_H
#define RUNTIME_CPU_THREADS_H

#include "graph/arena.h"

#include <stdint.h>

/* Threads that share out numbered tasks. The caller is one of them. */
typedef struct ThreadPool ThreadPool;

/* `worker` is below thread_pool_size, and tells apart the tasks that run at once. A task must not use an arena. */
typedef void Task(const void *context, int64_t index, int worker);

/* 0 threads means one for each core that the process may use. */
ThreadPool *thread_pool_create(Arena *arena, int threads);
int thread_pool_size(const ThreadPool *pool);
/* Returns when all tasks are done. `work` estimates their total in cycles: too little is not worth sharing. */
void thread_pool_run(ThreadPool *pool, int64_t count, double work, Task *task, const void *context);

#endif
