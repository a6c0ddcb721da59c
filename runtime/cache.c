#include "runtime/cache.h"

#include "ops/attention/attention.h"
#include "runtime/given_outputs.h"
#include "runtime/token_places.h"

#include <inttypes.h>
#include <string.h>

enum { SLOT_AXIS = 2, PRESENT_KEY = 1, PRESENT_VALUE = 2 };

/* Each view gets a buffer of its own, so that a copy of the shorter one on the other side is not taken for it. */
static View borrow_slot(Planner *planner, const CacheSlot *slot, int64_t length)
{
    View view = view_narrowed(&slot->whole, slot->axis, 0, length);
    view.buffer = memory_borrow(&planner->memory, slot->memory, view_bytes(&slot->whole), planner->device.state);
    view.buffer->cache = slot;
    view.buffer->paged = slot->kind == CACHE_PAGED ? &slot->paged : NULL;
    return view;
}

void cache_feed(const Cache *cache)
{
    for (size_t i = 0; i < cache->count; i++) {
        const CacheSlot *slot = &cache->slots[i];
        planner_set(cache->planner, slot->past, borrow_slot(cache->planner, slot, slot->length));
    }
}

static bool fits_but_for_length(const CacheSlot *slot, const View *view)
{
    if (view->dtype != slot->whole.dtype || view->rank != slot->whole.rank)
        return false;
    for (int axis = 0; axis < view->rank; axis++)
        if (axis != slot->axis && view->dims[axis] != slot->whole.dims[axis])
            return false;
    return true;
}

static bool is_front_of(const CacheSlot *slot, const View *view)
{
    return view->buffer->cache == slot && view->offset == 0 && fits_but_for_length(slot, view) &&
           memcmp(view->strides, slot->whole.strides, view->rank * sizeof *view->strides) == 0;
}

/* Whether the graph gives it out as that present, also by way of a branch. */
static bool becomes(const Value *value, const Value *present)
{
    value = after_eviction(value);
    for (const Use *use = value->uses; use && value != present && node_is(value->graph->owner, "If"); use = use->next) {
        const Value *outer = use->node == value->graph->sink ? node_output(value->graph->owner, use->index) : NULL;
        if (outer && becomes(outer, present))
            return true;
    }
    return value == present;
}

bool extend_in_place(Planner *planner, const View *past, const Value *value, View *present)
{
    const CacheSlot *slot = past->buffer->cache;
    if (!slot || slot->kind == CACHE_WRITTEN_ONCE || !becomes(value, slot->present) || !is_front_of(slot, past) ||
        past->dims[slot->axis] != slot->length || !fits_but_for_length(slot, present) ||
        present->dims[slot->axis] > slot->whole.dims[slot->axis])
        return false;
    *present = borrow_slot(planner, slot, present->dims[slot->axis]);
    return true;
}

const Use *only_reading_use(const Value *value)
{
    const Use *found = NULL;
    for (const Use *use = value->uses; use; use = use->next) {
        if (node_has_trait(use->node, OP_READS_SHAPE))
            continue;
        if (found)
            return NULL;
        found = use;
    }
    return found;
}

void overwrite_in_place(Planner *planner, const Node *node, const View *past, bool on_device, View *present)
{
    const CacheSlot *slot = past->buffer->cache;
    if (slot && slot->kind == CACHE_REPLACED && slot->past == node->inputs[0] && only_reading_use(slot->past) &&
        view_is_on_device(past) == on_device)
        extend_in_place(planner, past, node->outputs[0], present);
}

static bool start_together(const View *a, const View *b)
{
    return view_is_on_device(b) ? a->buffer->device == b->buffer->device : a->buffer->host == b->buffer->host;
}

static Status prepare_present(Planner *planner, const Value *past_value, const View *past, const Value *value,
                              View *present, bool on_device)
{
    if (past && view_is_on_device(past) == on_device && extend_in_place(planner, past, value, present))
        return OK;
    if (past && past->buffer->paged)
        return fail(planner->err, BAD_INPUT, "'%s' does not fit the pages of its past", value->name);
    TRY(allocate_result(planner, value, past_value, on_device, present));
    if (past && view_count(past) > 0 && start_together(past, present))
        return OK;
    int64_t length = past ? past->dims[SLOT_AXIS] : 0;
    View front = view_narrowed(present, SLOT_AXIS, 0, length);
    View rest = view_narrowed(present, SLOT_AXIS, length, present->dims[SLOT_AXIS] - length);
    if (past)
        TRY(planner_copy(planner, past, &front));
    /* On the device that would cost a launch, so its kernel clears only what it leaves unwritten. */
    return on_device ? OK : planner_clear(planner, &rest);
}

