#include "optimizer/mask/declared.h"

#include "optimizer/analysis/flow.h"
#include "optimizer/mask/cases.h"
#include "optimizer/mask/sources.h"

enum { MAX_RECODING_STEPS = 32 };

static bool comes_from_inputs(Rewrite *rw, Value *value)
{
    Sources sources = sources_of(rw, value);
    for (size_t i = 0; i < sources.count; i++)
        if (sources.items[i]->is_input || is_activation(rw->flow, sources.items[i]))
            return true;
    return false;
}

/* A slice from the front leaves each flag at its place, unless it is then joined to something or repeated. */
static bool keeps_flags_in_place(const Node *node, const Value *result, bool may_cut)
{
    const Value *input = node->inputs[0];
    if (!is_layout(node))
        return node_kind(node) == KIND_MOVER && !node_input_for(node, FOR_INDICES);
    Element flag = any_element_of((Value *)result);
    Dependence on = node_dependence(node, result->output_index, 0, flag.index);
    bool in_place = !on.combined && input->type.rank == result->type.rank;
    for (int axis = 0; in_place && axis < input->type.rank; axis++)
        in_place = dim_equal(on.index[axis], flag.index[axis]);
    bool drops_none = dim_at_least(dim_resolve(type_count(&result->type)), dim_resolve(type_count(&input->type)));
    return node_place_for(node, FOR_AXES) < 0 ? drops_none : in_place && (drops_none || may_cut);
}

/* True if each element is a constant, or follows from one element of one of the model's inputs. Lists those. */
static bool is_recoding(Rewrite *rw, Value *value, bool may_cut, int steps, Sources *inputs)
{
    const Node *node = value->producer;
    if (value->is_input)
        VECTOR_PUSH(rw->scratch, *inputs, value);
    if (value->is_input || !comes_from_inputs(rw, value))
        return !value->is_input || !value->graph->owner;
    bool is_elementwise = node_has_trait(node, OP_ELEMENTWISE);
    if (!steps || !node->op || value->type.rank == RANK_UNKNOWN || node->inputs[0]->type.rank == RANK_UNKNOWN ||
        !(is_elementwise || keeps_flags_in_place(node, value, may_cut)))
        return false;
    may_cut &= is_elementwise || node_has_trait(node, OP_RESHAPES);
    int varying = 0;
    for (int i = 0; i < node->input_count; i++) {
        size_t before = inputs->count;
        if (node->inputs[i] && !is_recoding(rw, node->inputs[i], may_cut, steps - 1, inputs))
            return false;
        varying += inputs->count > before;
    }
    return !is_elementwise || varying == 1;
}

static const MaskInput *find_mask_input(const Rewrite *rw, const Value *value)
{
    for (size_t i = 0; value->is_input && i < rw->report->mask_inputs.count; i++)
        if (rw->report->mask_inputs.items[i].name == value->name)
            return &rw->report->mask_inputs.items[i];
    return NULL;
}

/* Without `rw`, every input holds `flag`. With it, the masks do in their own sense, and other inputs are unknown. */
static Interval evaluate_with_inputs(const Rewrite *rw, const Term *term, bool flag)
{
    Interval operands[MAX_OPERANDS] = {{0}};
    const MaskInput *mask = term->kind == TERM_LOAD && rw ? find_mask_input(rw, term->at.value) : NULL;
    if (mask || (term->kind == TERM_LOAD && !rw && term->at.value->is_input)) {
        double number = mask ? flag == mask->one_is_real : flag;
        return (Interval){number, number};
    }
    if (!term->operands[0])
        return interval_of_leaf(term);
    for (int i = 0; i < MAX_OPERANDS && term->operands[i]; i++)
        operands[i] = evaluate_with_inputs(rw, term->operands[i], flag);
    return interval_apply(term->kind, term->dtype, operands);
}

bool value_if_all_are(Rewrite *rw, Tracer *tracer, Element element, bool real, double *value)
{
    Interval bounds = evaluate_with_inputs(rw, trace(tracer, element), real);
    *value = bounds.low;
    return bounds.low == bounds.high;
}

/* True if no token is hidden while the inputs hold this number throughout. */
static bool shows_all(const Padding *padding, const Term *term, bool flag)
{
    Interval source = evaluate_with_inputs(NULL, term, flag), constant = {padding->constant, padding->constant};
    Interval passes = padding->test == TEST_GREATER
                          ? interval_apply(TERM_LESS, DTYPE_BOOL, (Interval[]){constant, source})
                          : interval_apply(padding->test == TEST_LESS ? TERM_LESS : TERM_EQUAL, DTYPE_BOOL,
                                           (Interval[]){source, constant});
    return passes.low == passes.high && (passes.low != 0) == padding->real_if;
}

/* Floats that differ, and not just as a mask's do. */
static bool is_weights(const Value *value)
{
    const Tensor *tensor = value->type.constant;
    for (int64_t i = 1; tensor && dtype_is_float(tensor->dtype) && i < tensor_count(tensor); i++) {
        double first = tensor_double(tensor, 0), number = tensor_double(tensor, i);
        if (number != first && number != 0 && first != 0)
            return true;
    }
    return false;
}

static bool is_counted(Rewrite *rw, Value *value)
{
    Sources sources = sources_of(rw, value);
    for (size_t i = 0; i < sources.count; i++)
        if (node_kind(sources.items[i]->producer) == KIND_SUM)
            return true;
    return false;
}

