/* What happens to a cache between runs: it is opened, grown, filled and closed. */

#include "runtime/cache.h"
#include "runtime/feeds.h"
#include "runtime/session_state.h"

/* Such work belongs to no run, so it is not profiled, and what it queues is sent at once. */
static Status keep_up(Session *session, Status (*work)(void *context, Error *err), void *context, Error *err)
{
    Planner *planner = &session->planner;
    Profile *profile = planner->profile;
    planner->err = err;
    planner->profile = session->queue.profile = NULL;
    Status status = arena_guard(session->arena, work, context, err);
    if (session->device.state) {
        /* Also after a failure, or the next run would clear memory that is gone. */
        Error later;
        Status submitted = queue_submit(&session->queue, status == OK ? err : &later);
        status = status == OK ? submitted : status;
    }
    planner->profile = session->queue.profile = profile;
    return status;
}

typedef struct {
    Session *session;
    const CacheEntry *entries;
    size_t count;
    Cache *cache;
} Opening;

static Status open_slot(Cache *cache, const CacheEntry *entry, CacheSlot *slot, Error *err)
{
    const Graph *graph = session_graph(cache->session);
    bool has_output = entry->output != NO_OUTPUT || entry->kind != CACHE_WRITTEN_ONCE;
    if (entry->input >= graph->inputs.count || (has_output && entry->output >= graph->outputs.count))
        return fail(err, BAD_USAGE, "a cache names an input or output that the model lacks");
    const Port *port = &graph->inputs.items[entry->input];
    if (entry->axis < 0 || entry->axis >= port->rank || !dtype_size(port->dtype) ||
        !shape_is_sane(port->rank, entry->dims))
        return fail(err, BAD_INPUT, "input '%s' cannot be a cache of that size", port->name);
    View whole = view_dense(port->dtype, port->rank, entry->dims);
    *slot = (CacheSlot){port->value,
                        has_output ? graph_output(graph, entry->output) : NULL,
                        entry->output,
                        entry->kind,
                        entry->axis,
                        whole,
                        .paged.offset = entry->page_offset};
    if (entry->kind != CACHE_WRITTEN_ONCE)
        TRY(check_input_shape(port, &whole, cache->planner->scratch, err));
    if (entry->kind == CACHE_PAGED) {
        slot->memory = slot;
        return OK;
    }
    TRY(cache_resize(cache, slot, &whole));
    slot->length = entry->kind == CACHE_REPLACED ? whole.dims[entry->axis] : 0;
    return OK;
}

static Status open_cache(void *context, Error *err)
{
    Opening *opening = context;
    Session *session = opening->session;
    Arena *arena = arena_create_child(session->arena);
    Cache *cache = NEW(arena, Cache);
    *cache = (Cache){session, &session->planner, arena, NEW_ARRAY(arena, CacheSlot, opening->count), opening->count};
    opening->cache = cache;
    for (size_t i = 0; i < cache->count; i++)
        TRY(open_slot(cache, &opening->entries[i], &cache->slots[i], err));
    return OK;
}

Status cache_open(Session *session, const CacheEntry *entries, size_t count, Cache **opened, Error *err)
{
    Opening opening = {session, entries, count};
    Status status = keep_up(session, open_cache, &opening, err);
    if (status != OK)
        cache_close(opening.cache);
    *opened = status == OK ? opening.cache : NULL;
    return status;
}

void cache_close(Cache *cache)
{
    if (!cache)
        return;
    for (size_t i = 0; i < cache->count; i++)
        if (cache->slots[i].kind != CACHE_PAGED)
            memory_let_go(&cache->planner->memory, cache->slots[i].memory);
    for (size_t i = 0; i < cache->kept.count; i++)
        memory_let_go(&cache->planner->memory, cache->kept.items[i].memory);
    arena_destroy(cache->arena);
}

void cache_truncate(Cache *cache, int64_t length)
{
    for (CacheSlot *slot = cache->slots; slot < cache->slots + cache->count; slot++)
        if (slot->kind == CACHE_GROWING && length >= 0 && length < slot->length)
            slot->length = length;
}

typedef struct {
    Cache *cache;
    int64_t tokens;
} Growth;

