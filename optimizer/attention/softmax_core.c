/* Reads a block that is spelled out around a Softmax, from the product with the values backwards. */

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"

enum { MAX_STEPS = 12, MAX_HEAD_AXES = 2 };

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

const Node *block_end(const Rewrite *rw, const Node *node)
{
    if (node->op && node_is(node, "Attention"))
        return node;
    if (!node->op || !node_is(node, "Softmax"))
        return NULL;
    int operand;
    const Node *sum = weighted_sum_after(rw->flow, node, &operand);
    return sum ? sum : score_product(rw->flow, node->inputs[0]) ? node : NULL;
}

/* How the leading axes of the result are read. */
typedef struct {
    Dim batch, length;
    int64_t heads[2]; /* groups, and heads in each */
    enum { OWN_AXES, MEMBERS_BEFORE_LENGTH, HEADS_AFTER_LENGTH, HEADS_IN_BATCH } packing;
    int later_batch_axes; /* such as blocks of tokens or frames of a clip, which count as rows */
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

/* Before the matrices, the last axes of a fixed size are the heads, and all others the batch. */
static int list_readings(const Rewrite *rw, const Value *result, bool by_channel, Reading *readings)
{
    int rank = result->type.rank, count = 0, batch_axes = rank > 2 ? rank - 2 : 0;
    while (batch_axes > 1 && batch_axes > rank - 2 - MAX_HEAD_AXES &&
           dim_is_constant(value_dim(result, batch_axes - 1)))
        batch_axes--;
    Dim batch = dim_resolve(dim_product(batch_axes, result->type.dims)),
        length = value_dim(result, by_channel ? -1 : -2);
    int64_t heads[2] = {1, 1}, folded = by_channel || batch_axes > 1 ? 1 : common_factor(length);
    for (int axis = batch_axes; axis < rank - 2; axis++)
        heads[axis - batch_axes] = value_dim(result, axis).constant;
    Dim unfolded = dim_div(length, dim_of(folded));
    if (folded > 1 && rank <= 4)
        readings[count++] = (Reading){batch, unfolded, {heads[0], folded}, MEMBERS_BEFORE_LENGTH};
    if (folded > 1 && rank == 3)
        readings[count++] = (Reading){batch, unfolded, {1, folded}, HEADS_AFTER_LENGTH};
    if (rank == 3 && heads_in(rw, batch) > 1 && folded == 1) {
        int64_t in_batch = heads_in(rw, batch);
        readings[count++] = (Reading){dim_div(batch, dim_of(in_batch)), length, {in_batch, 1}, HEADS_IN_BATCH};
    }
    readings[count++] = (Reading){batch, length, {heads[0], heads[1]}, OWN_AXES, batch_axes > 1 ? batch_axes - 1 : 0};
    return count;
}

static Element result_element(const Core *core, const Reading *reading)
{
    const Frame *frame = &core->scores.queries;
    int rank = core->output->type.rank;
    Element element = {core->output, {frame->row}};
    for (int axis = reading->later_batch_axes; axis > 0; axis--) {
        element.index[axis] = dim_mod(element.index[0], value_dim(core->output, axis));
        element.index[0] = dim_div(element.index[0], value_dim(core->output, axis));
    }
    element.index[reading->later_batch_axes + 1] = frame->group;
    element.index[reading->later_batch_axes + 2] = frame->member;
    Dim position = frame->position;
    if (reading->packing == MEMBERS_BEFORE_LENGTH)
        position = dim_add(dim_mul(frame->member, frame->length), position);
    else if (reading->packing == HEADS_AFTER_LENGTH)
        position = dim_add(dim_mul(position, dim_of(frame->heads)), frame->member);
    else if (reading->packing == HEADS_IN_BATCH)
        element.index[0] = dim_add(dim_mul(frame->row, dim_of(frame->heads)), frame->group);
    element.index[rank - 2 + core->output_by_channel] = position;
    element.index[rank - 1 - core->output_by_channel] = core_value_channel(core);
    return element_of(core->output, element.index);
}

/* A sink's weight may be cut off, or meet a first or last value of zeros. */
typedef enum { ALL_VALUES, ZEROS_LAST, ZEROS_FIRST } Values;

static bool read_from_result(Rewrite *rw, Core *core, const Reading *reading, Values values, Obstacle *obstacle)
{
    Element result = result_element(core, reading), weight;
    Dim key = dim_add(core->scores.key, dim_of(values == ZEROS_FIRST));
    if (!product_operand(&result, core->output_by_channel, key, &weight) ||
        !product_operand(&result, !core->output_by_channel, key, &core->value))
        return obstruct(obstacle, core->output->producer, "the shapes of its operands are not known", "");
    if (values != ALL_VALUES) {
        Tracer *tracer = core->scores.queries.tracer;
        Element extra;
        product_operand(&result, !core->output_by_channel, values == ZEROS_FIRST ? dim_of(0) : core->scores.key_count,
                        &extra);
        const Term *zero = trace(tracer, extra);
        if (zero->kind != TERM_NUMBER || zero->number != 0)
            return false;
    }
    return read_weight_path(rw, core, weight, obstacle);
}

static bool has_keys_of(const Node *product, Dim key_count)
{
    return dim_equal(value_dim(product->outputs[0], -1), key_count) ||
           dim_equal(value_dim(product->outputs[0], -2), key_count);
}

int read_softmax_core(Rewrite *rw, Tracer *tracer, Node *softmax, Core readings[MAX_READINGS], Obstacle *obstacle)
{
    int weights;
    const Node *sum = weighted_sum_after(rw->flow, softmax, &weights);
    const Node *product = score_product(rw->flow, softmax->inputs[0]);
    if (!sum || node_float(sum, "alpha", 1) != 1)
        return obstruct(obstacle, softmax, "its result does not go straight into a product with the values", "");
    if (!product)
        return obstruct(obstacle, softmax, "its input is no scaled and masked product of queries and keys", "");

    /* With the weights on the right, the product has a row for each channel. */
    Reading ways[MAX_READINGS];
    int way_count = list_readings(rw, sum->outputs[0], weights == 1, ways), count = 0;
    obstruct(obstacle, sum, "the number or the size of the heads is not fixed",
             "Export the model with only the batch and the lengths dynamic.");
    for (int i = 0; i < way_count; i++) {
        bool is_read = false;
        for (Values values = ALL_VALUES; values <= ZEROS_FIRST && !is_read; values++) {
            Core *core = &readings[count];
            Dim key_count = dim_sub(product_inner_size(sum), dim_of(values != ALL_VALUES));
            *core = (Core){softmax, product, .output = sum->outputs[0], ways[i].packing == HEADS_AFTER_LENGTH,
                           weights == 1};
            is_read = (values == ALL_VALUES || has_keys_of(product, key_count)) &&
                      core_set_sizes(core, tracer, ways[i].batch, ways[i].length, key_count, ways[i].heads,
                                     product_inner_size(product), value_dim(core->output, -1 - weights)) &&
                      read_from_result(rw, core, &ways[i], values, obstacle);
        }
        count += is_read;
    }
    return count;
}
