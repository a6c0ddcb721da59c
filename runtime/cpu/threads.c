#include "runtime/cpu/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <unistd.h>

enum {
    LEAST_SHARED_WORK = 20000,
    /* The next node's job usually comes within microseconds, and waking a sleeper takes tens of them. */
    YIELDS_BEFORE_SLEEP = 500,
    STACK_BYTES = 1 << 20,
};

typedef struct {
    Task *task;
    const void *context;
    int64_t count;
    atomic_int_fast64_t next;
    atomic_int helpers; /* workers that have joined and not yet left */
} Job;

typedef struct {
    ThreadPool *pool;
    pthread_t thread;
    int index;
} Worker;

struct ThreadPool {
    int size, started;
    pid_t process; /* that tried to start the workers; 0 before that */
    Worker *workers;
    pthread_mutex_t lock;
    pthread_cond_t announced;
    atomic_uint announcements;
    Job *job; /* open to helpers, or NULL */
    bool closing;
};

static void work_on(Job *job, int worker)
{
    for (int64_t index; (index = atomic_fetch_add(&job->next, 1)) < job->count;)
        job->task(job->context, index, worker);
}

static void *serve(void *argument)
{
    const Worker *worker = argument;
    ThreadPool *pool = worker->pool;
    for (unsigned seen = 0;;) {
        for (int i = 0; i < YIELDS_BEFORE_SLEEP && pool->announcements == seen; i++)
            sched_yield();
        pthread_mutex_lock(&pool->lock);
        while (pool->announcements == seen)
            pthread_cond_wait(&pool->announced, &pool->lock);
        seen = pool->announcements;
        bool closing = pool->closing;
        Job *job = pool->job;
        if (job)
            job->helpers++;
        pthread_mutex_unlock(&pool->lock);
        if (closing)
            return NULL;
        if (job) {
            work_on(job, worker->index);
            job->helpers--;
        }
    }
}

/* If the system refuses a thread, the others do its share. Signals stay with the host program's threads. */
static void start_workers(ThreadPool *pool)
{
    /* A forked child has none of its parent's workers, and one of them may have held the lock. */
    *pool = (ThreadPool){.size = pool->size, .process = getpid(), .workers = pool->workers};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->announced, NULL);
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; pool->started < pool->size - 1; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
        *worker = (Worker){.pool = pool, .index = pool->started + 1};
        if (pthread_create(&worker->thread, &attributes, serve, worker) != 0)
            break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

/* NULL tells the workers to end. */
static void announce(ThreadPool *pool, Job *job)
{
    pthread_mutex_lock(&pool->lock);
    pool->job = job;
    pool->closing = !job;
    pool->announcements++;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->announced);
}

static void close_pool(void *resource)
{
    ThreadPool *pool = resource;
    if (pool->process != getpid())
        return;
    announce(pool, NULL);
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->announced);
    pthread_mutex_destroy(&pool->lock);
}

static int usable_cores(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

ThreadPool *thread_pool_create(Arena *arena, int threads)
{
    ThreadPool *pool = NEW(arena, ThreadPool);
    pool->size = threads > 0 ? threads : usable_cores();
    pool->workers = NEW_ARRAY(arena, Worker, (size_t)pool->size);
    arena_defer(arena, close_pool, pool);
    return pool;
}

int thread_pool_size(const ThreadPool *pool)
{
    return pool->size;
}

void thread_pool_run(ThreadPool *pool, int64_t count, double work, Task *task, const void *context)
{
    Job job = {task, context, count};
    if (count < 2 || pool->size < 2 || work < LEAST_SHARED_WORK) {
        work_on(&job, 0);
        return;
    }
    if (pool->process != getpid())
        start_workers(pool);
    announce(pool, &job);
    work_on(&job, 0);
    /* A worker that has not joined by now is not waited for. */
    pthread_mutex_lock(&pool->lock);
    pool->job = NULL;
    pthread_mutex_unlock(&pool->lock);
    while (job.helpers > 0)
        sched_yield();
}
