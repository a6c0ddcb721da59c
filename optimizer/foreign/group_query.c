#include "ops/attention/form.h"
#include "optimizer/attention/projection.h"
#include "optimizer/foreign/foreign.h"
#include "optimizer/guards.h"
#include "optimizer/rotary/rotary.h"

enum { QUERY, KEY, VALUE, OPERANDS, COS = GROUP_QUERY_TOTAL_LENGTH + 1, SIN };
enum { HEAD_MULTIPLE = 16, PAIRS_MULTIPLE = 8, CACHE_RANK = 4 };

static bool read_rotation(const Node *node, int input, Rotary *rotary)
{
    const Value *turned = node->inputs[input];
    const int64_t heads = node_int(node, input == QUERY ? "num_heads" : "kv_num_heads", 0);
    return turned->type.rank == 3 && rotary_of_node(turned->producer, rotary) && turned->graph == node->graph &&
           dim_is(value_dim(turned, 2), heads * rotary->head_size);
}

/* NULL, or why the operator cannot rotate by itself. */
static const char *find_obstacle(Rewrite *rw, const Node *node, const Rotary *queries, const Rotary *keys)
{
    if (!same_rotary(queries, keys))
        return "queries and keys are not rotated alike";
    if (queries->head_size % HEAD_MULTIPLE || queries->pairs % PAIRS_MULTIPLE)
        return "GroupQueryAttention turns only multiples of 16 channels";
    if (!dim_is_constant(value_dim(queries->cos, 0)) || has_row_for_each_token(rw, queries))
        return "its angles are no fixed function of the position";
    if (node_input_for(node, FOR_HEAD_NORM) || places_tokens_itself(node) || !node_int(node, "causal", 1) ||
        !dim_equal(value_dim(node->inputs[QUERY], 1), value_dim(node->inputs[KEY], 1)))
        return "the attention node has a feature that would change it";
    /* A bias may stand for left padding, at which the guard would stop. */
    if (rw->options->target == TARGET_ORT_CUDA && node_input_for(node, FOR_BIAS))
        return "beside a bias, positions need not be places in the cache";
    const Value *past = node_input_for(node, FOR_PAST_KEYS);
    const Dim slots = dim_add(value_dim(node->inputs[QUERY], 1),
                              past && past->type.rank == CACHE_RANK ? value_dim(past, 2) : dim_of(0));
    if (dim_at_least(slots, dim_add(value_dim(queries->cos, 0), dim_of(1))))
        return "its table lacks a row for some slots of the cache";
    return NULL;
}

/*
 * ONNX Runtime's fast CUDA kernels take no positions, and its CPU kernel counts a first prompt up from the first one.
 * Tokens beyond seqlens_k are padding.
 */
static void guard_positions(Rewrite *rw, const Node *node, Value *positions)
{
    Builder *build = rw->build;
    Value *lengths = node_input_for(node, FOR_LENGTHS), *total = node->inputs[GROUP_QUERY_TOTAL_LENGTH];
    const void *key[] = {positions, lengths, total};
    void **seen = table_slot(&rw->masks, key, sizeof key);
    if (*seen)
        return;
    *seen = rw;
    const Dim tokens = value_dim(node->inputs[QUERY], 1);
    Value *last = BUILD(build, "Reshape", build_cast(build, lengths, DTYPE_INT64), build_ints(build, INTS(-1, 1)));
    Value *counted = build_range(build, dim_of(0), tokens), *real = BUILD(build, "LessOrEqual", counted, last), *first;
    const bool by_slots = rw->options->target == TARGET_ORT_CUDA;
    if (by_slots) {
        first = BUILD(build, "Sub", last, build_size(build, dim_sub(tokens, dim_of(1))));
        first = BUILD(build, "Max", first, build_scalar(build, DTYPE_INT64, 0));
    } else {
        first = build_slice(build, build_slice(build, positions, 0, 0, 1), 1, 0, 1);
        real = BUILD(build, "And", real,
                     BUILD(build, "Equal", build_cast(build, total, DTYPE_INT64), build_size(build, tokens)));
    }
    Value *differs = BUILD(build, "Not", BUILD(build, "Equal", positions, BUILD(build, "Add", first, counted)));
    guard_rotary_positions(rw, by_slots, BUILD(build, "And", differs, real));
}

static void take_rotation(Rewrite *rw, BlockReport *report, Node *node)
{
    Rotary queries, keys;
    if (node_int(node, "do_rotary", 0) || !read_rotation(node, QUERY, &queries) || !read_rotation(node, KEY, &keys))
        return;
    report->outcomes[PASS_ROTARY] = OUTCOME_DONE;
    report->rotary_channels = 2 * queries.pairs;
    report->rotary_interleaved = queries.interleaved;
    const char *obstacle = find_obstacle(rw, node, &queries, &keys);
    if (obstacle)
        report_note(rw, "Rotary stays a node of its own: %s.", obstacle);
    if (obstacle || (rw->options->target != TARGET_BUNDLED && rw->options->target != TARGET_ORT_CUDA))
        return;
    const Value *query = node->inputs[QUERY];
    Value *positions = build_expand(rw->build, queries.positions, DIMS(value_dim(query, 0), value_dim(query, 1)));
    guard_positions(rw, node, positions);
    for (int i = QUERY; i <= KEY; i++)
        node_set_input(node, i, node->inputs[i]->producer->inputs[0]);
    node_set_input(node, COS, queries.cos);
    node_set_input(node, SIN, queries.sin);
    node_set_input(node, node_place_for(node, FOR_POSITIONS), rw->options->target == TARGET_BUNDLED ? positions : NULL);
    node_set_int(node, "do_rotary", 1);
    node_set_int(node, "rotary_interleaved", queries.interleaved);
    rw->changed = true;
}

static void pack_operands(Rewrite *rw, BlockReport *report, Node *node)
{
    Value *operands[] = {node->inputs[QUERY], node->inputs[KEY], node->inputs[VALUE]};
    join_projections(rw, report, (Value * *const[]){&operands[QUERY], &operands[KEY], &operands[VALUE]});
    const Node *split = value_made_by(operands[QUERY], "Split");
    const int64_t axis = split ? node_int(split, "axis", 0) : 0;
    if (!split || split->output_count != OPERANDS || (axis != -1 && axis != 2))
        return;
    for (int i = 0; i < OPERANDS; i++)
        if (operands[i] != split->outputs[i])
            return;
    for (int i = 0; i < OPERANDS; i++)
        node_set_input(node, i, i == QUERY ? split->inputs[0] : NULL);
    rw->changed = true;
}

bool complete_group_query(Rewrite *rw, BlockReport *report, Node *node)
{
    const Value *key = node_input(node, KEY);
    if (!key || node->outputs[0]->type.rank == RANK_UNKNOWN)
        return false;
    const uint32_t nodes_made = rw->model->node_count;
    rewrite_at(rw, node);
    if (!rw->options->skip[PASS_ROTARY])
        take_rotation(rw, report, node);
    if (!rw->options->skip[PASS_QKV])
        pack_operands(rw, report, node);
    return node_input(node, KEY) != key || rw->model->node_count != nodes_made;
}
