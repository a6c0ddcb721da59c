#include "runtime/stored_keys.h"

#include "ops/op.h"
#include "simplify/builder.h"

#include <string.h>

enum { QUERY, KEY, VALUE, QKV_BIAS, PAST_KEY = 6, HALVES = 2 };
enum { TOKENS_RANK = 3, HEADS_RANK, SLOT_AXIS = 2, COLUMN_AXIS = 2 };

/* Columns of `source` that hold `heads` heads, each of which a Gather gives several times in a row. */
typedef struct {
    Value *source;
    int64_t first, size, heads;
} Repeated;

static bool find_repeated(const Value *tokens, int64_t heads, Repeated *found)
{
    const Node *gather = value_made_by(tokens, "Gather");
    const Tensor *columns = gather ? gather->inputs[1]->type.constant : NULL;
    if (!columns || columns->rank != 1 || node_int(gather, "axis", 0) != COLUMN_AXIS || columns->dims[0] < heads ||
        columns->dims[0] % heads)
        return false;
    int64_t size = columns->dims[0] / heads, first = tensor_integer(columns, 0), group = 1;
    while (group < heads && tensor_integer(columns, group * size) == first)
        group++;
    if (first < 0 || group == 1 || heads % group ||
        !dim_at_least(value_dim(gather->inputs[0], COLUMN_AXIS), dim_add(dim_of(first), dim_of(heads / group * size))))
        return false;
    for (int64_t i = 0; i < columns->dims[0]; i++)
        if (tensor_integer(columns, i) != first + i / size / group * size + i % size)
            return false;
    *found = (Repeated){gather->inputs[0], first, size, heads / group};
    return true;
}

static void take_groups(Builder *build, Node *node)
{
    Repeated halves[HALVES];
    for (int i = 0; i < HALVES; i++)
        if (!find_repeated(node->inputs[KEY + i], node_int(node, "num_heads", 0), &halves[i]) ||
            halves[i].heads != halves[0].heads)
            return;
    for (int i = 0; i < HALVES; i++) {
        const Repeated *half = &halves[i];
        node_set_input(
            node, KEY + i,
            build_slice(build, half->source, COLUMN_AXIS, half->first, half->first + half->heads * half->size));
    }
    /* The table's entry goes on refusing this attribute in a file. */
    Arena *arena = node->graph->model->arena;
    OpDef *grouped = arena_copy(arena, node->op, sizeof *grouped);
    grouped->attributes = arena_printf(arena, "%s kv_num_heads", grouped->attributes);
    node->op = grouped;
    node_set_int(node, "kv_num_heads", halves[0].heads);
}

/* The [batch, heads, tokens, size] that these tokens are a copy of, or NULL. */
static Value *find_by_head(const Value *tokens, int64_t heads)
{
    static const int64_t to_tokens[HEADS_RANK] = {0, 2, 1, 3};
    const Node *reshape = value_made_by(tokens, "Reshape");
    const Node *transpose = reshape ? value_made_by(reshape->inputs[0], "Transpose") : NULL;
    size_t rank = 0;
    const int64_t *order = transpose ? node_ints(transpose, "perm", &rank) : NULL;
    if (rank != HEADS_RANK || memcmp(order, to_tokens, sizeof to_tokens) != 0)
        return NULL;
    Value *source = transpose->inputs[0];
    bool fits = source->type.rank == HEADS_RANK && dim_equal(value_dim(source, 0), value_dim(tokens, 0)) &&
                dim_is(value_dim(source, 1), heads) &&
                dim_equal(value_dim(tokens, COLUMN_AXIS), dim_mul(dim_of(heads), value_dim(source, -1)));
    return fits ? source : NULL;
}

static bool take_by_head(Node *node)
{
    int64_t heads = node_int(node, "kv_num_heads", node_int(node, "num_heads", 0));
    Value *keys = find_by_head(node->inputs[KEY], heads), *values = find_by_head(node->inputs[VALUE], heads);
    if (!keys || !values)
        return false;
    node_set_input(node, KEY, keys);
    node_set_input(node, VALUE, values);
    return true;
}

/* It is the past and then this node's tokens, and nothing else reads it but as an output. */
static bool is_own_cache(const Node *node, const Value *present)
{
    const Node *concat = value_made_by(present, "Concat");
    if (!concat || concat->graph != node->graph || concat->input_count != 2 || !value_is_graph_output(present))
        return false;
    int64_t axis = node_int(concat, "axis", 0);
    for (const Use *use = present->uses; use; use = use->next)
        if (use->node != node && use->node != node->graph->sink)
            return false;
    return (axis == SLOT_AXIS || axis == SLOT_AXIS - HEADS_RANK) && concat->inputs[0]->type.rank == HEADS_RANK &&
           concat->inputs[1]->type.rank == HEADS_RANK &&
           dim_equal(value_dim(concat->inputs[1], SLOT_AXIS), value_dim(node->inputs[QUERY], 1));
}

static void take_cache(Node *node)
{
    Value *presents[HALVES] = {node->inputs[KEY], node->inputs[VALUE]};
    if (presents[0] == presents[1] || node_int(node, "unidirectional", 0) || !is_own_cache(node, presents[0]) ||
        !is_own_cache(node, presents[1]))
        return;
    for (int i = 0; i < HALVES; i++) {
        const Node *concat = presents[i]->producer;
        node_set_input(node, KEY + i, concat->inputs[1]);
        node_set_input(node, PAST_KEY + i, concat->inputs[0]);
        Value *present = node_add_output(node, KEY + i, presents[i]->name);
        present->type = presents[i]->type;
        value_replace(presents[i], present);
    }
}

static bool has_plain_keys(const Node *node)
{
    if (!node->op || !node_is_microsoft(node, "MultiHeadAttention") || node_input(node, QKV_BIAS) ||
        node_input(node, PAST_KEY) || node_output(node, KEY) || node_output(node, VALUE) ||
        node_int(node, "num_heads", 0) < 1)
        return false;
    for (int i = QUERY; i <= VALUE; i++)
        if (!node_input(node, i) || node->inputs[i]->type.rank != TOKENS_RANK)
            return false;
    return true;
}

Status read_keys_where_stored(Graph *graph, Error *err)
{
    Builder build = {graph, .err = err};
    VECTOR(Node *) by_head = {0};
    if (model_opset(graph->model, DOMAIN_ONNX) < BUILDER_OPSET)
        return OK;
    FOR_EACH_NODE (node, graph) {
        if (!has_plain_keys(node))
            continue;
        build.before = node;
        build.prefix = node->name;
        take_groups(&build, node);
        if (take_by_head(node))
            VECTOR_PUSH(graph->model->arena, by_head, node);
    }
    graph_sweep(graph);
    for (size_t i = 0; i < by_head.count; i++)
        take_cache(by_head.items[i]);
    graph_sweep(graph);
    return build.status;
}
