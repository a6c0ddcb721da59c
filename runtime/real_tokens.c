#include "runtime/real_tokens.h"

#include "ops/attention/form.h"
#include "ops/infer.h"
#include "ops/microsoft/experts.h"
#include "runtime/by_token.h"
#include "runtime/given_outputs.h"
#include "runtime/last_position.h"
#include "runtime/padded_queries.h"
#include "runtime/planner.h"

enum { QUERY_KEY_VALUE = 3, TOKEN_RANK = 3, BIAS_RANK = 4 };
enum { ATTENDED, LENGTHS, TOTAL, BIAS, FINDER_INPUTS };
enum { TOKENS, FLAGS };

/* The planner settles all three shapes. The flags are bool [batch, tokens], and empty if all tokens are real. */
static const OpDef op_find_real = {DOMAIN_RUNTIME,
                                   "RealTokens",
                                   1,
                                   {BIAS, FINDER_INPUTS},
                                   {1, 1},
                                   {T_CUSTOM},
                                   {T_AS_0},
                                   .shape_inputs = INPUT(LENGTHS) | INPUT(TOTAL),
                                   .infer = infer_same_shape};
static const OpDef op_pack = {DOMAIN_RUNTIME, "Pack",     1,        {2, 2},
                              {1, 1},         {T_CUSTOM}, {T_AS_0}, .infer = infer_same_shape};
static const OpDef op_unpack = {DOMAIN_RUNTIME, "Unpack",   1,        {2, 2},
                                {1, 1},         {T_CUSTOM}, {T_AS_0}, .infer = infer_same_shape};

/* The attention node has accepted these inputs. */
static bool is_real(const Node *node, const View *const *in, int64_t row, int64_t token)
{
    int64_t tokens = in[ATTENDED]->dims[1], total = load_integer(in[TOTAL]->dtype, view_data(in[TOTAL]), 0);
    int64_t end = load_integer(in[LENGTHS]->dtype, view_data(in[LENGTHS]), row) + 1;
    int64_t slot = total == tokens ? token : end - tokens + token;
    if (!node_input(node, BIAS))
        return slot < end;
    const View *bias = in[BIAS];
    int64_t at = (bias->dims[0] > 1 ? row * bias->strides[0] : 0) + (bias->dims[2] > 1 ? token * bias->strides[2] : 0) +
                 slot * bias->strides[BIAS_RANK - 1];
    return load_double(bias->dtype, view_data(bias), at) == 0;
}

/* False if a row has padding between its real tokens, or there is too little to pay for the moves. */
static bool list_real_tokens(Planner *planner, const View *flags)
{
    enum { LEAST_PADDED_SHARE = 16 };
    int64_t rows = flags->dims[0], tokens = flags->dims[1], packed = 0;
    Sequence *items = NEW_ARRAY(planner->memory.run, Sequence, rows);
    for (int64_t row = 0; row < rows; packed += items[row++].length) {
        const bool *flag = (const bool *)view_data(flags) + row * tokens;
        Sequence *own = &items[row];
        own->first = packed;
        while (!flag[own->past])
            own->past++;
        for (int64_t token = own->past; token < tokens; own->length += flag[token++])
            if (flag[token] && token != own->past + own->length)
                return false;
    }
    if (view_count(flags) - packed < view_count(flags) / LEAST_PADDED_SHARE)
        return false;
    planner->real_tokens =
        arena_copy(planner->memory.run, &(Sequences){items, (size_t)rows, tokens}, sizeof(Sequences));
    return true;
}

static bool is_same_for_all_queries(const View *bias)
{
    return (bias->dims[1] == 1 || bias->strides[1] == 0) && (bias->dims[2] == 1 || bias->strides[2] == 0);
}

