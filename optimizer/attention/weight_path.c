/* Reads the term of a weight as the Softmax's result times gates, and finds a place for each gate. */

#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"
#include "optimizer/attention/path.h"

#include <math.h>

enum { MAX_VALUES = 48, MAX_SPLITS = 3 };

typedef struct {
    const Value *items[MAX_VALUES];
    int count;
} Reached;

static void reach(Reached *reached, const Value *value)
{
    for (int i = 0; i < reached->count; i++)
        if (reached->items[i] == value)
            return;
    if (value && reached->count < MAX_VALUES)
        reached->items[reached->count++] = value;
}

/* A router's weights, too, are multiplied into things that reach a product, but they come from no scores. */
Node *weighted_sum_after(const Flow *flow, const Node *softmax, int *operand)
{
    bool has_scores = score_product(flow, softmax->inputs[0]) != NULL;
    Reached reached = {0};
    reach(&reached, node_output(softmax, 0));
    for (int next = 0; next < reached.count; next++) {
        for (const Use *use = reached.items[next]->uses; use; use = use->next) {
            Node *reader = use->node;
            if (use_is_graph_output(use) || !reader->op)
                continue;
            *operand = use->index;
            if (is_plain_product(reader) && provenance_of(flow, reader->inputs[!use->index]) != FROM_SIDE_DATA)
                return reader;
            if (is_layout(reader) || is_float_cast(reader) || node_primitive(reader) == PRIMITIVE_SELECT ||
                (has_scores && node_has_trait(reader, OP_ELEMENTWISE)))
                for (int i = 0; i < reader->output_count; i++)
                    reach(&reached, reader->outputs[i]);
        }
    }
    return NULL;
}

static void note_filter(Core *core, const Filter *filter)
{
    core->zeroes_dead_rows |= filter->replaces[IF_NAN] && filter->replacement == 0;
    core->dead_rows_differ |= filter->replaces[IF_NAN] && filter->replacement != 0;
}

/* A dead row's NaN reaches the whole of its result, so a filter may as well come after the product. */
static void read_later_filters(Rewrite *rw, Core *core)
{
    Reached reached = {0};
    reach(&reached, core->output);
    for (int next = 0; next < reached.count; next++) {
        for (const Use *use = reached.items[next]->uses; use; use = use->next) {
            Value *result = node_output(use->node, 0);
            if (result && (is_layout(use->node) || is_float_cast(use->node)))
                reach(&reached, result);
            Path path;
            Filter filter;
            if (result && node_primitive(use->node) == PRIMITIVE_SELECT &&
                path_between(&path, rw, core->scores.queries.tracer->arena, reached.items[next], result) &&
                read_filter(&path, trace(&path.tracer, any_element_of(result)), &filter))
                note_filter(core, &filter);
        }
    }
}

/* The term within one that leaves a weight as it is, or gates it; otherwise NULL. */
static const Term *read_step(Path *path, Core *core, const Term *term, Gates *gates)
{
    Filter filter;
    if (read_filter(path, term, &filter)) {
        note_filter(core, &filter);
        return filter.kept;
    }
    bool is_choice = term->kind == TERM_SELECT;
    int inner =
        is_choice || (term->kind >= TERM_ADD && term->kind <= TERM_MAX) ? carried_operand(path, term, is_choice) : -1;
    if (inner < 0 || ((term->kind == TERM_DIV || term->kind == TERM_SUB) && inner != 0))
        return NULL;
    const Term *other = term->operands[is_choice ? 3 - inner : !inner];
    double number;
    if (!leaf_is_uniform(path, other, &number))
        number = NAN;
    if (term->kind == TERM_ADD || term->kind == TERM_SUB)
        return number == 0 ? term->operands[inner] : NULL;
    if (term->kind == TERM_MIN || term->kind == TERM_MAX)
        return (term->kind == TERM_MIN ? number >= 1 : number <= 0) ? term->operands[inner] : NULL;
    Gate gate = {other->at, term->kind == TERM_DIV ? GATE_DIVIDES : GATE_MULTIPLIES};
    if (is_choice)
        gate = (Gate){term->operands[0]->at, inner == 1 ? GATE_KEEPS_IF : GATE_CLEARS_IF};
    if (!gate.at.value || (is_choice && (number != 0 || is_carried(path, term->operands[0]))))
        return NULL;
    /* Where it clears a NaN, the result is a number. */
    core->zeroes_dead_rows |= is_choice;
    VECTOR_PUSH(path->rw->scratch, *gates, gate);
    return term->operands[inner];
}

/* The gate hides just what the mask does. That matters only in a row that sees no key, which then gives 0. */
static bool clear_dead_rows(Rewrite *rw, Core *core, const Element *weight, Gate gate)
{
    Builder *build = rw->build;
    Value *zero = build_scalar(build, DTYPE_FLOAT32, 0), *low = build_scalar(build, DTYPE_FLOAT32, -INFINITY);
    bool keeps_if = gate.kind != GATE_CLEARS_IF;
    gate.at.value = BUILD(build, "Where", build_cast(build, gate.at.value, DTYPE_BOOL), keeps_if ? zero : low,
                          keeps_if ? low : zero);
    if (build->status != OK || !make_buildable(rw, &core->scores, weight, &gate.at))
        return false;
    /* The other addends hide nothing that this one does not, so those that do no more than hide can go. */
    Addends addends = {0};
    VECTOR_PUSH(rw->scratch, addends, (Addend){gate.at, 1, -INFINITY});
    for (size_t i = 0; i < core->addends.count; i++)
        if (!core->addends.items[i].fill)
            VECTOR_PUSH(rw->scratch, addends, core->addends.items[i]);
    core->addends = addends;
    core->zeroes_dead_rows = true;
    core->dead_rows_differ = false;
    core->floor = 0;
    return true;
}

