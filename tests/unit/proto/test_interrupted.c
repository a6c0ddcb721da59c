/*
 * Saves a model over an earlier one, and at each system call in turn kills the process, signals it, or lets the call
 * fail. The calls are caught by defining their functions here.
 */

#include "tests/unit/proto/workbench.h"

#include "proto/path.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

const char suite_name[] = "interrupted";

typedef enum { MISHAP_KILL, MISHAP_SIGNAL, MISHAP_DISK_FULL, MISHAP_COUNT } Mishap;
typedef enum { EARLIER = 1, LATER } Version;
typedef enum { SAVED, FAILED, NEVER_STRUCK } Ending;

/* Small data is copied on its way into place, and large data linked. */
enum { SMALL_WEIGHT = 1 << 10, LARGE_WEIGHT = 5 << 20 };

static const struct {
    int64_t elements;
    bool earlier_external, later_external;
    bool plain_file_system; /* without links, and so without nameless files */
} layouts[] = {
    {SMALL_WEIGHT, false, false}, {SMALL_WEIGHT, false, true}, {SMALL_WEIGHT, true, false},
    {SMALL_WEIGHT, true, true},   {LARGE_WEIGHT, true, true},  {LARGE_WEIGHT, true, true, .plain_file_system = true},
};

static Mishap mishap;
static int calls_left = -1;
static bool plain_file_system;

static bool strikes(void)
{
    if (calls_left < 0 || calls_left-- > 0)
        return false;
    if (mishap != MISHAP_DISK_FULL)
        raise(mishap == MISHAP_KILL ? SIGKILL : SIGTERM);
    errno = ENOSPC;
    return mishap == MISHAP_DISK_FULL;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved */
ssize_t pwrite(int descriptor, const void *bytes, size_t size, off_t offset)
{
    return strikes() ? -1 : syscall(SYS_pwrite64, descriptor, bytes, size, offset);
}

int fsync(int descriptor)
{
    return strikes() ? -1 : (int)syscall(SYS_fsync, descriptor);
}

int rename(const char *from, const char *to)
{
    return strikes() ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags)
{
    return plain_file_system || strikes() ? -1 : (int)syscall(SYS_linkat, from_folder, from, to_folder, to, flags);
}

int link(const char *from, const char *to)
{
    return linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

int access(const char *path, int mode)
{
    return plain_file_system && path_is_inside(path, "/proc") ? -1 : faccessat(AT_FDCWD, path, mode, 0);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* The version is both in the graph and in the weight. */
static Model *model_of(Version version, int64_t elements)
{
    Model *model = new_model();
    Tensor *weight = tensor_create(arena, DTYPE_INT32, 1, &elements, NULL);
    store_integer(DTYPE_INT32, weight->data, 0, version);
    store_integer(DTYPE_INT32, weight->data, elements - 1, version);
    graph_add_constant(model->graph, version == EARLIER ? "earlier" : "later", weight);
    return model;
}

static Version whole_version(void)
{
    const Value *weight = load_saved()->graph->initializers.items[0];
    Version version = weight->name[0] == 'e' ? EARLIER : LATER;
    ck_assert_int_eq(tensor_integer(weight->initializer, 0), version);
    ck_assert_int_eq(tensor_integer(weight->initializer, tensor_count(weight->initializer) - 1), version);
    return version;
}

static int save_in_child(const Model *model, bool external, bool plain, int call)
{
    pid_t child = fork();
    if (!child) {
        Error err;
        signal(SIGTERM, SIG_DFL);
        plain_file_system = plain;
        calls_left = call;
        Status status = model_save(model, model_path, &(SaveOptions){external}, &err);
        _exit(status != OK ? FAILED : calls_left >= 0 ? NEVER_STRUCK : SAVED);
    }
    int status;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : FAILED;
}

static size_t count_temporary_files(void)
{
    FileNames names;
    ck_assert(path_list(arena, folder, ".tmp", &names));
    return names.count;
}

START_TEST(the_output_is_whole_whenever_saving_stops)
{
    mishap = (Mishap)(_i % MISHAP_COUNT);
    size_t layout = (size_t)_i / MISHAP_COUNT;
    bool plain = layouts[layout].plain_file_system;
    const Model *earlier = model_of(EARLIER, layouts[layout].elements),
                *later = model_of(LATER, layouts[layout].elements);
    int failures = 0;
    for (int call = 0, ending = SAVED; ending != NEVER_STRUCK; call++) {
        Error err;
        empty_folder();
        ck_assert_int_eq(model_save(earlier, model_path, &(SaveOptions){layouts[layout].earlier_external}, &err), OK);
        ending = save_in_child(later, layouts[layout].later_external, plain, call);
        failures += ending == FAILED;
        Version version = whole_version();
        ck_assert(ending == FAILED || version == LATER);
        /* Only the interim model may keep one: the data that it reads. */
        if (mishap == MISHAP_DISK_FULL || ending != FAILED)
            ck_assert_uint_le(count_temporary_files(), ending == FAILED && version == LATER);
        else if (mishap == MISHAP_SIGNAL && !plain)
            ck_assert_uint_eq(count_temporary_files(), 0);
    }
    ck_assert_int_ge(failures, 4);
}
END_TEST

void add_tests(TCase *tests)
{
    add_workbench(tests);
    tcase_add_loop_test(tests, the_output_is_whole_whenever_saving_stops, 0, COUNT_OF(layouts) * MISHAP_COUNT);
}