Status prepare_presents(Planner *planner, const Node *node, const View *const *in, View *out, bool on_device)
{
    for (int output = PRESENT_KEY; output <= PRESENT_VALUE; output++) {
        int input = attention_past_input(node) + output - PRESENT_KEY;
        if (node_output(node, output))
            TRY(prepare_present(planner, node_input(node, input), node_input(node, input) ? in[input] : NULL,
                                node->outputs[output], &out[output], on_device));
    }
    return OK;
}

static Status check_present(const Planner *planner, const CacheSlot *slot, const View *present)
{
    if (!fits_but_for_length(slot, present) ||
        (slot->kind == CACHE_REPLACED && !view_same_shape(present, &slot->whole)))
        return fail(planner->err, BAD_INPUT, "output '%s' is %s %s, which is no longer form of input '%s'",
                    slot->present->name, dtype_name(present->dtype),
                    shape_format(planner->scratch, present->rank, present->dims), slot->past->name);
    if (present->dims[slot->axis] > slot->whole.dims[slot->axis])
        return fail(planner->err, BAD_INPUT, "the cache is full: '%s' has %" PRId64 " tokens, but room for %" PRId64,
                    slot->present->name, present->dims[slot->axis], slot->whole.dims[slot->axis]);
    return OK;
}

/* A present that is some other view of a cache is set aside before any cache is overwritten. */
static Status detach_present(Planner *planner, const CacheSlot *slot)
{
    const View *present = &planner->values[slot->present->id];
    TRY(check_present(planner, slot, present));
    if (!present->buffer->cache || is_front_of(slot, present))
        return OK;
    View clone;
    TRY(planner_clone(planner, present, false, &clone));
    planner_set(planner, slot->present, clone);
    return OK;
}

Status cache_resize(Cache *cache, CacheSlot *slot, const View *whole)
{
    Planner *planner = cache->planner;
    View before = slot->whole, after = *whole;
    void *old = slot->memory;
    TRY(memory_hold(&planner->memory, view_bytes(whole), &slot->memory, planner->err));
    slot->whole = *whole;
    Buffer from = memory_outside(old, view_bytes(&before), planner->device.state);
    Buffer to = memory_outside(slot->memory, view_bytes(&after), planner->device.state);
    before.buffer = &from;
    after.buffer = &to;
    Status status = planner_clear(planner, &after);
    if (status == OK && slot->length > 0) {
        before = view_narrowed(&before, slot->axis, 0, slot->length);
        after = view_narrowed(&after, slot->axis, 0, slot->length);
        status = planner_copy(planner, &before, &after);
    }
    if (old && planner->memory.queue && status == OK)
        status = queue_submit(planner->memory.queue, planner->err);
    if (old)
        memory_let_go(&planner->memory, old);
    return status;
}

Status cache_replace(Cache *cache, CacheSlot *slot, const View *source)
{
    View whole = view_dense(source->dtype, source->rank, source->dims);
    if (whole.rank != slot->whole.rank || whole.dtype != slot->whole.dtype)
        return fail(cache->planner->err, BAD_INPUT, "input '%s' cannot take a %s tensor of shape %s", slot->past->name,
                    dtype_name(whole.dtype), shape_format(cache->planner->scratch, whole.rank, whole.dims));
    slot->length = 0;
    TRY(cache_resize(cache, slot, &whole));
    slot->length = whole.dims[slot->axis];
    Buffer target = memory_outside(slot->memory, view_bytes(&whole), cache->planner->device.state);
    whole.buffer = &target;
    return planner_copy(cache->planner, source, &whole);
}

static Status collect_slot(Cache *cache, CacheSlot *slot)
{
    Planner *planner = cache->planner;
    if (slot->kind == CACHE_WRITTEN_ONCE && (slot->length > 0 || !slot->present))
        return OK;
    const View *present = &planner->values[slot->present->id];
    if (slot->kind == CACHE_WRITTEN_ONCE)
        return view_count(present) > 0 ? cache_replace(cache, slot, present) : OK;
    slot->length = present->dims[slot->axis];
    if (is_front_of(slot, present))
        return OK;
    View target = borrow_slot(planner, slot, slot->length);
    return planner_copy(planner, present, &target);
}

Status cache_collect(Cache *cache)
{
    for (size_t i = 0; i < cache->count; i++)
        if (cache->slots[i].kind != CACHE_WRITTEN_ONCE)
            TRY(detach_present(cache->planner, &cache->slots[i]));
    for (size_t i = 0; i < cache->count; i++)
        TRY(collect_slot(cache, &cache->slots[i]));
    cache->has_run = true;
    return OK;
}
