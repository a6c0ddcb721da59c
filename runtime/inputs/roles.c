#include "runtime/inputs/roles.h"

#include <math.h>
#include <string.h>

enum { MOST_SEGMENTS = 16, CHANNEL_AXIS = 1, SCORES_RANK = 4 };
/* The strides of parallel branches multiply up to more than any model shrinks its input by. */
enum { WIDEST_STRIDE = 224, WIDEST_IMAGE_PATCH = 32, WIDEST_SOUND_PATCH = 2048 };

bool port_is_named(const Port *port, const char *part)
{
    return strcasestr(port->name, part);
}

/* For a cache whose way through the graph is hidden, as inside a function: past_key_values.0.key and present.0.key. */
static int64_t find_present_by_name(const Graph *graph, const Port *past)
{
    const char *ending = past->name + strcspn(past->name, "0123456789");
    for (size_t i = 0; port_is_named(past, "past") && !port_is_named(past, "encoder") && i < graph->outputs.count;
         i++) {
        const Port *output = &graph->outputs.items[i];
        if (port_is_named(output, "present") && strcmp(output->name + strcspn(output->name, "0123456789"), ending) == 0)
            return (int64_t)i;
    }
    return -1;
}

static Role role_of_integers(const Port *port, const Clues *clues, bool tokens_found)
{
    if (clues->chooses_branch)
        return ROLE_CACHE_FLAG;
    if (port->dtype == DTYPE_BOOL || (clues->is_summed && !clues->table_rows))
        return port->rank >= 2 ? ROLE_MASK : ROLE_DATA;
    if (clues->turns || port_is_named(port, "position"))
        return ROLE_POSITIONS;
    if (port_is_named(port, "input_ids") || (clues->table_rows && !tokens_found && clues->table_rows > MOST_SEGMENTS))
        return ROLE_TOKENS;
    if (port_is_named(port, "type") || port_is_named(port, "segment"))
        return ROLE_SEGMENTS;
    /* Of several lookups, the first is the tokens'. */
    if (clues->table_rows)
        return clues->table_rows > MOST_SEGMENTS ? ROLE_POSITIONS : tokens_found ? ROLE_SEGMENTS : ROLE_TOKENS;
    return port->rank >= 2 ? ROLE_MASK : ROLE_DATA;
}

static Role role_of_floats(const Port *port, const Clues *clues)
{
    if (port->rank >= 3 && clues->present >= 0)
        return ROLE_CACHE;
    if (port->rank < 2 || clues->width || clues->convolution)
        return ROLE_DATA;
    return port_is_named(port, "mask") ? ROLE_MASK : ROLE_DATA;
}

static int64_t stride_of(const Node *convolution)
{
    size_t count = 0;
    const int64_t *strides = node_ints(convolution, "strides", &count);
    return count && strides[0] > 0 && strides[0] <= WIDEST_STRIDE ? strides[0] : 1;
}

/* The rows of a table that is added to the patches, one for each and perhaps some for class tokens; or 0. */
static int64_t count_position_rows(const Graph *graph, int64_t channels)
{
    FOR_EACH_NODE (node, graph) {
        for (int i = 0; node_is(node, "Add") && i < node->input_count; i++) {
            const Tensor *table = stored_tensor(node->inputs[i]);
            if (table && table->rank >= 2 && table->dims[table->rank - 1] == channels &&
                table->dims[table->rank - 2] > 1)
                return table->dims[table->rank - 2];
        }
    }
    return 0;
}

/* An image or a sound must have as many patches as the model has positions for. */
static void size_by_convolution(const Graph *graph, const Node *convolution, InputRole *input)
{
    const Tensor *kernel = stored_tensor(convolution->inputs[1]);
    int rank = input->port->rank;
    if (kernel->rank != rank || rank <= FIRST_SPATIAL_AXIS || node_int(convolution, "group", 1) != 1)
        return;
    double patches = (double)count_position_rows(graph, kernel->dims[0]), stride = 1;
    FOR_EACH_NODE (node, graph)
        stride *= node_is(node, "Conv") ? (double)stride_of(node) : 1;
    double side = floor(pow(patches, 1.0 / (rank - FIRST_SPATIAL_AXIS))) * stride;
    if (input->sizes[CHANNEL_AXIS] < 0)
        input->sizes[CHANNEL_AXIS] = kernel->dims[1];
    for (int axis = FIRST_SPATIAL_AXIS; axis < rank; axis++) {
        if (input->sizes[axis] < 0 && side >= 1 && side <= INT32_MAX)
            input->sizes[axis] = (int64_t)side;
        if (input->sizes[axis] < 0)
            input->patch =
                (int64_t)fmin(stride, rank > FIRST_SPATIAL_AXIS + 1 ? WIDEST_IMAGE_PATCH : WIDEST_SOUND_PATCH);
    }
}

