/* Reads a block that is spelled out around a Softmax, from the product with the values backwards. */

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"

enum { MAX_STEPS = 12, BY_HEAD_RANK = 4 };

bool obstruct(Obstacle *obstacle, const Node *node, const char *reason, const char *advice)
{
    *obstacle = (Obstacle){node, reason, advice};
    return false;
}

static bool is_shown(const Value *value, int steps)
{
    for (const Use *use = value->uses; use; use = use->next) {
        const Value *copy = node_kind(use->node) == KIND_MOVER && steps ? node_output(use->node, 0) : NULL;
        if (use_is_graph_output(use) || (copy && is_shown(copy, steps - 1)))
            return true;
    }
    return false;
}

bool obstruct_as_shared(Obstacle *obstacle, const Value *shared, bool are_weights)
{
    const char *advice = are_weights ? "Export the model without the attention weights as an output."
                                     : "Export the model without the attention scores as an output.";
    return obstruct(obstacle, shared->producer,
                    are_weights ? "the attention weights have another reader, so they must be computed in full"
                                : "the scores have another reader, so they must be computed in full",
                    is_shown(shared, MAX_STEPS) ? advice : "");
}

bool core_set_sizes(Core *core, Tracer *tracer, Dim batch, Dim length, Dim key_count, const int64_t heads[2],
                    Dim head_size, Dim value_size)
{
    Dim all_heads = dim_mul(dim_of(heads[0]), dim_of(heads[1]));
    for (int i = 0; i < 2; i++) {
        Dim size = i ? value_size : head_size;
        if (!dim_is_constant(size) || size.constant < 1 || heads[i] < 1 ||
            dim_mul(all_heads, size).constant > MAX_COLUMNS)
            return false;
    }
    core->scores.queries = frame_create(tracer, batch, length, all_heads.constant, heads[1], head_size.constant);
    core->scores.key_count = key_count;
    core->scores.key = dim_index(tracer->pool, INDEX_KEY, key_count);
    core->value_size = value_size.constant;
    return true;
}

Dim core_value_channel(const Core *core)
{
    return dim_index(core->scores.queries.tracer->pool, INDEX_CHANNEL, dim_of(core->value_size));
}

/* Where(IsNaN(p), 0, p), as PyTorch writes it for rows that see no key. */
static bool is_nan_filter(const Node *node)
{
    double replacement;
    const Node *test = node_is(node, "Where") ? value_made_by(node->inputs[0], "IsNaN") : NULL;
    return test && test->inputs[0] == node->inputs[2] && value_scalar(node->inputs[1], &replacement) &&
           replacement == 0;
}

/* For a Where that chooses between the weights and 0, the input with the weights; otherwise 0. */
static int uncleared_input(const Node *node)
{
    double replacement;
    for (int input = 1; input <= 2 && node_is(node, "Where"); input++)
        if (value_scalar(node->inputs[3 - input], &replacement) && replacement == 0)
            return input;
    return 0;
}

static bool passes_weights_on(const Node *node)
{
    return is_layout(node) || is_float_cast(node) || uncleared_input(node);
}

/* The product that the Softmax's result goes into. `*shared` is the first value on the way with a second reader. */
static Node *weighted_sum_after(const Flow *flow, const Node *softmax, const Value **shared)
{
    const Value *value = node_output(softmax, 0);
    *shared = NULL;
    for (int step = 0; step < MAX_STEPS && value; step++) {
        Node *next = NULL;
        int readers = 0;
        for (const Use *use = value->uses; use; use = use->next) {
            Node *reader = use->node;
            readers += !node_is(reader, "IsNaN") || !is_nan_filter(value_only_reader(reader->outputs[0]));
            if (!use_is_graph_output(use) && reader->op && !is_plain_product(next) &&
                (is_plain_product(reader) || passes_weights_on(reader)))
                next = reader;
        }
        *shared = *shared || readers == 1 ? *shared : value;
        if (next && is_plain_product(next))
            return provenance_of(flow, next->inputs[next->inputs[0] == value]) != FROM_SIDE_DATA ? next : NULL;
        value = next ? node_output(next, 0) : NULL;
    }
    return NULL;
}

