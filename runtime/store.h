#ifndef RUNTIME_STORE_H
#define RUNTIME_STORE_H

/* What sessions of one model make from its weights, once for all of them. Any thread may ask. */

#include "graph/arena.h"

typedef struct Store Store;

/* It ends with `arena`. NULL if there is no memory. */
Store *store_open(Arena *arena);

/* Both arenas are the store's. It must allocate from no other, since the store is locked meanwhile. */
typedef Status StoreMaker(void *context, Arena *lasting, Arena *scratch, void **made, Error *err);

/* Finds what has that key, or else makes it. */
Status store_get(Store *store, const void *key, size_t size, StoreMaker *make, void *context, void **found, Error *err);

#endif
