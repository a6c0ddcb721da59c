#include "runtime/generation/decoder.h"

#include "runtime/generation/evidence.h"
#include "runtime/generation/splitting.h"

#include <inttypes.h>
#include <string.h>

enum { SCORES_RANK = 4, VOCABULARY_SLACK = 8 };

static const struct {
    const char *word;
    Role role;
    MaskSense sense;
} role_words[] = {
    {"tokens", ROLE_TOKENS},
    {"positions", ROLE_POSITIONS},
    {"mask", ROLE_MASK, SENSE_ZERO_HIDES},
    {"padding", ROLE_MASK, SENSE_ONE_HIDES},
    {"bias", ROLE_MASK, SENSE_ADDED},
    {"source-mask", ROLE_SOURCE_MASK, SENSE_ZERO_HIDES},
    {"zeros", ROLE_SEGMENTS},
    {"past-length", ROLE_PAST_LENGTH},
    {"total-length", ROLE_TOTAL_LENGTH},
    {"last-slot", ROLE_LAST_SLOT},
    {"has-past", ROLE_CACHE_FLAG},
    {"given", ROLE_DATA},
};

typedef struct {
    Arena *arena;
    const Graph *graph;
    Decoder *decoder;
    InputRole *inputs;
    CacheKind *kinds;
    Clues *clues;
    bool *is_settled; /* by input */
    Error *err;
} Reading;

