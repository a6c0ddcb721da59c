#ifndef RUNTIME_POOL_H
#define RUNTIME_POOL_H

/*
 * The memory of a run's tensors. Ranges are handed out first fit, in the order of the plan, so equal runs get equal
 * addresses. A run that outgrows the pool adds a block; the next joins all blocks into one.
 */

#include "graph/arena.h"
#include "runtime/device.h"

enum { MEBIBYTE = 1 << 20 };

typedef struct {
    char *start;
    size_t bytes;
} Range;

typedef struct {
    Arena *arena;
    const Device *device;          /* NULL for the host's memory */
    size_t limit, taken_elsewhere; /* in bytes; a limit of 0 is none */
    VECTOR(Range) blocks;
    VECTOR(Range) unused; /* within a block, in the order of their addresses */
} Pool;

Status pool_take(Pool *pool, size_t bytes, void **memory, Error *err);
void pool_give_back(Pool *pool, void *memory, size_t bytes);
/* Takes everything back. */
void pool_reset(Pool *pool);
/* Also frees the blocks. */
void pool_clear(Pool *pool);
size_t pool_bytes(const Pool *pool);
/* Fails if this many more bytes would pass the limit. */
Status pool_check_limit(const Pool *pool, size_t bytes, Error *err);

size_t installed_host_bytes(void);
/* Plain memory, on the host if `device` is NULL. */
Status side_allocate(const Device *device, size_t bytes, void **memory, Error *err);
void side_release(const Device *device, void *memory);

#endif