static bool place_gate(Rewrite *rw, Core *core, const Element *weight, Gate gate, int splits);

/* Such as a mask of the queries times one of the keys. */
static bool place_factors(Rewrite *rw, Core *core, const Element *weight, Gate gate, int splits)
{
    Element product = gate.at;
    for (const Node *node = product.value->producer; node; node = product.value->producer) {
        bool keeps_numbers = node_is(node, "Cast") && (!dtype_is_float(node->inputs[0]->type.dtype) &&
                                                       dtype_is_float(product.value->type.dtype));
        if (!(keeps_numbers ? element_of_input(&product, 0, &product)
                            : is_layout(node) && step_back(core->scores.queries.tracer, &product)))
            break;
    }
    const Node *node = product.value->producer;
    if (!splits || gate.kind == GATE_DIVIDES || gate.kind == GATE_CLEARS_IF ||
        !(node_is(node, "Mul") || node_is(node, "And")))
        return false;
    for (int i = 0; i < 2; i++)
        if (!element_of_input(&product, i, &gate.at) || !place_gate(rw, core, weight, gate, splits - 1))
            return false;
    return true;
}

static bool place_gate(Rewrite *rw, Core *core, const Element *weight, Gate gate, int splits)
{
    const Scores *scores = &core->scores;
    Gates *place = &core->on_results;
    if (varies_with(&gate.at, scores->key)) {
        GateEffect effect = effect_of_gate(rw, scores, gate, &core->addends);
        if (effect.is_covered) {
            note_binary_source(rw, core, &effect);
            if (!effect.is_binary || effect.open.low <= MASKED_SCORE || !clear_dead_rows(rw, core, weight, gate))
                core->dead_rows_differ = true;
            return true;
        }
        if (varies_with(&gate.at, scores->queries.position))
            return place_factors(rw, core, weight, gate, splits);
        place = &core->on_values;
    }
    if (!make_buildable(rw, scores, weight, &gate.at))
        return false;
    VECTOR_PUSH(rw->scratch, *place, gate);
    return true;
}

/* The sum over keys must run along the Softmax's axis and along nothing else. It may leave out a first or last sink. */
static bool normalises_over_keys(const Core *core, const Element *weight)
{
    const Atom *key = dim_atom(core->scores.key);
    int rank = weight->value->type.rank, axis = axis_attribute(core->anchor, -1, rank);
    for (int i = 0; i < rank; i++)
        if (i != axis && key && dim_mentions(weight->index[i], key))
            return false;
    if (axis < 0)
        return false;
    Dim extra = dim_sub(value_dim(weight->value, axis), core->scores.key_count);
    Dim first = dim_sub(weight->index[axis], core->scores.key);
    return (dim_is(extra, 0) || dim_is(extra, 1)) && (dim_is(first, 0) || dim_equal(first, extra));
}

bool read_weight_path(Rewrite *rw, Core *core, Element weight, Obstacle *obstacle)
{
    const Value *softmax = core->anchor->outputs[0];
    Path path;
    if (!path_between(&path, rw, core->scores.queries.tracer->arena, softmax, weight.value))
        return obstruct(obstacle, core->anchor, "the shape of the weights is not known", "");
    const Value *shared = path_shared_value(&path, core->output->producer);
    if (shared)
        return obstruct_as_shared(obstacle, shared, true);
    Gates gates = {0};
    VECTOR(Element) places = {0};
    const Term *term = term_before_casts(trace(&path.tracer, weight));
    for (Element at = weight; term->at.value != softmax; term = term_before_casts(term)) {
        at = path_carries(&path, term->at.value) ? term->at : at;
        term = read_step(&path, core, term, &gates);
        if (!term)
            return obstruct(obstacle, at.value->producer, "it changes the weights by more than a factor", "");
        if (places.count < gates.count)
            VECTOR_PUSH(path.tracer.arena, places, at);
    }
    if (!normalises_over_keys(core, &term->at))
        return obstruct(obstacle, core->anchor, "it does not normalise over the keys that the values are summed over",
                        "");
    if (!read_score_path(rw, core, element_of(core->anchor->inputs[0], term->at.index), obstacle))
        return false;
    read_later_filters(rw, core);
    /* A gate may be computed after the Softmax, and the proof about padding takes the nodes in their order. */
    Node *before = rw->build->before;
    rw->build->before = core->output->producer;
    size_t placed = 0;
    while (placed < gates.count && place_gate(rw, core, &places.items[placed], gates.items[placed], MAX_SPLITS))
        placed++;
    rw->build->before = before;
    return placed == gates.count ||
           obstruct(obstacle, places.items[placed].value->producer,
                    "it changes the weights of keys that the Softmax saw, differently for each query", "");
}
