#include "graph/arena.h"

#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __has_feature
#if __has_feature(address_sanitizer)
#define UNDER_ADDRESS_SANITIZER
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(UNDER_ADDRESS_SANITIZER)
#include <sanitizer/asan_interface.h>
enum { RED_ZONE = 16 };
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
enum { RED_ZONE = 0 };
#endif

enum { BLOCK_SIZE = 64 << 10, SCALAR_ALIGNMENT = 8, VECTOR_ALIGNMENT = 64, FIRST_CAPACITY = 4 };

typedef struct Block {
    struct Block *next;
    size_t size, used;
    _Alignas(VECTOR_ALIGNMENT) unsigned char bytes[];
} Block;

typedef struct Deferred {
    struct Deferred *next;
    void (*release)(void *);
    void *resource;
} Deferred;

struct Arena {
    Block *blocks; /* the first is the one being filled */
    Deferred *deferred;
    Arena *root, *parent, *first_child, *next_sibling, *previous_sibling;
    jmp_buf *escape; /* of the innermost arena_guard; kept in the root */
};

static _Noreturn void escape(const Arena *arena)
{
    longjmp(*arena->root->escape, 1);
}

Status arena_guard(Arena *arena, Status (*work)(void *context, Error *err), void *context, Error *err)
{
    jmp_buf here;
    Arena *volatile root = arena->root;
    jmp_buf *volatile outer = root->escape;
    if (setjmp(here)) {
        root->escape = outer;
        return fail(err, OUT_OF_MEMORY, "out of memory");
    }
    root->escape = &here;
    Status status = work(context, err);
    root->escape = outer;
    return status;
}

Arena *arena_create(void)
{
    Arena *arena = calloc(1, sizeof *arena);
    if (arena)
        arena->root = arena;
    return arena;
}

Arena *arena_create_child(Arena *parent)
{
    Arena *child = arena_create();
    if (!child)
        escape(parent);
    child->root = parent->root;
    child->parent = parent;
    child->next_sibling = parent->first_child;
    if (child->next_sibling)
        child->next_sibling->previous_sibling = child;
    parent->first_child = child;
    return child;
}

void arena_reset(Arena *arena)
{
    for (Arena *child = arena->first_child, *next; child; child = next) {
        next = child->next_sibling;
        arena_destroy(child);
    }
    for (; arena->deferred; arena->deferred = arena->deferred->next)
        arena->deferred->release(arena->deferred->resource);

    Block *kept = NULL;
    for (Block *block = arena->blocks, *next; block; block = next) {
        next = block->next;
        if (!kept && block->size == BLOCK_SIZE) {
            kept = block;
            kept->next = NULL;
            kept->used = 0;
            ASAN_POISON_MEMORY_REGION(kept->bytes, kept->size);
        } else {
            free(block);
        }
    }
    arena->blocks = kept;
}

void arena_destroy(Arena *arena)
{
    if (!arena)
        return;
    arena_reset(arena);
    if (arena->previous_sibling)
        arena->previous_sibling->next_sibling = arena->next_sibling;
    else if (arena->parent)
        arena->parent->first_child = arena->next_sibling;
    if (arena->next_sibling)
        arena->next_sibling->previous_sibling = arena->previous_sibling;
    free(arena->blocks);
    free(arena);
}

static size_t round_up(size_t size, size_t alignment)
{
    return (size + alignment - 1) & ~(alignment - 1);
}

void ask_for_huge_pages(void *block, size_t size)
{
    enum { HUGE_PAGE = 2 << 20 };
    const size_t before = round_up((uintptr_t)block, HUGE_PAGE) - (uintptr_t)block;
    if (size >= before + HUGE_PAGE)
        madvise((char *)block + before, (size - before) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
}

/* A large request gets a block of its own, behind the one being filled. */
static Block *add_block(Arena *arena, size_t needed)
{
    size_t size = needed > BLOCK_SIZE / 4 ? round_up(needed, VECTOR_ALIGNMENT) : BLOCK_SIZE;
    Block *block = aligned_alloc(VECTOR_ALIGNMENT, sizeof *block + size);
    if (!block)
        return NULL;
    ask_for_huge_pages(block, size);
    Block **link = size != BLOCK_SIZE && arena->blocks ? &arena->blocks->next : &arena->blocks;
    block->next = *link;
    block->size = size;
    block->used = 0;
    *link = block;
    ASAN_POISON_MEMORY_REGION(block->bytes, size);
    return block;
}

static void *take(Arena *arena, size_t size, size_t alignment)
{
    if (size > PTRDIFF_MAX / 2)
        return NULL;
    Block *block = arena->blocks;
    if (!block || round_up(block->used, alignment) + size + RED_ZONE > block->size)
        block = add_block(arena, size + RED_ZONE);
    if (!block)
        return NULL;
    size_t start = round_up(block->used, alignment);
    block->used = start + size + RED_ZONE;
    ASAN_UNPOISON_MEMORY_REGION(block->bytes + start, size);
    return block->bytes + start;
}

void *arena_try_alloc(Arena *arena, size_t size)
{
    return take(arena, size, size < VECTOR_ALIGNMENT ? SCALAR_ALIGNMENT : VECTOR_ALIGNMENT);
}

void *arena_alloc(Arena *arena, size_t count, size_t size)
{
    size_t total;
    void *memory = __builtin_mul_overflow(count, size, &total) ? NULL : take(arena, total, SCALAR_ALIGNMENT);
    if (!memory)
        escape(arena);
    return memset(memory, 0, total);
}

void arena_defer(Arena *arena, void (*release)(void *), void *resource)
{
    Deferred *deferred = take(arena, sizeof *deferred, SCALAR_ALIGNMENT);
    if (!deferred) {
        release(resource);
        escape(arena);
    }
    *deferred = (Deferred){arena->deferred, release, resource};
    arena->deferred = deferred;
}

void *arena_copy(Arena *arena, const void *source, size_t size)
{
    void *copy = arena_alloc(arena, 1, size);
    return size ? memcpy(copy, source, size) : copy;
}

char *arena_strdup(Arena *arena, const char *text)
{
    return arena_copy(arena, text, strlen(text) + 1);
}

char *arena_vprintf(Arena *arena, const char *format, va_list args)
{
    va_list again;
    va_copy(again, args);
    int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    size_t size = length > 0 ? (size_t)length + 1 : 1;
    char *text = arena_alloc(arena, 1, size);
    vsnprintf(text, size, format, args);
    return text;
}

char *arena_printf(Arena *arena, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text = arena_vprintf(arena, format, args);
    va_end(args);
    return text;
}

void *arena_grow(Arena *arena, void *items, size_t count, size_t *capacity, size_t size)
{
    if (items && count < *capacity)
        return items;
    size_t larger = count ? 2 * count : FIRST_CAPACITY;
    void *grown = arena_alloc(arena, larger, size);
    *capacity = larger;
    return items ? memcpy(grown, items, count * size) : grown;
}
