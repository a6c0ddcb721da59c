#ifndef RUNTIME_CACHE_H
#define RUNTIME_CACHE_H

/* What outlasts a run: past and present in one buffer or in pages, and the results of work that is done once. */

#include "ops/attention/call.h"
#include "runtime/planner.h"
#include "runtime/session.h"

typedef struct CacheSlot {
    const Value *past, *present; /* the latter is NULL if the model has none */
    size_t output;
    CacheKind kind;
    int axis;
    View whole; /* at its capacity; its buffer is borrowed anew by each run */
    void *memory;
    int64_t length;
    PagedHeads paged; /* `memory` then holds no elements */
} CacheSlot;

typedef struct {
    const Value *value;
    View view; /* dense, and without a buffer */
    void *memory;
} KeptValue;

struct Cache {
    Session *session;
    Planner *planner;
    Arena *arena;
    CacheSlot *slots;
    size_t count;
    bool has_run;
    const bool *once; /* by node id; may be NULL */
    VECTOR(KeptValue) kept;
};

/* Sets the past inputs, and after the run makes the present outputs the next past. */
void cache_feed(const Cache *cache);
Status cache_collect(Cache *cache);

/* Queues a move to memory of the shape of `whole`, and keeps the tokens so far. The rest is zero. */
Status cache_resize(Cache *cache, CacheSlot *slot, const View *whole);
/* Queues a copy that becomes all that the slot holds. */
Status cache_replace(Cache *cache, CacheSlot *slot, const View *source);

/* Takes a cache of NULL. */
static inline bool cache_runs_once(const Cache *cache, const Node *node)
{
    return cache && cache->once && cache->once[node->id];
}

/* Of such a node: stores the outputs that other nodes read, and sets them again in a later run. */
Status cache_keep(Cache *cache, const Node *node);
void cache_recall(const Cache *cache, const Node *node);

/* If `past` is a cache with room and `value` its present, makes `present`, whose shape is set, a longer view of it. */
bool extend_in_place(Planner *planner, const View *past, const Value *value, View *present);
/* The same for a node with the trait OP_OVERWRITES, if nothing else reads that cache. Otherwise `present` stays. */
void overwrite_in_place(Planner *planner, const Node *node, const View *past, bool on_device, View *present);
/* The one use that reads its elements, or NULL. */
const Use *only_reading_use(const Value *value);
/* Gives an attention node's present outputs their memory, as Kernel.appends_to_cache describes. */
Status prepare_presents(Planner *planner, const Node *node, const View *const *in, View *out, bool on_device);

#endif