/* A row without real tokens keeps its first, which then stands for all. */
static Status find_real(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    const Node *node = step->node;
    bool is_cut = node_int(node, "after_cut", 0) && planner->run->last_position_only, on_device = planner->device.state;
    bool stays = is_cut || planner->run->sequences || shapes->dims[1] == 1 ||
                 shapes->dims[0] * shapes->dims[1] > INT32_MAX ||
                 (on_device && node_input(node, BIAS) && !is_same_for_all_queries(in[BIAS]));
    View flags = view_dense(DTYPE_BOOL, 2, (int64_t[]){shapes->dims[0], stays ? 0 : shapes->dims[1]});
    TRY(memory_allocate(&planner->memory, &flags, false, planner->err));
    if (node_input(node, BIAS) && !stays)
        TRY(memory_to_host(&planner->memory, in[BIAS]->buffer, planner->err));
    bool *flag = view_data(&flags), has_padding = false;
    for (int64_t row = 0, tokens = flags.dims[1]; row < flags.dims[0] && tokens > 0; row++, flag += tokens) {
        int64_t count = 0;
        for (int64_t token = 0; token < tokens; token++)
            count += flag[token] = is_real(node, in, row, token);
        flag[0] |= count == 0;
        has_padding |= count < tokens;
    }
    has_padding = has_padding && (!on_device || list_real_tokens(planner, &flags));
    planner_set(planner, node->outputs[0], has_padding ? flags : view_narrowed(&flags, 1, 0, 0));
    *done = true;
    return OK;
}

static int64_t count_real(const View *flags)
{
    int64_t count = 0;
    for (int64_t i = 0; i < view_count(flags); i++)
        count += ((const bool *)view_data(flags))[i];
    return count;
}

/* Padding is filled with a real token of its row, on which all that follows stays finite. */
static Status move_tokens(Planner *planner, const View *flags, const View *padded, const View *packed, bool packs)
{
    int64_t tokens = flags->dims[1], moved = 0;
    for (int64_t row = 0; row < flags->dims[0]; row++) {
        const bool *flag = (const bool *)view_data(flags) + row * tokens;
        View line = view_narrowed(padded, 0, row, 1), filler = view_narrowed(packed, 1, moved, 1);
        for (int64_t begin = 0, end = 0; begin < tokens; begin = end) {
            while (end < tokens && flag[end] == flag[begin])
                end++;
            View place = view_narrowed(&line, 1, begin, end - begin);
            View part = flag[begin] ? view_narrowed(packed, 1, moved, end - begin)
                                    : view_expanded(&filler, TOKEN_RANK, place.dims);
            moved += flag[begin] ? end - begin : 0;
            if (flag[begin] || !packs)
                TRY(planner_copy(planner, packs ? &place : &part, packs ? &part : &place));
        }
    }
    return OK;
}

/* The same in one launch. */
static Status move_on_device(Planner *planner, const View *padded, const View *packed, bool packs)
{
    const Sequences *real = planner->real_tokens;
    int32_t *sources = NEW_ARRAY(planner->scratch, int32_t, (int64_t)real->count * real->padded_length);
    for (size_t row = 0; row < real->count; row++) {
        const Sequence *own = &real->items[row];
        for (int64_t token = 0; token < real->padded_length; token++) {
            int64_t place = (int64_t)row * real->padded_length + token, rank = token - own->past;
            bool is_own = rank >= 0 && rank < own->length;
            if (!packs)
                sources[place] = (int32_t)(own->first + (is_own ? rank : 0));
            else if (is_own)
                sources[own->first + rank] = (int32_t)place;
        }
    }
    return planner_take_rows(planner, packs ? padded : packed, sources, packs ? packed : padded);
}

static Status pack_or_unpack(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    const View *flags = in[FLAGS], *source = in[TOKENS];
    bool packs = step->node->op == &op_pack;
    (void)shapes;
    *done = true;
    if (view_count(flags) == 0) {
        planner_set(planner, step->node->outputs[0], view_retain(source));
        return OK;
    }
    const int64_t width = source->dims[TOKEN_RANK - 1], whole[] = {flags->dims[0], flags->dims[1], width};
    for (int axis = 0; packs && axis < 2; axis++)
        if (source->dims[axis] != 1 && source->dims[axis] != whole[axis])
            return fail(planner->err, BAD_INPUT, "a tensor of shape %s does not have the attention's tokens",
                        shape_format(planner->scratch, source->rank, source->dims));
    View result = view_dense(source->dtype, TOKEN_RANK, packs ? (int64_t[]){1, count_real(flags), width} : whole);
    TRY(allocate_result(planner, step->node->outputs[0], NULL, planner->device.state, &result));
    planner_set(planner, step->node->outputs[0], result);
    View padded = packs ? view_expanded(source, TOKEN_RANK, whole) : result;
    if (planner->device.state)
        return move_on_device(planner, &padded, packs ? &result : source, packs);
    return move_tokens(planner, flags, &padded, packs ? &result : source, packs);
}