/* What follows "past_key_values", "past" or "present". */
static const char *name_of_state(const char *name)
{
    static const char *const prefixes[] = {"past_key_values", "present_key_values", "past", "present"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return name + strlen(prefixes[i]);
    return NULL;
}

size_t find_present_by_convention(const Graph *graph, const char *input)
{
    const char *state = name_of_state(input);
    for (size_t i = 0; state && i < graph->outputs.count; i++) {
        const char *other = name_of_state(graph->outputs.items[i].name);
        if (other && strcmp(other, state) == 0)
            return i;
    }
    return NO_OUTPUT;
}

static void settle(const Reading *r, size_t index, Role role)
{
    r->inputs[index].role = role;
    r->is_settled[index] = true;
}

static void settle_state(const Reading *r, size_t index, size_t present, bool is_written_once)
{
    InputRole *input = &r->inputs[index];
    settle(r, index, ROLE_CACHE);
    input->present = present;
    input->token_axis = last_free_axis(input);
    r->kinds[index] = is_written_once ? CACHE_WRITTEN_ONCE : input->token_axis < 0 ? CACHE_REPLACED : CACHE_GROWING;
}

static Status declare(const Reading *r, PortRole declared)
{
    const Graph *graph = r->graph;
    int64_t input = graph_find_input(graph, declared.port);
    if (strcmp(declared.role, "logits") == 0) {
        r->decoder->logits = (size_t)graph_find_output(graph, declared.port);
        return r->decoder->logits == NO_OUTPUT ? fail(r->err, BAD_USAGE, "port: there is no output '%s'", declared.port)
                                               : OK;
    }
    if (input < 0)
        return fail(r->err, BAD_USAGE, "port: there is no input '%s'", declared.port);
    const char *words = "logits";
    for (size_t i = 0; i < COUNT_OF(role_words); i++) {
        words = arena_printf(r->arena, "%s, %s", words, role_words[i].word);
        if (strcmp(declared.role, role_words[i].word) == 0) {
            settle(r, (size_t)input, role_words[i].role);
            r->inputs[input].sense = role_words[i].sense;
            return OK;
        }
    }
    size_t present = (size_t)graph_find_output(graph, declared.role);
    if (present == NO_OUTPUT)
        return fail(r->err, BAD_USAGE, "port: '%s' is neither an output nor one of %s", declared.role, words);
    settle_state(r, (size_t)input, present, false);
    return OK;
}

static bool has_branch_flag(const Reading *r)
{
    for (size_t i = 0; i < r->graph->inputs.count; i++)
        if (r->inputs[i].role == ROLE_CACHE_FLAG)
            return true;
    return false;
}

/* A merged decoder makes its cross-attention's keys in the branch that has no past, and reads them in the other. */
static void find_state(const Reading *r, size_t index)
{
    const Port *port = r->inputs[index].port;
    if (!dtype_is_float(port->dtype) || port->rank < 2)
        return;
    int64_t proved = r->clues[index].present >= 0 ? r->clues[index].present : find_overwritten(port->value);
    size_t named = find_present_by_convention(r->graph, port->name);
    if (proved >= 0)
        settle_state(r, index, (size_t)proved, false);
    else if (port_is_named(port, "past") && port_is_named(port, "encoder"))
        settle_state(r, index, has_branch_flag(r) ? named : NO_OUTPUT, true);
    else if (named != NO_OUTPUT)
        settle_state(r, index, named, false);
}

static int64_t width_of_output(const Graph *graph, size_t index)
{
    const Port *port = &graph->outputs.items[index];
    const Value *value = graph_output(graph, index);
    if (value->type.rank > 0 && dim_is_constant(value_dim(value, -1)))
        return value_dim(value, -1).constant;
    return port->rank > 0 ? port->sizes[port->rank - 1] : -1;
}

/* Either may be padded, or have a few special tokens more. */
static bool fits_table(int64_t width, int64_t rows)
{
    return rows > 0 && width > 0 && imaxabs(width - rows) <= rows / VOCABULARY_SLACK + 1;
}

static bool may_be_tokens(const Reading *r, size_t index)
{
    const InputRole *input = &r->inputs[index];
    if (r->is_settled[index])
        return input->role == ROLE_TOKENS;
    return dtype_is_integer(input->port->dtype) && input->port->rank == 2 && !r->clues[index].turns;
}

static bool scores_a_vocabulary(const Reading *r, size_t output)
{
    for (size_t i = 0; i < r->graph->inputs.count; i++)
        if (may_be_tokens(r, i) && fits_table(width_of_output(r->graph, output), r->inputs[i].table_rows))
            return is_projected(graph_output(r->graph, output));
    return false;
}

/* The only one that the graph proves, or else the only one of the usual name. */
typedef struct {
    size_t proved, named;
    int proved_count, named_count;
} Choice;

static void consider(Choice *choice, size_t index, bool is_proved, bool has_usual_name)
{
    choice->proved = is_proved ? index : choice->proved;
    choice->proved_count += is_proved;
    choice->named = has_usual_name ? index : choice->named;
    choice->named_count += has_usual_name;
}

static size_t chosen(const Choice *choice)
{
    return choice->proved_count == 1 ? choice->proved : choice->named_count == 1 ? choice->named : SIZE_MAX;
}

static Status find_logits(const Reading *r)
{
    Choice choice = {0};
    for (size_t i = 0; i < r->graph->outputs.count && r->decoder->logits == NO_OUTPUT; i++) {
        const Port *port = &r->graph->outputs.items[i];
        if (dtype_is_float(port->dtype) && !roles_cache_of_output(&r->decoder->roles, i))
            consider(&choice, i, scores_a_vocabulary(r, i), strcmp(port->name, "logits") == 0);
    }
    if (r->decoder->logits == NO_OUTPUT)
        r->decoder->logits = choice.named_count ? choice.named : chosen(&choice);
    if (r->decoder->logits != NO_OUTPUT)
        return OK;
    return fail(r->err, BAD_MODEL,
                "the model has %s output that is seen to hold logits over its vocabulary. If one "
                "does, say so with --port OUTPUT=logits",
                choice.proved_count ? "more than one" : "no");
}

static Status find_tokens(const Reading *r)
{
    Choice choice = {0};
    int64_t width = width_of_output(r->graph, r->decoder->logits);
    for (size_t i = 0; i < r->graph->inputs.count; i++)
        if (may_be_tokens(r, i))
            consider(&choice, i, fits_table(width, r->inputs[i].table_rows),
                     port_is_named(r->inputs[i].port, "input_ids"));
    size_t index = choice.named_count == 1 ? choice.named : chosen(&choice);
    if (!roles_first(&r->decoder->roles, ROLE_TOKENS) && index != SIZE_MAX)
        settle(r, index, ROLE_TOKENS);
    r->decoder->tokens = roles_first(&r->decoder->roles, ROLE_TOKENS);
    if (r->decoder->tokens && r->decoder->tokens->port->rank == 2)
        return OK;
    return fail(r->err, BAD_MODEL,
                "no input is seen to hold the token ids, shaped [batch, tokens]. If one does, say so "
                "with --port INPUT=tokens");
}

static bool spans_source(const Reading *r, const Port *mask)
{
    for (size_t i = 0; i < r->graph->inputs.count; i++) {
        const Port *other = r->inputs[i].port;
        bool is_source = r->inputs[i].role == ROLE_CACHE ? r->kinds[i] == CACHE_WRITTEN_ONCE
                                                         : dtype_is_float(other->dtype) && other->rank == 3;
        if (other != mask && is_source && shares_length(mask, other))
            return true;
    }
    return port_is_named(mask, "encoder");
}

static MaskSense sense_of(const Port *port)
{
    MaskSense sense = port->rank >= 2 ? find_mask_sense(port->value) : SENSE_UNKNOWN;
    if (sense == SENSE_ADDED && !(dtype_is_float(port->dtype) && port_is_named(port, "mask")))
        sense = SENSE_UNKNOWN;
    if (sense || port->rank < 2 || !port_is_named(port, "attention_mask"))
        return sense;
    return dtype_is_float(port->dtype) && port->rank == SCORES_RANK ? SENSE_ADDED : SENSE_ZERO_HIDES;
}

static Role role_of(const Reading *r, size_t index)
{
    InputRole *input = &r->inputs[index];
    const Port *port = input->port;
    bool is_integer = dtype_is_integer(port->dtype),
         has_free_length = port->rank > 0 && port->sizes[port->rank - 1] < 0;
    bool is_named_positions = is_integer && port_is_named(port, "position");
    Role length = is_integer && port->rank <= 1 && !(is_named_positions && has_free_length)
                      ? find_length_role(port->value)
                      : ROLE_DATA;
    if (length != ROLE_DATA)
        return length;
    if (is_named_positions || (is_integer && r->clues[index].turns))
        return ROLE_POSITIONS;
    if (is_integer && (port_is_named(port, "token_type") || port_is_named(port, "segment")))
        return ROLE_SEGMENTS;
    input->sense = input->table_rows ? SENSE_UNKNOWN : sense_of(port);
    return !input->sense ? ROLE_DATA : spans_source(r, port) ? ROLE_SOURCE_MASK : ROLE_MASK;
}

static void open_input(const Reading *r, size_t index)
{
    const Port *port = &r->graph->inputs.items[index];
    const Clues *clues = &r->clues[index];
    InputRole *input = &r->inputs[index];
    r->clues[index] = find_clues(r->arena, r->graph, port->value);
    *input = (InputRole){port, ROLE_DATA, clues->table_rows, .token_axis = -1, .gives_lengths = clues->gives_lengths};
    memcpy(input->sizes, port->sizes, sizeof input->sizes);
    for (int axis = 1; dtype_is_float(port->dtype) && port->value->type.rank == port->rank && axis < port->rank; axis++)
        if (dim_is_constant(value_dim(port->value, axis)))
            input->sizes[axis] = value_dim(port->value, axis).constant;
    if (port->value->initializer)
        settle(r, index, ROLE_DEFAULTED);
    else if (clues->chooses_branch && port->rank <= 1 && port_is_named(port, "cache"))
        settle(r, index, ROLE_CACHE_FLAG);
}

static Status find_sizes(const Reading *r)
{
    Decoder *decoder = r->decoder;
    Roles *roles = &decoder->roles;
    roles->batch = decoder->tokens->sizes[0];
    roles->length = decoder->tokens->sizes[1];
    if (roles->batch == 0 || roles->batch > 1 || roles->length == 0 || roles->length > 1)
        return fail(r->err, BAD_MODEL, "the model fixes its batch or its lengths, so it cannot follow a growing text");
    for (const InputRole *input = r->inputs; input < r->inputs + roles->count; input++) {
        int64_t slots = input->role == ROLE_MASK && input->port->rank > 0 ? input->sizes[input->port->rank - 1] : -1;
        if (slots >= 0 && slots < decoder->most_slots)
            decoder->most_slots = slots;
    }
    return OK;
}

static Status read_ports(const Reading *r, PortRoles declared)
{
    size_t count = r->graph->inputs.count;
    for (size_t i = 0; i < count; i++)
        open_input(r, i);
    for (size_t i = 0; i < declared.count; i++)
        TRY(declare(r, declared.items[i]));
    for (size_t i = 0; i < count; i++)
        if (!r->is_settled[i])
            find_state(r, i);
    TRY(find_logits(r));
    TRY(find_tokens(r));
    for (size_t i = 0; i < count; i++)
        if (!r->is_settled[i])
            settle(r, i, role_of(r, i));
    return find_sizes(r);
}

typedef struct {
    Arena *arena;
    PortRoles declared;
    Decoder *decoder;
} Opening;

static const bool *read_decoder(void *context, const Graph *graph)
{
    const Opening *opening = context;
    Arena *arena = opening->arena;
    Decoder *decoder = opening->decoder;
    size_t count = graph->inputs.count;
    Reading reading = {arena,
                       graph,
                       decoder,
                       NEW_ARRAY(arena, InputRole, count),
                       NEW_ARRAY(arena, CacheKind, count),
                       NEW_ARRAY(arena, Clues, count),
                       NEW_ARRAY(arena, bool, count),
                       &decoder->refusal};
    *decoder = (Decoder){{reading.inputs, count}, reading.kinds, .logits = NO_OUTPUT, .most_slots = INT32_MAX};
    if (read_ports(&reading, opening->declared) == OK && roles_first(&decoder->roles, ROLE_CACHE)) {
        decoder->why_whole = find_why_whole(arena, graph, decoder);
        decoder->why_unpacked = find_why_unpacked(arena, graph, decoder);
    }
    bool *is_state = NEW_ARRAY(arena, bool, graph->outputs.count);
    for (size_t i = 0; i < graph->outputs.count; i++)
        is_state[i] = roles_cache_of_output(&decoder->roles, i) ||
                      (decoder->refusal.status == OK && name_of_state(graph->outputs.items[i].name));
    return is_state;
}

void decoder_read_on_opening(Arena *arena, PortRoles declared, Decoder *decoder, SessionOptions *options)
{
    options->inspect = read_decoder;
    options->inspect_context = arena_copy(arena, &(Opening){arena, declared, decoder}, sizeof(Opening));
}
