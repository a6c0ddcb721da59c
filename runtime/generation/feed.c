/* The inputs of each run: what a request gave, what its encoder made, and what follows from its length. */

#include "runtime/generation/engine_state.h"

#include <string.h>

const Tensor *find_fed(const Feed *feed, const char *name)
{
    for (size_t i = 0; i < feed->count; i++)
        if (strcmp(feed->items[i].name, name) == 0)
            return &feed->items[i].tensor;
    return NULL;
}

static const InputRole *find_input(const Roles *roles, const char *name)
{
    for (size_t i = 0; roles && i < roles->count; i++)
        if (strcmp(roles->inputs[i].port->name, name) == 0)
            return &roles->inputs[i];
    return NULL;
}

static Status keep(Request *request, Feed *feed, const char *name, const Tensor *tensor, Error *err)
{
    if (find_fed(feed, name))
        return fail(err, BAD_INPUT, "input '%s' is given twice", name);
    NamedTensor copy = {name};
    TRY(tensor_copy(request->arena, tensor, &copy.tensor, err));
    VECTOR_PUSH(request->arena, *feed, copy);
    return OK;
}

static bool may_be_given(const InputRole *input)
{
    return input->role == ROLE_DATA || input->role == ROLE_DEFAULTED || input->role == ROLE_SOURCE_MASK ||
           (input->role == ROLE_CACHE && input->present == NO_OUTPUT);
}

static const Roles *first_step_roles(const EngineParts *parts)
{
    return parts->first_step.session ? &parts->first_step.decoder->roles : NULL;
}

static Status take_input(const EngineParts *parts, Request *request, const NamedTensor *given, Error *err)
{
    if (given->on_device)
        return fail(err, BAD_INPUT, "input '%s' is on a GPU, but a request takes its inputs from the host",
                    given->name);
    const InputRole *input = find_input(parts->encoder_roles, given->name);
    if (input)
        return keep(request, &request->for_encoder, input->port->name, &given->tensor, err);
    input = find_input(&parts->main.decoder->roles, given->name);
    input = input ? input : find_input(first_step_roles(parts), given->name);
    if (!input)
        return fail(err, BAD_INPUT, "the model has no input named '%s'", given->name);
    if (!may_be_given(input))
        return fail(err, BAD_INPUT, "generation feeds the input '%s' itself. To give it, say --port %s=given",
                    given->name, given->name);
    return keep(request, &request->for_decoder, input->port->name, &given->tensor, err);
}

static Status take_source(const EngineParts *parts, Request *request, TokenList source, Error *err)
{
    const InputRole *ids = parts->encoder ? roles_first(parts->encoder_roles, ROLE_TOKENS) : NULL;
    if (!ids)
        return fail(err, BAD_USAGE, "a source text needs an encoder that takes token ids");
    Tensor tensor = {DTYPE_INT64, 2, {1, (int64_t)source.count}, (void *)source.tokens};
    return keep(request, &request->for_encoder, ids->port->name, &tensor, err);
}

/* The decoder's input for the encoder's first output: the only one of that form that nothing else gives. */
static const InputRole *find_states_input(const Roles *roles, const Request *request)
{
    const InputRole *found = NULL;
    for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++) {
        if (input->role != ROLE_DATA || !dtype_is_float(input->port->dtype) || input->port->rank != 3 ||
            find_fed(&request->for_decoder, input->port->name))
            continue;
        if (found)
            return NULL;
        found = input;
    }
    return found;
}

static Status require_decoder_inputs(const EngineParts *parts, const Roles *roles, const Request *request, Error *err)
{
    const InputRole *encoded = parts->encoder ? find_states_input(roles, request) : NULL;
    for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++) {
        const char *name = input->port->name;
        if (input == encoded || find_fed(&request->for_decoder, name))
            continue;
        if (input->role == ROLE_DATA)
            return fail(err, BAD_MODEL,
                        "the model also needs the input '%s', which a prompt does not give and whose role the graph "
                        "does not prove. Give it by name%s, or say what it is with --port %s=ROLE",
                        name, input->port->rank == 3 ? " or from an --encoder" : "", name);
        if (input->role == ROLE_CACHE && input->present == NO_OUTPUT && !parts->first_step.session)
            return fail(err, BAD_MODEL,
                        "the model also needs the input '%s', which none of its runs makes. Name the model that does "
                        "with --first-step, or give it by name",
                        name);
    }
    return OK;
}