static MaskSense sense_of_mask(const Port *port)
{
    MaskSense sense = find_mask_sense(port->value);
    if (!dtype_is_float(port->dtype))
        return sense == SENSE_ONE_HIDES ? sense : SENSE_ZERO_HIDES;
    return sense ? sense : port->rank == SCORES_RANK ? SENSE_ADDED : SENSE_ZERO_HIDES;
}

int last_free_axis(const InputRole *input)
{
    for (int axis = input->port->rank - 1; axis > 0; axis--)
        if (input->sizes[axis] < 0)
            return axis;
    return -1;
}

static InputRole find_role(Arena *arena, const Graph *graph, const Port *port, bool tokens_found)
{
    InputRole input = {port, ROLE_DEFAULTED, .token_axis = -1};
    memcpy(input.sizes, port->sizes, sizeof input.sizes);
    if (port->value->initializer)
        return input;
    Clues clues = find_clues(arena, graph, port->value);
    if (clues.present < 0)
        clues.present = find_present_by_name(graph, port);
    bool is_float = dtype_is_float(port->dtype);
    input.role = is_float ? role_of_floats(port, &clues) : role_of_integers(port, &clues, tokens_found);
    input.table_rows = clues.table_rows;
    input.marks = clues.marks;
    input.gives_lengths = clues.gives_lengths;
    if (input.role == ROLE_MASK)
        input.sense = sense_of_mask(port);
    input.present = input.role == ROLE_CACHE ? (size_t)clues.present : 0;
    if (input.role == ROLE_DATA && clues.convolution)
        size_by_convolution(graph, clues.convolution, &input);
    if (input.role == ROLE_DATA && clues.width && port->rank > 1 && input.sizes[port->rank - 1] < 0)
        input.sizes[port->rank - 1] = clues.width;
    if ((input.role == ROLE_DATA && !input.patch) || input.role == ROLE_CACHE)
        input.token_axis = last_free_axis(&input);
    if (input.role == ROLE_CACHE && input.token_axis < 0)
        input.token_axis = port->rank - 2;
    return input;
}

static void find_fixed_sizes(Roles *roles)
{
    const InputRole *tokens = roles_first(roles, ROLE_TOKENS), *cache = roles_first(roles, ROLE_CACHE);
    const InputRole *leader = tokens ? tokens : roles_first(roles, ROLE_DATA);
    bool has_rows = leader && leader->port->rank >= 2;
    roles->batch = has_rows ? leader->sizes[0] : -1;
    roles->length = has_rows && tokens ? tokens->sizes[tokens->port->rank - 1] : -1;
    roles->past = cache ? cache->sizes[cache->token_axis] : 0;
    const InputRole *mask = roles_first(roles, ROLE_MASK);
    if (!tokens && !cache && mask)
        roles->length = mask->sizes[mask->port->rank - 1];
}

Roles roles_find(Arena *arena, const Graph *graph)
{
    InputRole *inputs = NEW_ARRAY(arena, InputRole, graph->inputs.count);
    Roles roles = {inputs, graph->inputs.count};
    bool tokens_found = false;
    for (size_t i = 0; i < roles.count; i++) {
        inputs[i] = find_role(arena, graph, &graph->inputs.items[i], tokens_found);
        tokens_found |= inputs[i].role == ROLE_TOKENS;
    }
    find_fixed_sizes(&roles);
    return roles;
}

void roles_learn_sizes(Arena *arena, Roles *roles)
{
    InputRole *inputs = arena_copy(arena, roles->inputs, roles->count * sizeof *inputs);
    for (InputRole *input = inputs; input < inputs + roles->count; input++) {
        const Value *value = input->port->value;
        if (input->role != ROLE_CACHE || value->type.rank != input->port->rank)
            continue;
        InputRole learned = *input;
        for (int axis = 1; axis < value->type.rank; axis++)
            if (dim_is_constant(value_dim(value, axis)))
                learned.sizes[axis] = value_dim(value, axis).constant;
        learned.token_axis = last_free_axis(&learned);
        *input = learned.token_axis < 0 ? *input : learned;
    }
    roles->inputs = inputs;
    find_fixed_sizes(roles);
}

const InputRole *roles_first(const Roles *roles, Role role)
{
    for (size_t i = 0; i < roles->count; i++)
        if (roles->inputs[i].role == role)
            return &roles->inputs[i];
    return NULL;
}

const InputRole *roles_cache_of_output(const Roles *roles, size_t output)
{
    for (size_t i = 0; i < roles->count; i++)
        if (roles->inputs[i].role == ROLE_CACHE && roles->inputs[i].present == output)
            return &roles->inputs[i];
    return NULL;
}
