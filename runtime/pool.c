#include "runtime/pool.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HOST_ALIGNMENT = 64, SMALLEST_HOST_BLOCK = 1 << 20, SMALLEST_DEVICE_BLOCK = 16 << 20, GROWTH_DIVISOR = 4 };

static size_t padded(const Device *device, size_t bytes)
{
    size_t alignment = device ? DEVICE_ALIGNMENT : HOST_ALIGNMENT;
    return bytes ? (bytes + alignment - 1) / alignment * alignment : alignment;
}

size_t installed_host_bytes(void)
{
    return (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

Status side_allocate(const Device *device, size_t bytes, void **memory, Error *err)
{
    if (device)
        return device->allocate(device->state, padded(device, bytes), memory, err);
    /* The system may promise more than it has, and kill the process that then uses it. */
    *memory = bytes < installed_host_bytes() ? aligned_alloc(HOST_ALIGNMENT, padded(device, bytes)) : NULL;
    return *memory ? OK : fail(err, OUT_OF_MEMORY, "out of memory: cannot allocate %zu bytes", bytes);
}

void side_release(const Device *device, void *memory)
{
    if (device && memory)
        device->release(device->state, memory);
    else
        free(memory);
}

size_t pool_bytes(const Pool *pool)
{
    size_t bytes = 0;
    for (size_t i = 0; i < pool->blocks.count; i++)
        bytes += pool->blocks.items[i].bytes;
    return bytes;
}

Status pool_check_limit(const Pool *pool, size_t bytes, Error *err)
{
    size_t taken = pool_bytes(pool) + pool->taken_elsewhere;
    if (!pool->limit || (bytes <= pool->limit && taken <= pool->limit - bytes))
        return OK;
    return fail(err, OUT_OF_MEMORY,
                "out of GPU memory: %zu MiB more are needed, and %zu of the %zu MiB that gpu_memory allows are taken",
                (bytes + MEBIBYTE - 1) / MEBIBYTE, taken / MEBIBYTE, pool->limit / MEBIBYTE);
}

static Status add_block(Pool *pool, size_t bytes, Error *err)
{
    TRY(pool_check_limit(pool, bytes, err));
    /* Both lists get their room first, so that the block cannot be lost. */
    VECTOR_PUSH(pool->arena, pool->blocks, (Range){0});
    VECTOR_PUSH(pool->arena, pool->unused, (Range){0});
    pool->blocks.count--;
    pool->unused.count--;
    void *start;
    TRY(side_allocate(pool->device, bytes, &start, err));
    if (!pool->device)
        ask_for_huge_pages(start, bytes);
    pool->blocks.items[pool->blocks.count++] = (Range){start, bytes};
    pool->unused.items[pool->unused.count++] = (Range){start, bytes};
    return OK;
}

static Status grow(Pool *pool, size_t needed, Error *err)
{
    size_t ample = pool_bytes(pool) / GROWTH_DIVISOR + (pool->device ? SMALLEST_DEVICE_BLOCK : SMALLEST_HOST_BLOCK);
    if (ample > needed && add_block(pool, padded(pool->device, ample), err) == OK)
        return OK;
    return add_block(pool, needed, err);
}

static void remove_unused(Pool *pool, size_t index)
{
    Range *range = &pool->unused.items[index];
    memmove(range, range + 1, (--pool->unused.count - index) * sizeof *range);
}

Status pool_take(Pool *pool, size_t bytes, void **memory, Error *err)
{
    bytes = padded(pool->device, bytes);
    size_t index = 0;
    while (index < pool->unused.count && pool->unused.items[index].bytes < bytes)
        index++;
    if (index == pool->unused.count)
        TRY(grow(pool, bytes, err));
    Range *range = &pool->unused.items[index];
    *memory = range->start;
    range->start += bytes;
    range->bytes -= bytes;
    if (range->bytes == 0)
        remove_unused(pool, index);
    return OK;
}

static size_t block_of(const Pool *pool, const char *address)
{
    size_t index = 0;
    while ((uintptr_t)address - (uintptr_t)pool->blocks.items[index].start >= pool->blocks.items[index].bytes)
        index++;
    return index;
}

static bool comes_before(const Pool *pool, const char *a, const char *b)
{
    size_t block_a = block_of(pool, a), block_b = block_of(pool, b);
    return block_a != block_b ? block_a < block_b : a < b;
}

static void join_with_next(Pool *pool, size_t index)
{
    if (index + 1 >= pool->unused.count)
        return;
    Range *range = &pool->unused.items[index], *next = range + 1;
    if (range->start + range->bytes == next->start && block_of(pool, range->start) == block_of(pool, next->start)) {
        range->bytes += next->bytes;
        remove_unused(pool, index + 1);
    }
}

void pool_give_back(Pool *pool, void *memory, size_t bytes)
{
    Range range = {memory, padded(pool->device, bytes)};
    VECTOR_PUSH(pool->arena, pool->unused, range);
    size_t index = pool->unused.count - 1;
    for (; index > 0 && comes_before(pool, range.start, pool->unused.items[index - 1].start); index--)
        pool->unused.items[index] = pool->unused.items[index - 1];
    pool->unused.items[index] = range;
    join_with_next(pool, index);
    if (index > 0)
        join_with_next(pool, index - 1);
}

void pool_clear(Pool *pool)
{
    for (size_t i = 0; i < pool->blocks.count; i++)
        side_release(pool->device, pool->blocks.items[i].start);
    pool->blocks.count = 0;
    pool->unused.count = 0;
}

void pool_reset(Pool *pool)
{
    if (pool->blocks.count == 1) {
        pool->unused.items[0] = pool->blocks.items[0];
        pool->unused.count = 1;
    } else if (pool->blocks.count > 1) {
        size_t bytes = pool_bytes(pool);
        pool_clear(pool);
        /* If this fails the pool starts empty, and the run that needs the memory says so. */
        Error ignored;
        (void)add_block(pool, bytes, &ignored);
    }
}