const Value *after_idle_unpacking(const Planner *planner, const Value *value)
{
    const Node *reader = value_only_reader(value);
    if (!reader || reader->op != &op_unpack || reader->inputs[TOKENS] != value)
        return value;
    const View *flags = &planner->values[reader->inputs[FLAGS]->id];
    return flags->buffer && view_count(flags) == 0 ? reader->outputs[0] : value;
}

Shortcut *find_packing_shortcut(const Node *node)
{
    return node->op == &op_find_real                        ? find_real
           : node->op == &op_pack || node->op == &op_unpack ? pack_or_unpack
                                                            : NULL;
}

/* Generation keeps only the last token from some point on, so the packed tokens before and after that differ. */
typedef enum { STAGE_NONE, STAGE_WHOLE, STAGE_CUT, STAGE_COUNT } Stage;

typedef struct {
    Stage stage;               /* not none if its padded positions are unspecified */
    bool is_packed;            /* as its producer gives it */
    Value *other[STAGE_COUNT]; /* its other form */
} TokenValue;

typedef struct {
    Graph *graph;
    const Node *first;
    TokenValue *values; /* by value id, for those that were there at the start */
    uint32_t count;
    bool for_device;
    Value *flags[STAGE_COUNT];
} Packer;

static Node *create_step(const Value *value, Graph *graph, Node *reader, const OpDef *op)
{
    Node *node = node_create(graph, reader, op->domain, op->name, value->name);
    node->op = op;
    node_add_output(node, 0, value->name)->type = value->type;
    return node;
}

static Value *flags_for(Packer *packer, Stage stage)
{
    const Node *first = packer->first;
    if (!packer->flags[stage]) {
        Node *node = create_step(first->outputs[0], packer->graph, first->next, &op_find_real);
        node_set_input(node, ATTENDED, first->outputs[0]);
        node_set_input(node, LENGTHS, node_input_for(first, FOR_LENGTHS));
        node_set_input(node, TOTAL, first->inputs[GROUP_QUERY_TOTAL_LENGTH]);
        node_set_input(node, BIAS, node_input_for(first, FOR_BIAS));
        node_set_int(node, "after_cut", stage == STAGE_CUT);
        packer->flags[stage] = node->outputs[0];
    }
    return packer->flags[stage];
}

static Value *in_form(Packer *packer, Value *value, bool packed, Stage stage, Node *reader)
{
    if (!value || value->id >= packer->count || packer->values[value->id].is_packed == packed)
        return value;
    TokenValue *known = &packer->values[value->id];
    stage = packed ? stage : known->stage;
    if (!known->other[stage]) {
        Value *flags = flags_for(packer, stage);
        Node *node = create_step(value, packer->graph, reader, packed ? &op_pack : &op_unpack);
        node_set_input(node, TOKENS, value);
        node_set_input(node, FLAGS, flags);
        known->other[stage] = node->outputs[0];
    }
    return known->other[stage];
}

static bool takes_tokens(const Node *node, int input)
{
    return node->inputs[input] &&
           (node_has_trait(node, OP_ROUNDS_BY_RANGE) ? input == 0 : use_of_input(node, input) == INPUT_BY_TOKEN);
}

/* A mask could silence a product's padding, after which it is specified again. A sum's stays unspecified. */
static Stage stage_to_run_in(const Packer *packer, const Node *node)
{
    if (!node_output(node, 0) || node->outputs[0]->type.rank != TOKEN_RANK ||
        !(works_by_token(node) || (node_has_trait(node, OP_ROUNDS_BY_RANGE) && node->input_count == 1)))
        return STAGE_NONE;
    bool adds = node_primitive(node) == PRIMITIVE_ADD || node_kind(node) == KIND_NORM;
    Stage stage = STAGE_NONE;
    for (int i = 0; i < node->input_count; i++) {
        if (!takes_tokens(node, i))
            continue;
        Stage own = packer->values[node->inputs[i]->id].stage;
        if (!has_same_tokens(node->inputs[i], packer->first->outputs[0]) || (!own && !adds) ||
            (own && stage && own != stage))
            return STAGE_NONE;
        stage = own ? own : stage;
    }
    return stage;
}

