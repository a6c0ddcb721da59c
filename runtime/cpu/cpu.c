#include "runtime/cpu/cpu.h"

#include "runtime/cpu/state.h"

#include <stdlib.h>

enum { CACHE_LINE = 64, MOST_THREADS = 1024 };

Cpu *cpu_begin(const Call *call)
{
    Cpu *cpu = call->backend;
    if (cpu->workspace_wanted > cpu->workspace_size) {
        free(cpu->workspace);
        cpu->workspace = aligned_alloc(CACHE_LINE, cpu->workspace_wanted);
        cpu->workspace_size = cpu->workspace ? cpu->workspace_wanted : 0;
    }
    cpu->workspace_wanted = 0;
    cpu->workspace_taken = 0;
    return cpu;
}

static int64_t whole_lines(int64_t floats)
{
    enum { FLOATS_IN_LINE = CACHE_LINE / sizeof(float) };
    return (floats / FLOATS_IN_LINE + 1) * FLOATS_IN_LINE;
}

float *cpu_take(const Call *call, int64_t count)
{
    Cpu *cpu = call->backend;
    Tensor block = {DTYPE_FLOAT32, 1, {whole_lines(count)}};
    size_t start = cpu->workspace_taken;
    if (start < cpu->workspace_size && (size_t)block.dims[0] <= (cpu->workspace_size - start) / sizeof(float)) {
        block.data = cpu->workspace + start;
    } else if (tensor_allocate(call->scratch, &block, call->err) != OK) {
        call->err->status = OUT_OF_MEMORY;
        return NULL;
    }
    cpu->workspace_taken += tensor_bytes(&block);
    cpu->workspace_wanted = cpu->workspace_taken > cpu->workspace_wanted ? cpu->workspace_taken : cpu->workspace_wanted;
    return block.data;
}

Status cpu_take_for_workers(const Call *call, int64_t count, WorkerScratch *scratch)
{
    const Cpu *cpu = call->backend;
    scratch->stride = whole_lines(count);
    scratch->start = cpu_take(call, scratch->stride * thread_pool_size(cpu->threads));
    return scratch->start ? OK : OUT_OF_MEMORY;
}

static const Kernel *find_kernel(void *state, const Node *node)
{
    static const Kernel *(*const finders[])(const Node *) = {
        find_attention_kernel, find_product_kernel,     find_linear_kernel, find_experts_kernel,
        find_quantize_kernel,  find_elementwise_kernel, find_row_kernel,    find_convolution_kernel,
    };
    (void)state;
    const Kernel *kernel = NULL;
    for (size_t i = 0; !kernel && i < COUNT_OF(finders); i++)
        kernel = finders[i](node);
    return kernel;
}

typedef struct {
    const View *source, *target;
    int axis;
    int64_t part;
} Copy;

static void copy_part(const void *context, int64_t index, int worker)
{
    const Copy *copy = context;
    int64_t first = index * copy->part, count = part_at(first, copy->source->dims[copy->axis], copy->part);
    View source = view_narrowed(copy->source, copy->axis, first, count);
    View target = view_narrowed(copy->target, copy->axis, first, count);
    view_copy(&source, &target);
    (void)worker;
}

static Status copy(void *state, const View *source, const View *target, Error *err)
{
    const Cpu *cpu = state;
    int threads = thread_pool_size(cpu->threads), axis = 0;
    (void)err;
    if (source->rank == 0 || view_count(source) == 0) {
        view_copy(source, target);
        return OK;
    }
    while (axis + 1 < source->rank && source->dims[axis] < threads)
        axis++;
    Copy job = {source, target, axis, parts_of(source->dims[axis], threads)};
    thread_pool_run(cpu->threads, parts_of(source->dims[axis], job.part), (double)view_count(source), copy_part, &job);
    return OK;
}

void cpu_copy_bytes(void *backend, void *target, const void *source, size_t bytes)
{
    enum { FEWEST_BYTES_FOR_THREADS = 1 << 20 };
    View from = view_dense(DTYPE_UINT8, 1, &(int64_t){(int64_t)bytes}), to = from;
    from.buffer = &(Buffer){.host = (void *)source};
    to.buffer = &(Buffer){.host = target};
    if (bytes < FEWEST_BYTES_FOR_THREADS)
        view_copy(&from, &to);
    else
        copy(((const Backend *)backend)->state, &from, &to, NULL);
}

static void close_cpu(void *state)
{
    free(((Cpu *)state)->workspace);
}

Status cpu_backend_open(Arena *arena, int threads, Store *store, Backend *backend, Error *err)
{
    if (threads < 0 || threads > MOST_THREADS)
        return fail(err, BAD_USAGE, "the number of threads must be 1 to %d, or 0 for one for each core, not %d",
                    MOST_THREADS, threads);
    Cpu *cpu = NEW(arena, Cpu);
    cpu->store = store;
    cpu->simd = simd_available(0);
    cpu->threads = thread_pool_create(arena, threads);
    arena_defer(arena, close_cpu, cpu);
    *backend = (Backend){
        .state = cpu, .find_kernel = find_kernel, .prepare = fuse_for_cpu, .copy = copy, .sample = cpu_sample};
    return OK;
}