Status take_inputs(const Engine *engine, Request *request, const RequestOptions *options, Error *err)
{
    const EngineParts *parts = &engine->parts;
    for (size_t i = 0; i < options->input_count; i++)
        TRY(take_input(parts, request, &options->inputs[i], err));
    request->gave_decoder_inputs = request->for_decoder.count > 0;
    if (options->source.count)
        TRY(take_source(parts, request, options->source, err));
    for (size_t i = 0; parts->encoder && i < parts->encoder_roles->count; i++) {
        const InputRole *input = &parts->encoder_roles->inputs[i];
        if ((input->role == ROLE_TOKENS || input->role == ROLE_DATA) &&
            !find_fed(&request->for_encoder, input->port->name))
            return fail(err, BAD_INPUT, "the encoder needs the input '%s'. Give it by name%s", input->port->name,
                        input->role == ROLE_TOKENS ? " or with --source" : "");
    }
    if (parts->first_step.session)
        TRY(require_decoder_inputs(parts, first_step_roles(parts), request, err));
    return require_decoder_inputs(parts, &parts->main.decoder->roles, request, err);
}

/* That of token ids if there are any, and otherwise that of the first states: [1, length, channels]. */
static int64_t source_length(const Feed *feed)
{
    int64_t length = 0;
    for (size_t i = feed->count; i-- > 0;) {
        const Tensor *tensor = &feed->items[i].tensor;
        if (tensor->rank == 2 && dtype_is_integer(tensor->dtype))
            return tensor->dims[1];
        length = tensor->rank >= 3 ? tensor->dims[tensor->rank - 2] : length;
    }
    return length;
}

/* A mask that the encoder was given hides the same states from the decoder. */
static Status pass_on_mask(const Engine *engine, Request *request, const Roles *roles, int64_t length, Error *err)
{
    const InputRole *from = roles_first(engine->parts.encoder_roles, ROLE_MASK),
                    *to = roles_first(roles, ROLE_SOURCE_MASK);
    const Tensor *given = from ? find_fed(&request->for_encoder, from->port->name) : NULL;
    if (!to || find_fed(&request->for_decoder, to->port->name))
        return OK;
    NamedTensor mask = {to->port->name};
    TRY(make_up_input(roles, to, &(Batch){1, length}, request->arena, &mask.tensor, err));
    for (int64_t i = 0; given && tensor_same_shape(given, &mask.tensor) && i < tensor_count(given); i++)
        store_double(mask.tensor.dtype, mask.tensor.data, i,
                     mask_element(to, tensor_double(given, i) == mask_element(from, true)));
    VECTOR_PUSH(request->arena, request->for_decoder, mask);
    return OK;
}

static Status pass_on_states(const Engine *engine, Request *request, const Roles *roles, const Tensor *states,
                             Error *err)
{
    const InputRole *input = find_states_input(roles, request);
    if (input)
        TRY(keep(request, &request->for_decoder, input->port->name, states, err));
    return pass_on_mask(engine, request, roles, states->dims[1], err);
}

Status encode(const Engine *engine, Request *request, Error *err)
{
    const EngineParts *parts = &engine->parts;
    const Roles *roles = parts->encoder_roles;
    if (!parts->encoder || request->is_encoded)
        return OK;
    Feed feed = {0};
    for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++) {
        const Tensor *given = find_fed(&request->for_encoder, input->port->name);
        NamedTensor fed = {input->port->name, given ? *given : (Tensor){0}};
        if (!given && input->role == ROLE_DEFAULTED)
            continue;
        if (!given)
            TRY(make_up_input(roles, input, &(Batch){1, source_length(&request->for_encoder)}, engine->step_arena,
                              &fed.tensor, err));
        VECTOR_PUSH(engine->step_arena, feed, fed);
    }
    RunResult result;
    if (session_run(parts->encoder, &(Run){feed.items, feed.count}, &result, err) != OK)
        return add_context(err, "the encoder");
    const Tensor *states = result.output_count ? &result.outputs[0].tensor : NULL;
    if (!states || states->rank != 3 || states->dims[0] != 1)
        return fail(err, BAD_INPUT,
                    "the encoder's first output must be the states of one source: [1, length, channels]");
    if (parts->first_step.session)
        TRY(pass_on_states(engine, request, first_step_roles(parts), states, err));
    TRY(pass_on_states(engine, request, &parts->main.decoder->roles, states, err));
    request->is_encoded = true;
    return OK;
}