const Node *block_end(const Rewrite *rw, const Node *node)
{
    if (node->op && node_is(node, "Attention"))
        return node;
    if (!node->op || !node_is(node, "Softmax"))
        return NULL;
    const Value *shared;
    const Node *sum = weighted_sum_after(rw->flow, node, &shared);
    return sum ? sum : score_product(rw->flow, node->inputs[0]) ? node : NULL;
}

/* How the leading axes of the result are read. */
typedef struct {
    Dim batch, length;
    int64_t heads[2]; /* groups, and heads in each */
    enum { OWN_AXES, MEMBERS_BEFORE_LENGTH, HEADS_AFTER_LENGTH, HEADS_IN_BATCH } packing;
} Reading;

static int64_t common_factor(Dim dim)
{
    int64_t factor = dim.constant;
    for (int i = 0; dim.symbolic && i < dim.symbolic->count; i++) {
        for (int64_t other = dim.symbolic->terms[i].coefficient, rest; other > 0; factor = other, other = rest)
            rest = factor % other;
    }
    return dim.symbolic && factor > 1 ? factor : 1;
}

/* With fixed shapes nothing marks where the batch ends and the heads begin, but the model's own batch is a good guess.
 */
static int64_t heads_in(const Rewrite *rw, Dim rows)
{
    const Graph *graph = rw->model->graph;
    const Value *input = graph->inputs.count ? graph->inputs.items[0].value : NULL;
    Dim heads;
    if (dim_is_constant(rows) && input && input->type.rank > 0 && dim_divide_exactly(rows, value_dim(input, 0), &heads))
        return heads.constant;
    return common_factor(rows);
}

static int list_readings(const Rewrite *rw, const Value *result, Reading *readings)
{
    int rank = result->type.rank, count = 0;
    Dim batch = rank > 2 ? value_dim(result, 0) : dim_of(1), length = value_dim(result, -2);
    int64_t heads[2] = {1, 1}, folded = common_factor(length);
    for (int axis = 1; axis < rank - 2; axis++) {
        if (axis > 2 || !dim_is_constant(value_dim(result, axis)))
            return 0;
        heads[axis - 1] = value_dim(result, axis).constant;
    }
    Dim unfolded = dim_div(length, dim_of(folded));
    if (folded > 1 && rank <= 4)
        readings[count++] = (Reading){batch, unfolded, {heads[0], folded}, MEMBERS_BEFORE_LENGTH};
    if (folded > 1 && rank == 3)
        readings[count++] = (Reading){batch, unfolded, {1, folded}, HEADS_AFTER_LENGTH};
    if (rank == 3 && heads_in(rw, batch) > 1 && folded == 1) {
        int64_t in_batch = heads_in(rw, batch);
        readings[count++] = (Reading){dim_div(batch, dim_of(in_batch)), length, {in_batch, 1}, HEADS_IN_BATCH};
    }
    readings[count++] = (Reading){batch, length, {heads[0], heads[1]}, OWN_AXES};
    return count;
}

static Element result_element(const Core *core, const Reading *reading)
{
    const Frame *frame = &core->scores.queries;
    int rank = core->output->type.rank;
    Element element = {core->output, {frame->row, frame->group, frame->member}};
    Dim position = frame->position;
    if (reading->packing == MEMBERS_BEFORE_LENGTH)
        position = dim_add(dim_mul(frame->member, frame->length), position);
    else if (reading->packing == HEADS_AFTER_LENGTH)
        position = dim_add(dim_mul(position, dim_of(frame->heads)), frame->member);
    else if (reading->packing == HEADS_IN_BATCH)
        element.index[0] = dim_add(dim_mul(frame->row, dim_of(frame->heads)), frame->group);
    element.index[rank - 2] = position;
    element.index[rank - 1] = core_value_channel(core);
    return element_of(core->output, element.index);
}

