/* Where all that goes from run to run is kept: in pages, or in memory of a request's own. */

#include "runtime/generation/engine_state.h"

#include <inttypes.h>

enum { PAGE_ALIGNMENT = 64, PAGED_RANK = 4, PAGED_AXIS = 2 };

static bool can_page(const Engine *engine, size_t index)
{
    const EngineParts *parts = &engine->parts;
    const InputRole *input = &parts->main.decoder->roles.inputs[index];
    return parts->schedule != SCHEDULE_RECTANGLES && !parts->first_step.session && input->port->rank == PAGED_RANK &&
           input->token_axis == PAGED_AXIS && cache_can_page(parts->main.session, index, input->present);
}

static const char *why_not_packed(const Engine *engine)
{
    const Decoder *decoder = engine->parts.main.decoder;
    for (size_t i = 0; i < decoder->roles.count && !decoder->why_unpacked; i++)
        if (decoder->roles.inputs[i].role == ROLE_CACHE && !can_page(engine, i))
            return arena_printf(engine->arena, "'%s' cannot lie in pages", decoder->roles.inputs[i].port->name);
    return decoder->why_unpacked ? decoder->why_unpacked : engine->parts.encoder ? "it has an encoder" : NULL;
}

static Schedule best_schedule(Engine *engine)
{
    const char *why = why_not_packed(engine);
    if (session_device(engine->parts.main.session) == DEVICE_CPU)
        return why ? SCHEDULE_LANES : SCHEDULE_PACKED;
    engine->why_whole = why;
    return why ? SCHEDULE_RECTANGLES : SCHEDULE_PACKED_AHEAD;
}

size_t lay_out_states(Engine *engine)
{
    const Decoder *decoder = engine->parts.main.decoder;
    if (engine->parts.schedule == SCHEDULE_BEST)
        engine->parts.schedule = best_schedule(engine);
    bool *is_fixed = NEW_ARRAY(engine->arena, bool, decoder->roles.count);
    size_t page_bytes = 0, bytes_in_all = 0;
    for (size_t i = 0; i < decoder->roles.count; i++) {
        const InputRole *input = &decoder->roles.inputs[i];
        CacheKind kind = decoder->kinds[i];
        is_fixed[i] = input->role == ROLE_DATA || input->role == ROLE_SOURCE_MASK ||
                      (input->role == ROLE_CACHE && input->present == NO_OUTPUT);
        if (input->role != ROLE_CACHE)
            continue;
        CacheEntry entry = {i, input->present, input->token_axis < 0 ? 0 : input->token_axis, .kind = kind};
        Tensor page = made_up_shape(input, &(Batch){1, .past = engine->pool.page_tokens});
        size_t bytes = kind == CACHE_GROWING && shape_is_sane(page.rank, page.dims) ? tensor_bytes(&page) : 0;
        bytes_in_all += bytes;
        if (bytes && can_page(engine, i)) {
            entry.kind = CACHE_PAGED;
            entry.page_offset = page_bytes;
            page_bytes += (bytes + PAGE_ALIGNMENT - 1) / PAGE_ALIGNMENT * PAGE_ALIGNMENT;
        } else if (!engine->why_whole && engine->parts.schedule != SCHEDULE_RECTANGLES) {
            engine->why_whole = arena_printf(engine->arena, "'%s' cannot lie in pages", input->port->name);
        }
        VECTOR_PUSH(engine->arena, engine->states, entry);
    }
    engine->once = find_nodes_to_run_once(engine->arena, engine->parts.main.session, is_fixed);
    engine->pool.page_bytes = page_bytes;
    return bytes_in_all;
}

Status open_states(Engine *engine, const Request *request, int64_t rows, int64_t room, Cache **cache, Error *err)
{
    const InputRole *inputs = engine->parts.main.decoder->roles.inputs;
    for (CacheEntry *entry = engine->states.items; entry < engine->states.items + engine->states.count; entry++) {
        Tensor shape =
            made_up_shape(&inputs[entry->input], &(Batch){rows, .past = entry->kind == CACHE_GROWING ? room : 0});
        memcpy(entry->dims, shape.dims, sizeof entry->dims);
    }
    TRY(cache_open(engine->parts.main.session, engine->states.items, engine->states.count, cache, err));
    cache_run_once(*cache, engine->once);
    for (size_t i = 0; i < engine->states.count; i++) {
        const Tensor *given = find_fed(&request->for_decoder, inputs[engine->states.items[i].input].port->name);
        if (given)
            TRY(cache_load(*cache, i, given, err));
    }
    return OK;
}

Status check_room(const Engine *engine, int64_t tokens, Error *err)
{
    int64_t slots = engine->parts.main.decoder->most_slots, limit = engine->pool.limit * engine->pool.page_tokens;
    if (tokens > slots)
        return fail(err, BAD_INPUT,
                    "a text of %" PRId64 " tokens can never fit: the model's cache is fixed at %" PRId64, tokens,
                    slots);
    if (tokens > limit)
        return fail(err, BAD_INPUT,
                    "a text of %" PRId64 " tokens can never fit: the cache holds %" PRId64 ". Raise --cache-tokens",
                    tokens, limit);
    return OK;
}
