#ifndef RUNTIME_CACHE_H
#define RUNTIME_CACHE_H

/* Past and present in one buffer. */

#include "runtime/planner.h"
#include "runtime/session.h"

typedef struct CacheSlot {
    const Value *past, *present;
    size_t output;
    int axis;
    View whole; /* at its capacity; its buffer is borrowed anew by each run */
    void *memory;
    int64_t length;
} CacheSlot;

struct Cache {
    Planner *planner;
    Arena *arena;
    CacheSlot *slots;
    size_t count;
};

/* Sets the past inputs, and after the run makes the present outputs the next past. */
void cache_feed(const Cache *cache);
Status cache_collect(Cache *cache);

/* If `past` is a cache with room and `value` its present, makes `present`, whose shape is set, a longer view of it. */
bool extend_in_place(Planner *planner, const View *past, const Value *value, View *present);
/* Gives an attention node's present outputs their memory, as Kernel.appends_to_cache describes. */
Status prepare_presents(Planner *planner, const Node *node, const View *const *in, View *out, bool on_device);

#endif