/* The sum over keys must run along the Softmax's axis, whole, and along nothing else. */
static bool normalises_over_keys(const Core *core, const Element *weight)
{
    const Atom *key = dim_atom(core->scores.key);
    int rank = weight->value->type.rank, axis = axis_attribute(core->anchor, -1, rank);
    for (int i = 0; i < rank; i++)
        if (i == axis ? !dim_equal(weight->index[i], core->scores.key) : key && dim_mentions(weight->index[i], key))
            return false;
    return axis >= 0 && dim_equal(value_dim(weight->value, axis), core->scores.key_count);
}

static bool read_from_result(Rewrite *rw, Core *core, const Reading *reading, Obstacle *obstacle)
{
    const Node *sum = core->output->producer;
    Element result = result_element(core, reading), weight;
    if (!product_operand(&result, 0, core->scores.key, &weight) ||
        !product_operand(&result, 1, core->scores.key, &core->value))
        return obstruct(obstacle, sum, "the shapes of its operands are not known", "");
    while (weight.value->producer != core->anchor) {
        const Node *node = weight.value->producer;
        core->zeroes_dead_rows |= is_nan_filter(node);
        if (!node || !passes_weights_on(node))
            return obstruct(obstacle, sum, "the weights are not its left operand", "");
        if (uncleared_input(node) && !is_nan_filter(node)) {
            if (core->cleared.value || !element_of_input(&weight, 0, &core->cleared))
                return obstruct(obstacle, node, "it sets some weights to 0", "");
            core->cleared_if = uncleared_input(node) == 2;
        }
        if (is_layout(node) ? !step_back(core->scores.queries.tracer, &weight)
                            : !element_of_input(&weight, uncleared_input(node), &weight))
            return obstruct(obstacle, node, "the shape of the weights is not known here", "");
    }
    if (!normalises_over_keys(core, &weight))
        return obstruct(obstacle, core->anchor, "it does not normalise over the keys that the values are summed over",
                        "");
    return read_score_path(rw, core, element_of(core->anchor->inputs[0], weight.index), obstacle);
}

int read_softmax_core(Rewrite *rw, Tracer *tracer, Node *softmax, Core readings[MAX_READINGS], Obstacle *obstacle)
{
    const Value *shared;
    const Node *sum = weighted_sum_after(rw->flow, softmax, &shared);
    const Node *product = score_product(rw->flow, softmax->inputs[0]);
    if (!sum || node_float(sum, "alpha", 1) != 1)
        return obstruct(obstacle, softmax, "its result does not go straight into a product with the values", "");
    if (!product)
        return obstruct(obstacle, softmax, "its input is no scaled and masked product of queries and keys", "");
    if (shared)
        return obstruct_as_shared(obstacle, shared, true);

    Reading ways[MAX_READINGS];
    int way_count = list_readings(rw, sum->outputs[0], ways), count = 0;
    if (!way_count && sum->outputs[0]->type.rank > BY_HEAD_RANK)
        return obstruct(obstacle, sum, "it has an axis beside those of rows, heads and tokens", "");
    obstruct(obstacle, sum, "the number or the size of the heads is not fixed",
             "Export the model with only the batch and the lengths dynamic.");
    for (int i = 0; i < way_count; i++) {
        Core *core = &readings[count];
        *core = (Core){softmax, .output = sum->outputs[0], .output_by_token = ways[i].packing == HEADS_AFTER_LENGTH};
        count += core_set_sizes(core, tracer, ways[i].batch, ways[i].length, product_inner_size(sum), ways[i].heads,
                                product_inner_size(product), value_dim(core->output, -1)) &&
                 read_from_result(rw, core, &ways[i], obstacle);
    }
    return count;
}
