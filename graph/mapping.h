#ifndef GRAPH_MAPPING_H
#define GRAPH_MAPPING_H

#include "graph/arena.h"

#include <stdint.h>

/* A whole file, mapped read-only. */
typedef struct {
    const uint8_t *bytes;
    size_t size;
    /* The file as it was mapped. `path` is absolute, or NULL if it has none. */
    const char *path;
    uint64_t device, inode;
    int64_t modified; /* in nanoseconds */
} Mapping;

/* The arena holds the mapping. The message gives the cause alone, since callers know best what to call the file. */
Status mapping_open(Arena *arena, const char *path, const Mapping **mapping, Error *err);

/* Fails if the file was since written to in place. One that was removed or replaced by another stays as it was. */
Status mapping_check(const Mapping *mapping, Error *err);

/*
 * The stretch of a mapping that was read lately; empty when zeroed. Pages count as resident memory once they are read,
 * so a reader that notes its steps here has those behind it given back. They stay readable.
 */
typedef struct {
    const Mapping *mapping;
    size_t start, end;
} MappedWindow;

enum { MAPPED_WINDOW_BYTES = 8 << 20 };

/* Call this before reading the bytes. */
void window_move(MappedWindow *window, const Mapping *mapping, size_t offset, size_t size);
void window_close(MappedWindow *window);

#endif
