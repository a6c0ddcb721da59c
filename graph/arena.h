#ifndef GRAPH_ARENA_H
#define GRAPH_ARENA_H

#include "graph/error.h"

#include <stdarg.h>
#include <stddef.h>

/* Memory that is dropped in bulk. A family of arenas belongs to one thread at a time. */
typedef struct Arena Arena;

/* Returns NULL if there is no memory. */
Arena *arena_create(void);
/* A child is destroyed with its parent at the latest, so scratch memory cannot leak. */
Arena *arena_create_child(Arena *parent);
void arena_destroy(Arena *arena);
/* Drops all that the arena holds, children included, but keeps a block for the next use. */
void arena_reset(Arena *arena);
/* Calls `release` when the arena is reset or destroyed, last registered first. */
void arena_defer(Arena *arena, void (*release)(void *), void *resource);

/*
 * Runs `work`. If an allocation in this arena's family fails meanwhile, control leaves `work` at once and the result
 * is OUT_OF_MEMORY. Every entry point of the library runs under this, so that no other code checks for NULL. Whatever
 * `work` opens must therefore be held by an arena (arena_defer).
 */
Status arena_guard(Arena *arena, Status (*work)(void *context, Error *err), void *context, Error *err);

/* Zeroed, and aligned for any scalar. */
void *arena_alloc(Arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
/* For tensor data, whose size a model chooses: not zeroed, aligned for vector loads, and NULL on failure. */
void *arena_try_alloc(Arena *arena, size_t size);
/* For a block that will all be used. Large ones are then read faster. */
void ask_for_huge_pages(void *block, size_t size);
void *arena_copy(Arena *arena, const void *source, size_t size) __attribute__((returns_nonnull));
char *arena_strdup(Arena *arena, const char *text) __attribute__((returns_nonnull));
char *arena_printf(Arena *arena, const char *format, ...) PRINTF_LIKE(2) __attribute__((returns_nonnull));
char *arena_vprintf(Arena *arena, const char *format, va_list args) __attribute__((format(printf, 2, 0)));

#define NEW(arena, type) ((type *)arena_alloc(arena, 1, sizeof(type)))
#define NEW_ARRAY(arena, type, count) ((type *)arena_alloc(arena, count, sizeof(type)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* A growing array, empty when zeroed. */
#define VECTOR(type)                                                                                                   \
    struct {                                                                                                           \
        type *items; /* NOLINT(bugprone-macro-parentheses): a type */                                                  \
        size_t count, capacity;                                                                                        \
    }

/* Appends the last argument, which must not itself read or grow the vector. */
#define VECTOR_PUSH(arena, vector, ...)                                                                                \
    do {                                                                                                               \
        (vector).items =                                                                                               \
            arena_grow(arena, (vector).items, (vector).count, &(vector).capacity, sizeof *(vector).items);             \
        (vector).items[(vector).count++] = (__VA_ARGS__);                                                              \
    } while (0)

void *arena_grow(Arena *arena, void *items, size_t count, size_t *capacity, size_t size)
    __attribute__((returns_nonnull));

#endif
