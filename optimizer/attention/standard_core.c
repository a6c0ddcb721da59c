/* Reads the standard Attention operator of opset 23. Its cache becomes a Concat, as in a block that is spelled out. */

#include "optimizer/attention/core.h"

#include <math.h>

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_LENGTHS };
enum { PRESENT_KEY = 1, SCORES_OUTPUT = 3, RANK = 4 };

bool has_valid_lengths(const Node *attention)
{
    return node_input(attention, KEY_LENGTHS) != NULL;
}

/* Of a fixed-size cache, only the slots that some row has filled. A mask would have to be cut too, and on CUDA
 * ONNX Runtime needs the fixed shapes to replay its graphs. */
static Value *build_filled_part(Rewrite *rw, const Node *node, int input)
{
    Builder *build = rw->build;
    Value *cache = node->inputs[input], *lengths = node_input(node, KEY_LENGTHS);
    if (input == QUERY || !lengths || node_input(node, MASK) || node->output_count > 1 ||
        rw->options->target == TARGET_ORT_CUDA)
        return cache;
    Value *longest =
        BUILD(build, "Max", build_reduce(build, "ReduceMax", lengths, 0, true), build_ints(build, INTS(1)));
    return BUILD(build, "Slice", cache, build_ints(build, INTS(0)), longest, build_ints(build, INTS(-2)));
}

/* NULL unless it is, or can be made, [batch, heads, length, size] with fixed heads. */
static Value *build_by_head(Rewrite *rw, const Node *node, int input)
{
    Builder *build = rw->build;
    Value *value = build_filled_part(rw, node, input);
    int64_t heads = node_int(node, input == QUERY ? "q_num_heads" : "kv_num_heads", 0);
    if (value->type.rank == RANK)
        return dim_is_constant(value_dim(value, 1)) && value_dim(value, 1).constant > 0 ? value : NULL;
    if (value->type.rank != 3 || heads < 1)
        return NULL;
    Dim size = dim_div(value_dim(value, 2), dim_of(heads));
    value = build_reshape(build, value, DIMS(value_dim(value, 0), value_dim(value, 1), dim_of(heads), size));
    return build_transpose(build, value, INTS(0, 2, 1, 3));
}

/* A block is read more than once, but the readers of its cache are handed the first Concat. */
static Value *build_with_past(Rewrite *rw, const Node *node, int input, Value *fresh)
{
    Value *past = node_input(node, PAST_KEY + input - KEY), *present = node_output(node, PRESENT_KEY + input - KEY);
    const void *key[] = {node, node->inputs[input], past, present};
    Value **all = (Value **)table_slot(&rw->masks, key, sizeof key);
    if (!*all || value_is_removed(*all))
        *all = past ? build_concat(rw->build, 2, VALUES(past, fresh)) : fresh;
    if (present)
        value_replace(present, *all);
    return *all;
}

static bool add_mask(Rewrite *rw, Core *core, Value *mask)
{
    Builder *build = rw->build;
    const Scores *scores = &core->scores;
    /* A mask that is too short hides the keys beyond it, even if its length is 1. */
    if (mask->type.rank < 1 || !dim_unify(value_dim(mask, -1), scores->key_count, EQUALITY_ASSUMED))
        return false;
    if (mask->type.dtype == DTYPE_BOOL)
        mask = BUILD(build, "Where", mask, build_scalar(build, DTYPE_FLOAT32, 0),
                     build_scalar(build, DTYPE_FLOAT32, -INFINITY));
    const Dim index[] = {scores->queries.row, frame_head(&scores->queries), scores->queries.position, scores->key};
    Addend addend = {.factor = 1};
    if (!element_broadcast(mask, RANK, index, &addend.at) || !addend_is_buildable(scores, &addend))
        return false;
    VECTOR_PUSH(rw->scratch, core->addends, addend);
    return true;
}

static Value *build_causal_mask(Builder *build, const Node *node, const Scores *scores)
{
    Dim first = node_input(node, PAST_KEY) ? value_dim(node->inputs[PAST_KEY], 2) : dim_of(0);
    Value *slots = build_unsqueeze(build, build_range(build, first, dim_add(first, scores->queries.length)), INTS(1));
    return BUILD(build, "LessOrEqual", build_range(build, dim_of(0), scores->key_count), slots);
}