typedef enum { SENSE_ENDS, SENSE_GOES_ON, SENSE_EMBEDDED } Sense;

/* A mask may gate features, scores and counts. Features of its own it has only if weights are applied to it. */
static Sense sense_at_elementwise(Rewrite *rw, const Value *input, const Use *use)
{
    const Node *node = use->node;
    Primitive primitive = node_primitive(node);
    if ((primitive == PRIMITIVE_SELECT && use->index == 0) ||
        (node->outputs[0]->type.dtype == DTYPE_BOOL && input->type.dtype != DTYPE_BOOL))
        return SENSE_ENDS;
    for (int i = 0; i < node->input_count; i++) {
        Value *other = node->inputs[i];
        if (!other || i == use->index)
            continue;
        if ((primitive == PRIMITIVE_MUL || primitive == PRIMITIVE_DIV) && is_weights(other))
            return SENSE_EMBEDDED;
        bool is_per_token = other->type.rank != RANK_UNKNOWN && !is_activation(rw->flow, other) &&
                            dim_at_least(dim_resolve(type_count(&input->type)), dim_resolve(type_count(&other->type)));
        if (comes_from_inputs(rw, other) && (!is_per_token || is_counted(rw, other)))
            return SENSE_ENDS;
    }
    return SENSE_GOES_ON;
}

static Sense sense_at(Rewrite *rw, const Value *input, const Use *use)
{
    const Node *node = use->node;
    OpKind kind = node_kind(node);
    if (!node->op || kind == KIND_ROTARY)
        return SENSE_EMBEDDED;
    if (node_has_trait(node, OP_ELEMENTWISE))
        return sense_at_elementwise(rw, input, use);
    if (node_purpose(node, use->index) == FOR_INDICES)
        return kind == KIND_MOVER && comes_from_inputs(rw, node->inputs[0]) && !node->inputs[0]->initializer
                   ? SENSE_ENDS
                   : SENSE_EMBEDDED;
    if (kind == KIND_PRODUCT || kind == KIND_CONVOLUTION || kind == KIND_NORM) {
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i] && (node->inputs[i]->initializer || !comes_from_inputs(rw, node->inputs[i])))
                return use->index > 2 && kind == KIND_NORM ? SENSE_ENDS : SENSE_EMBEDDED;
        return SENSE_ENDS;
    }
    bool ends = kind == KIND_ATTENTION || node_primitive(node) || kind == KIND_SUM ||
                node_has_trait(node, OP_READS_SHAPE | OP_LISTS_NONZERO);
    return ends ? SENSE_ENDS : SENSE_GOES_ON;
}

/* True for ids, positions and values: what the model computes with, where a mask only says which of those count. */
static bool is_embedded(Rewrite *rw, Value *input)
{
    Table seen = {rw->scratch};
    Sources reached = {0};
    VECTOR_PUSH(rw->scratch, reached, input);
    for (size_t next = 0; next < reached.count; next++) {
        for (const Use *use = reached.items[next]->uses; use; use = use->next) {
            const Node *node = use_is_graph_output(use) ? use->node->graph->owner : use->node;
            Sense sense = !node ? SENSE_ENDS : node != use->node ? SENSE_GOES_ON : sense_at(rw, input, use);
            if (sense == SENSE_EMBEDDED)
                return true;
            void **mark = sense == SENSE_GOES_ON ? table_slot_pointer(&seen, node) : NULL;
            for (int i = 0; mark && !*mark && i < node->output_count; i++)
                if (node->outputs[i] && (node == use->node || i == use->index))
                    VECTOR_PUSH(rw->scratch, reached, node->outputs[i]);
            if (mark && node == use->node)
                *mark = rw;
        }
    }
    return false;
}

bool is_mask_input(const Rewrite *rw, const Value *input)
{
    return find_mask_input(rw, input) != NULL;
}

static bool decide(Rewrite *rw, const Padding *padding)
{
    Sources inputs = {0};
    if (!is_recoding(rw, padding->source, true, MAX_RECODING_STEPS, &inputs) || !inputs.count)
        return false;
    Tracer tracer = tracer_create(rw->scratch, rw->model->dims, &rw->patterns);
    const Term *term = trace(&tracer, any_element_of(padding->source));
    bool one_is_real = shows_all(padding, term, 1);
    if (one_is_real == shows_all(padding, term, 0))
        return false;
    for (size_t i = 0; i < inputs.count; i++)
        if (is_embedded(rw, inputs.items[i]))
            return false;
    for (size_t i = 0; i < inputs.count; i++)
        if (!is_mask_input(rw, inputs.items[i]))
            VECTOR_PUSH(rw->model->arena, rw->report->mask_inputs, (MaskInput){inputs.items[i]->name, one_is_real});
    return true;
}

bool is_declared_padding(Rewrite *rw, const Padding *padding)
{
    const int64_t key[] = {(int64_t)(intptr_t)padding->source, padding->test, padding->real_if,
                           (int64_t)padding->constant};
    void **known = table_slot(&rw->masks, key, sizeof key);
    if (!*known)
        *known = arena_copy(rw->scratch, &(bool){decide(rw, padding)}, sizeof(bool));
    return *(bool *)*known;
}
