#ifndef GRAPH_TABLE_H
#define GRAPH_TABLE_H

#include "graph/arena.h"

#include <stdint.h>

typedef struct TableEntry TableEntry;

/* A hash table from byte strings to pointers: `Table names = {.arena = arena};`. Keys are copied. */
typedef struct {
    Arena *arena;
    TableEntry **buckets;
    size_t count, bucket_count;
} Table;

/* NULL if the key is absent. A struct used as a key must have its padding zeroed. */
void *table_get(const Table *table, const void *key, size_t size);
/* Where the key's pointer is kept, NULL at first. The slot never moves. */
void **table_slot(Table *table, const void *key, size_t size);

void *table_get_text(const Table *table, const char *key);
void **table_slot_text(Table *table, const char *key);
/* The key is the address itself. */
void *table_get_pointer(const Table *table, const void *key);
void **table_slot_pointer(Table *table, const void *key);

uint64_t hash_bytes(const void *bytes, size_t size);

#endif