/* The Reshape to [-1, experts] that only this node reads, of scores that were packed and then unpacked for it. */
static Node *find_packed_routing(const Node *node)
{
    const Value *scores =
        routes_tokens(node) && !node_input(node, EXPERTS_MIXING) ? node->inputs[EXPERTS_LOGITS] : NULL;
    Node *reshape = scores && value_only_reader(scores) == node ? value_made_by(scores, "Reshape") : NULL;
    const Tensor *shape = reshape ? value_constant(reshape->inputs[1]) : NULL;
    const Node *unpack = shape ? reshape->inputs[0]->producer : NULL;
    return unpack && unpack->op == &op_unpack && tensor_count(shape) == 2 && tensor_integer(shape, 0) == -1 &&
                   tensor_integer(shape, 1) > 0
               ? reshape
               : NULL;
}

static bool place_experts(Packer *packer, Node *node)
{
    Node *reshape = find_packed_routing(node);
    Value *scores = reshape ? reshape->inputs[0]->producer->inputs[TOKENS] : NULL,
          *tokens = node_input(node, EXPERTS_INPUT);
    Stage stage = scores ? packer->values[scores->id].stage : STAGE_NONE;
    if (!stage || packer->values[tokens->id].stage != stage)
        return false;
    node_set_input(reshape, 0, scores);
    node_set_input(node, EXPERTS_INPUT, in_form(packer, tokens, true, stage, node));
    packer->values[node->outputs[0]->id] = (TokenValue){stage, true};
    return true;
}

/* It has keys of its own, and either no cache or both halves of one. */
static bool place_attention(Packer *packer, Node *node)
{
    if (!packer->for_device || node == packer->first || !spares_padded_queries(node) ||
        node->outputs[0]->type.dtype == DTYPE_FLOAT64 || !node_output(node, 1) != !node_output(node, 2) ||
        (node_input_for(node, FOR_PAST_KEYS) && !node_output(node, 1)))
        return false;
    for (int i = 0; i < QUERY_KEY_VALUE; i++)
        if (node->inputs[i] && (packer->values[node->inputs[i]->id].stage != STAGE_WHOLE ||
                                !has_same_tokens(node->inputs[i], packer->first->outputs[0])))
            return false;
    for (int i = 0; i < node->input_count; i++)
        node_set_input(node, i, in_form(packer, node->inputs[i], i < QUERY_KEY_VALUE, STAGE_WHOLE, node));
    give_real_tokens(node);
    packer->values[node->outputs[0]->id] = (TokenValue){STAGE_WHOLE, true};
    return true;
}

static void place_node(Packer *packer, Node *node)
{
    if (place_experts(packer, node) || place_attention(packer, node))
        return;
    Stage stage = stage_to_run_in(packer, node);
    bool cuts = node->op == &op_last_position && !is_always_last(node) && packer->values[node->inputs[0]->id].stage;
    uint32_t by_token = 0;
    for (int i = 0; stage && i < node->input_count; i++)
        by_token |= takes_tokens(node, i) ? INPUT_BIT(i) : 0;
    for (int i = 0; i < node->input_count; i++)
        node_set_input(node, i, in_form(packer, node->inputs[i], has_input_bit(by_token, i), stage, node));
    for (int i = 0; stage && i < node->output_count; i++)
        if (node->outputs[i] && node->outputs[i]->type.rank == TOKEN_RANK)
            packer->values[node->outputs[i]->id] = (TokenValue){stage, true};
    if (node->output_count > 0 && node->outputs[0] && (cuts || spares_padded_queries(node)))
        packer->values[node->outputs[0]->id].stage = cuts ? STAGE_CUT : STAGE_WHOLE;
}

static bool can_rewire(const Node *first)
{
    enum { MOST_INPUTS = 31 };
    for (const Node *node = first; node; node = node->next)
        if (node_subgraph(node, 0) || node->input_count > MOST_INPUTS)
            return false;
    return true;
}

void pack_real_tokens(Graph *graph, bool for_device)
{
    Node *first = mark_padded_queries(graph);
    if (!first || !can_rewire(first))
        return;
    Arena *arena = arena_create_child(graph->model->arena);
    uint32_t count = graph->model->value_count, nodes = graph->model->node_count;
    Packer packer = {graph, first, NEW_ARRAY(arena, TokenValue, count), count, for_device};
    for (Node *node = first; node; node = node->next)
        if (node->id < nodes)
            place_node(&packer, node);
    for (size_t i = 0; i < graph->outputs.count; i++)
        node_set_input(graph->sink, (int)i, in_form(&packer, graph_output(graph, i), false, STAGE_NONE, NULL));
    arena_destroy(arena);
}