static bool lacks_room(const CacheSlot *slot, int64_t tokens)
{
    return slot->kind == CACHE_GROWING && slot->length + tokens > slot->whole.dims[slot->axis];
}

/* By half again, so that a token is copied only a few times. */
static Status grow(void *context, Error *err)
{
    const Growth *growth = context;
    Cache *cache = growth->cache;
    for (CacheSlot *slot = cache->slots; slot < cache->slots + cache->count; slot++) {
        if (!lacks_room(slot, growth->tokens))
            continue;
        View whole = slot->whole;
        whole.dims[slot->axis] = slot->length + slot->length / 2 + growth->tokens + PAGE_TOKENS;
        if (!shape_is_sane(whole.rank, whole.dims))
            return fail(err, OUT_OF_MEMORY, "the cache of '%s' is too large", slot->past->name);
        whole = view_dense(whole.dtype, whole.rank, whole.dims);
        TRY(cache_resize(cache, slot, &whole));
    }
    return OK;
}

Status cache_make_room(Cache *cache, int64_t tokens, Error *err)
{
    for (size_t i = 0; i < cache->count; i++)
        if (lacks_room(&cache->slots[i], tokens))
            return keep_up(cache->session, grow, &(Growth){cache, tokens}, err);
    return OK;
}

typedef struct {
    Cache *cache;
    CacheSlot *slot;
    const Tensor *tensor;
} Loading;

static Status load(void *context, Error *err)
{
    const Loading *loading = context;
    Planner *planner = loading->cache->planner;
    View source = view_dense(loading->tensor->dtype, loading->tensor->rank, loading->tensor->dims);
    source.buffer = memory_borrow(&planner->memory, loading->tensor->data, view_bytes(&source), false);
    (void)err;
    return cache_replace(loading->cache, loading->slot, &source);
}

Status cache_load(Cache *cache, size_t entry, const Tensor *tensor, Error *err)
{
    return keep_up(cache->session, load, &(Loading){cache, &cache->slots[entry], tensor}, err);
}

static bool takes_call(const Kernel *kernel, const Backend *host, const Node *node)
{
    View types[MAX_TYPED_INPUTS + MAX_TYPED_OUTPUTS];
    const View *views[COUNT_OF(types)];
    for (int i = 0; i < node->input_count + node->output_count; i++) {
        const Value *value = i < node->input_count ? node->inputs[i] : node->outputs[i - node->input_count];
        types[i] = (View){value ? value->type.dtype : DTYPE_UNKNOWN};
        views[i] = value ? &types[i] : NULL;
    }
    return kernel->accepts(&(Call){host->state, node, .in = views, .out = views + node->input_count});
}

bool cache_can_page(const Session *session, size_t input, size_t output)
{
    const Graph *graph = session_graph(session);
    const Value *present = graph_output(graph, output);
    const Use *use = only_reading_use(graph->inputs.items[input].value);
    if (!use)
        return false;
    const Node *node = use->node;
    if (!node_is_attention(node) || node != present->producer || !only_reading_use(present) ||
        present->output_index != 1 + use->index - attention_past_input(node))
        return false;
    /* Only cuDNN reads no pages. */
    unsigned allowed = session->planner.notes.allowed;
    if (session->device.state)
        return present->type.dtype != DTYPE_FLOAT64 && (allowed & ATTENTION_FLASH || !(allowed & ATTENTION_CUDNN));
    const Backend *host = &session->planner.host;
    const Kernel *kernel = host->find_kernel(host->state, node);
    return kernel && kernel->appends_to_cache && has_input_bit(kernel->strided_inputs, use->index) &&
           takes_call(kernel, host, node);
}

int64_t session_page_tokens(const Session *session)
{
    return session->device.state ? SLOTS_IN_PAGE : PAGE_TOKENS;
}

void cache_use_pages(Cache *cache, void *const *pages, int64_t room, int64_t length)
{
    for (CacheSlot *slot = cache->slots; slot < cache->slots + cache->count; slot++) {
        if (slot->kind != CACHE_PAGED)
            continue;
        slot->whole.dims[slot->axis] = room;
        slot->whole = view_dense(slot->whole.dtype, slot->whole.rank, slot->whole.dims);
        slot->paged.pages = pages;
        slot->length = length;
    }
}