/* Under causality the last query stands at its row's last valid key. */
static Value *build_valid_keys(Builder *build, const Node *node, const Scores *scores)
{
    Value *ends = build_unsqueeze(build, node->inputs[KEY_LENGTHS], INTS(1, 2, 3));
    if (node_int(node, "is_causal", 0)) {
        Value *back = build_range(build, dim_sub(dim_of(1), scores->queries.length), dim_of(1));
        ends = BUILD(build, "Add", ends, build_unsqueeze(build, back, INTS(1)));
    }
    return BUILD(build, "Less", build_range(build, dim_of(0), scores->key_count), ends);
}

/* The operands must agree and the mask is broadcast to the scores, which inference leaves unsaid. */
static void unify_sizes(const Node *node, const Value *query, const Value *key, const Value *value)
{
    dim_unify(value_dim(query, 0), value_dim(key, 0), EQUALITY_FORCED);
    dim_unify(value_dim(query, 0), value_dim(value, 0), EQUALITY_FORCED);
    dim_unify(value_dim(key, 2), value_dim(value, 2), EQUALITY_FORCED);
    if (node_input(node, KEY_LENGTHS))
        dim_unify(value_dim(query, 0), value_dim(node->inputs[KEY_LENGTHS], 0), EQUALITY_FORCED);
    const Value *mask = node_input(node, MASK);
    for (int axis = 1; mask && axis <= mask->type.rank && axis <= RANK; axis++)
        if (!dim_is_constant(value_dim(mask, -axis)))
            dim_unify(value_dim(mask, -axis), axis == 1 ? value_dim(key, 2) : value_dim(query, -axis),
                      EQUALITY_ASSUMED);
}

static bool has_only_known_features(const Node *node)
{
    static const char *const known[] = {"is_causal", "kv_num_heads", "q_num_heads",      "qk_matmul_output_mode",
                                        "scale",     "softcap",      "softmax_precision"};
    size_t found = 0;
    for (size_t i = 0; i < COUNT_OF(known); i++)
        found += node_attribute(node, known[i]) != NULL;
    return found == node->attributes.count;
}

int read_standard_core(Rewrite *rw, Tracer *tracer, Node *node, Core readings[MAX_READINGS], Obstacle *obstacle)
{
    Builder *build = rw->build;
    if (node_output(node, SCORES_OUTPUT) && node->outputs[SCORES_OUTPUT]->uses)
        return obstruct_as_shared(obstacle, node->outputs[SCORES_OUTPUT], false);
    if (!has_only_known_features(node))
        return obstruct(obstacle, node, "it uses a feature of the operator that other operators lack", "");
    Value *query = build_by_head(rw, node, QUERY), *key = build_by_head(rw, node, KEY);
    Value *value = build_by_head(rw, node, VALUE);
    obstruct(obstacle, node, "the number or the size of the heads is not fixed",
             "Export the model with only the batch and the lengths dynamic.");
    if (!query || !key || !value || node->outputs[0]->type.rank == RANK_UNKNOWN)
        return 0;
    key = build_with_past(rw, node, KEY, key);
    value = build_with_past(rw, node, VALUE, value);
    if (key->type.rank != RANK || value->type.rank != RANK)
        return 0;
    unify_sizes(node, query, key, value);

    Core *core = &readings[0];
    *core = (Core){node, .zeroes_dead_rows = true, .output = node->outputs[0]};
    core->output_by_token = core->output->type.rank != RANK;
    int64_t groups = value_dim(key, 1).constant, heads[] = {groups, value_dim(query, 1).constant / groups};
    if (!core_set_sizes(core, tracer, value_dim(query, 0), value_dim(query, 2), value_dim(key, 2), heads,
                        value_dim(query, 3), value_dim(value, 3)))
        return 0;
    const Frame *frame = &core->scores.queries;
    core->query = (Element){query, {frame->row, frame_head(frame), frame->position, frame->channel}};
    core->key = (Element){key, {frame->row, frame->group, core->scores.key, frame->channel}};
    core->value = (Element){value, {frame->row, frame->group, core->scores.key, core_value_channel(core)}};
    core->scale = node_attribute(node, "scale") ? node_float(node, "scale", 0) : 1 / sqrt((double)frame->size);
    core->softcap = fabsf(node_float(node, "softcap", 0));
    Value *visible = node_input(node, KEY_LENGTHS)    ? build_valid_keys(build, node, &core->scores)
                     : node_int(node, "is_causal", 0) ? build_causal_mask(build, node, &core->scores)
                                                      : NULL;
    if ((node_input(node, MASK) && !add_mask(rw, core, node->inputs[MASK])) ||
        (visible && !add_mask(rw, core, visible)))
        return obstruct(obstacle, node, "the shape of its mask is not known to fit the scores", "");
    return 1;
}
