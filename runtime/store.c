#include "runtime/store.h"

#include "graph/table.h"

#include <pthread.h>

struct Store {
    pthread_mutex_t lock;
    Table made; /* its arena is the root of a family, since a family belongs to one thread at a time */
    Arena *scratch;
};

static void close_store(void *resource)
{
    Store *store = resource;
    arena_destroy(store->made.arena);
    pthread_mutex_destroy(&store->lock);
}

Store *store_open(Arena *arena)
{
    Store *store = NEW(arena, Store);
    pthread_mutex_init(&store->lock, NULL);
    arena_defer(arena, close_store, store);
    store->made.arena = arena_create();
    return store->made.arena ? store : NULL;
}

typedef struct {
    Store *store;
    const void *key;
    size_t size;
    StoreMaker *make;
    void *context, *found;
} Search;

static Status find_or_make(void *context, Error *err)
{
    Search *search = context;
    Store *store = search->store;
    void **slot = table_slot(&store->made, search->key, search->size);
    search->found = *slot;
    if (search->found)
        return OK;
    store->scratch = arena_create_child(store->made.arena);
    TRY(search->make(search->context, store->made.arena, store->scratch, &search->found, err));
    *slot = search->found;
    return OK;
}

Status store_get(Store *store, const void *key, size_t size, StoreMaker *make, void *context, void **found, Error *err)
{
    Search search = {store, key, size, make, context};
    pthread_mutex_lock(&store->lock);
    Status status = arena_guard(store->made.arena, find_or_make, &search, err);
    arena_destroy(store->scratch);
    store->scratch = NULL;
    pthread_mutex_unlock(&store->lock);
    *found = search.found;
    return status;
}
