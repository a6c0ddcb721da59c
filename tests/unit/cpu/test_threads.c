#include "runtime/cpu/threads.h"
#include "tests/unit/suite.h"

#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

const char suite_name[] = "cpu threads";

enum { THREADS = 4, TASKS = 50, JOBS = 500 };

typedef struct {
    int runs[TASKS];
    atomic_int inside[THREADS], clashes;
} Tally;

static void count_run(const void *context, int64_t index, int worker)
{
    Tally *tally = (Tally *)context;
    tally->clashes += tally->inside[worker]++;
    tally->runs[index]++;
    tally->inside[worker]--;
}

START_TEST(each_task_runs_once_and_no_two_share_a_worker)
{
    Arena *arena = arena_create();
    ThreadPool *pool = thread_pool_create(arena, THREADS);
    Tally tally = {0};
    for (int job = 0; job < JOBS; job++)
        thread_pool_run(pool, TASKS, INFINITY, count_run, &tally);
    for (int task = 0; task < TASKS; task++)
        ck_assert_int_eq(tally.runs[task], JOBS);
    ck_assert_int_eq(tally.clashes, 0);
    arena_destroy(arena);
}

static void meet(const void *context, int64_t index, int worker)
{
    atomic_int *arrived = (atomic_int *)context;
    (void)index, (void)worker;
    for (++*arrived; *arrived < THREADS;)
        sched_yield();
}

/* It would time out otherwise. */
START_TEST(all_threads_work_at_once)
{
    Arena *arena = arena_create();
    atomic_int arrived = 0;
    thread_pool_run(thread_pool_create(arena, THREADS), THREADS, INFINITY, meet, &arrived);
    ck_assert_int_eq(arrived, THREADS);
    arena_destroy(arena);
}

START_TEST(a_forked_child_closes_or_uses_the_pool)
{
    Arena *arena = arena_create();
    ThreadPool *pool = thread_pool_create(arena, THREADS);
    atomic_int arrived = 0;
    thread_pool_run(pool, THREADS, INFINITY, meet, &arrived);
    arrived = 0;
    pid_t child = fork();
    if (child == 0) {
        enum { PATIENCE_SECONDS = 60 };
        signal(SIGALRM, SIG_DFL);
        alarm(PATIENCE_SECONDS);
        if (_i)
            thread_pool_run(pool, THREADS, INFINITY, meet, &arrived);
        arena_destroy(arena);
        _exit(0);
    }
    int status = -1;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert_int_eq(status, 0);
    arena_destroy(arena);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, each_task_runs_once_and_no_two_share_a_worker);
    tcase_add_test(tests, all_threads_work_at_once);
    tcase_add_loop_test(tests, a_forked_child_closes_or_uses_the_pool, 0, 2);
}