static bool have_same_shapes(const Feed *a, const Feed *b)
{
    for (size_t i = 0; i < a->count; i++) {
        const Tensor *own = &a->items[i].tensor, *other = find_fed(b, a->items[i].name);
        if (!other || own->dtype != other->dtype || !tensor_same_shape(own, other))
            return false;
    }
    return a->count == b->count;
}

/* One that fails in the encoder does so again when its own turn comes. */
bool can_stack_inputs(const Engine *engine, const Request *first, Request *other)
{
    if (first->gave_decoder_inputs || other->gave_decoder_inputs)
        return false;
    for (size_t i = 0; i < first->for_decoder.count; i++) {
        const InputRole *input = find_input(&engine->parts.main.decoder->roles, first->for_decoder.items[i].name);
        if (!input || input->port->rank < 1 || input->port->sizes[0] >= 0)
            return false;
    }
    return have_same_shapes(&first->for_encoder, &other->for_encoder) && encode(engine, other, &(Error){0}) == OK &&
           have_same_shapes(&first->for_decoder, &other->for_decoder);
}

const Request *stack_inputs(Arena *arena, Request *const *requests, size_t count)
{
    Request *joint = NEW(arena, Request);
    const Feed *first = &requests[0]->for_decoder;
    for (const NamedTensor *input = first->items; input < first->items + first->count; input++) {
        const size_t bytes = tensor_bytes(&input->tensor);
        Tensor rows = input->tensor;
        rows.dims[0] *= (int64_t)count;
        rows = *tensor_create(arena, rows.dtype, rows.rank, rows.dims, NULL);
        for (size_t row = 0; row < count; row++)
            memcpy((char *)rows.data + row * bytes, find_fed(&requests[row]->for_decoder, input->name)->data, bytes);
        VECTOR_PUSH(arena, joint->for_decoder, (NamedTensor){input->name, rows});
    }
    return joint;
}

Status feed_step(const Engine *engine, const Decoder *decoder, const Request *request, const Batch *batch, Feed *feed,
                 NamedTensor **ids, Error *err)
{
    const Roles *roles = &decoder->roles;
    bool has_cache = decoder == engine->parts.main.decoder;
    Batch own = *batch, source = {batch->batch, source_length(&request->for_decoder)};
    own.fills_from_start = true;
    *feed = (Feed){NEW_ARRAY(engine->step_arena, NamedTensor, roles->count), 0, roles->count};
    *ids = feed->items;
    for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++) {
        const Tensor *given = find_fed(&request->for_decoder, input->port->name);
        NamedTensor fed = {input->port->name, given ? *given : (Tensor){0}};
        if ((input->role == ROLE_CACHE && has_cache) || (!given && input->role == ROLE_DEFAULTED))
            continue;
        if (!given)
            TRY(make_up_input(roles, input, input->role == ROLE_SOURCE_MASK ? &source : &own, engine->step_arena,
                              &fed.tensor, err));
        *ids = input == decoder->tokens ? &feed->items[feed->count] : *ids;
        feed->items[feed->count++] = fed;
    }
    return OK;
}

Status run_first_step(Engine *engine, const Request *request, Cache *cache, Tensor *logits, Error *err)
{
    const DecoderModel *first = &engine->parts.first_step;
    Feed feed;
    NamedTensor *ids;
    TRY(feed_step(engine, first->decoder, request, &(Batch){1, request->prompt_length}, &feed, &ids, err));
    if (tensor_count(&ids->tensor) != request->prompt_length)
        return fail(err, BAD_INPUT, "the model for the first step takes only one token");
    convert_elements(DTYPE_INT64, request->text.items, ids->tensor.dtype, ids->tensor.data, request->prompt_length);
    RunResult result;
    Run run = {feed.items, feed.count, .last_position_only = true, .logits = &first->decoder->logits};
    if (session_run(first->session, &run, &result, err) != OK)
        return add_context(err, "the model for the first step");
    for (size_t i = 0; i < engine->states.count; i++) {
        const char *name = engine->parts.main.decoder->roles.inputs[engine->states.items[i].input].port->name;
        size_t present = find_present_by_convention(session_graph(first->session), name);
        if (present != NO_OUTPUT)
            TRY(cache_load(cache, i, &result.outputs[present].tensor, err));
        else if (!find_fed(&request->for_decoder, name))
            return fail(err, BAD_MODEL, "the model for the first step has no output named as the present of '%s'",
                        name);
    }
    *logits = result.logits;
    engine->tokens_computed += request->prompt_length;
    return OK;
}
