#include "optimizer/analysis/flow.h"
#include "optimizer/attention/core.h"

#include <math.h>

enum { MAX_PATH_STEPS = 24, SEARCH_BUDGET = 200 };

bool is_plain_product(const Node *node)
{
    bool is_fused = node_is_microsoft(node, "FusedMatMul") && !node_int(node, "transBatchA", 0) &&
                    !node_int(node, "transBatchB", 0);
    return (is_fused || node_is(node, "MatMul")) && node->op && node->inputs[0]->type.rank >= 2 &&
           node->inputs[1]->type.rank >= 2 && node->outputs[0]->type.rank >= 2;
}

Dim product_inner_size(const Node *product)
{
    return value_dim(product->inputs[0], node_int(product, "transA", 0) ? -2 : -1);
}

bool product_operand(const Element *result, int operand, Dim inner, Element *element)
{
    const Node *product = result->value->producer;
    int rank = result->value->type.rank;
    Element full = *result;
    Dim outer = result->index[operand ? rank - 1 : rank - 2];
    bool inner_is_last = (operand == 0) == !node_int(product, operand ? "transB" : "transA", 0);
    full.index[rank - 2] = inner_is_last ? outer : inner;
    full.index[rank - 1] = inner_is_last ? inner : outer;
    return element_broadcast(product->inputs[operand], rank, full.index, element);
}

static bool may_carry_scores(const Node *node, int input)
{
    if (node_is(node, "Where"))
        return input > 0;
    if (node_is(node, "Add") || node_is(node, "Sum") || node_is(node, "Mul") || node_is(node, "Max"))
        return true;
    return input == 0 && (is_layout(node) || is_float_cast(node) || node_is(node, "Sub") || node_is(node, "Div") ||
                          node_is(node, "Tanh") || node_is(node, "Clip"));
}

typedef struct {
    const Flow *flow;
    int budget;
    const Node *product;
    int input; /* of the first node, towards it */
} Search;

/* The product at most `steps` nodes up. */
static bool search_up(Search *search, const Value *value, int steps)
{
    const Node *node = value->producer;
    if (!node || !node->op || provenance_of(search->flow, value) == FROM_SIDE_DATA || --search->budget < 0)
        return false;
    if (is_plain_product(node) && provenance_of(search->flow, node->inputs[0]) != FROM_SIDE_DATA &&
        provenance_of(search->flow, node->inputs[1]) != FROM_SIDE_DATA) {
        search->product = node;
        return true;
    }
    for (int i = 0; i < node->input_count && steps; i++) {
        if (node->inputs[i] && may_carry_scores(node, i) && search_up(search, node->inputs[i], steps - 1)) {
            search->input = i;
            return true;
        }
    }
    return false;
}

/* The nearest, since a bias may come from a product too. */
static Search nearest_product(const Flow *flow, const Value *value)
{
    Search search = {flow};
    for (int steps = 0; steps <= MAX_PATH_STEPS && !search.product; steps++) {
        search.budget = SEARCH_BUDGET;
        search_up(&search, value, steps);
    }
    return search;
}

const Node *score_product(const Flow *flow, const Value *scores)
{
    return nearest_product(flow, scores).product;
}

typedef struct {
    Rewrite *rw;
    Core *core;
    Obstacle *obstacle;
    Element at;
    double factor; /* by which the Softmax sees the current element */
} Path;

static bool uniform_operand(const Path *path, int input, double *number)
{
    return input_is_uniform(path->core->scores.queries.tracer, &path->at, input, number);
}

static bool add_addend(Path *path, Addend addend)
{
    const Node *node = path->at.value->producer;
    if (path->core->softcap)
        return obstruct(path->obstacle, node, "it adds to the scores before they are capped", "");
    if (!addend_is_buildable(&path->core->scores, &addend))
        return obstruct(path->obstacle, node, "what it adds has a layout that no attention operator takes", "");
    VECTOR_PUSH(path->rw->scratch, path->core->addends, addend);
    return true;
}

/* Subtracting each row's maximum is how a Softmax is kept from overflowing. It changes nothing. */
static bool is_row_maximum(const Path *path, const Value *value, const Value *scores)
{
    const Node *maximum = value_made_by(value, "ReduceMax");
    int axis = maximum && maximum->inputs[0] == scores && node_int(maximum, "keepdims", 1) ? reduced_axis(maximum) : -1;
    return axis >= 0 && !path->core->softcap && dim_equal(path->at.index[axis], path->core->scores.key);
}

static bool read_sum(Path *path, const Node *node, int scores)
{
    for (int i = 0; i < node->input_count; i++) {
        Addend addend = {.factor = node_is(node, "Sub") ? -path->factor : path->factor};
        if (i == scores || is_row_maximum(path, node->inputs[i], node->inputs[scores]))
            continue;
        if (!element_of_input(&path->at, i, &addend.at))
            return obstruct(path->obstacle, node, "the shape of what it adds is not known", "");
        if (!add_addend(path, addend))
            return false;
    }
    return true;
}

/* Replacing a score by one that has no weight is the same as adding that one to it. */
static bool read_fill(Path *path, Node *node, int scores)
{
    Builder *build = path->rw->build;
    double fill;
    Addend addend = {.factor = 1};
    if (!uniform_operand(path, scores == 1 ? 2 : 1, &fill) || !(fill * path->factor <= MASKED_SCORE) ||
        !element_of_input(&path->at, 0, &addend.at))
        return obstruct(path->obstacle, node, "it replaces scores by values that still carry weight", "");
    addend.fill = fill * path->factor;
    /* Clearing the same weights afterwards matters only in a row that sees no key, which then gives 0. */
    Core *core = path->core;
    if (core->cleared.value == addend.at.value && core->cleared_if == (scores == 2) && !core->addends.count &&
        dim_equal(element_offset(&core->cleared), element_offset(&addend.at))) {
        core->cleared.value = NULL;
        core->zeroes_dead_rows = true;
        addend.fill = -INFINITY;
    }
    Value *zero = build_scalar(build, DTYPE_FLOAT32, 0), *low = build_scalar(build, DTYPE_FLOAT32, addend.fill);
    addend.at.value = BUILD(build, "Where", node->inputs[0], scores == 1 ? zero : low, scores == 1 ? low : zero);
    return addend.at.value->type.rank != RANK_UNKNOWN && add_addend(path, addend);
}

/* A factor that varies is harmless if it is 1 wherever a key counts. The masks decide that later. */
static bool read_gate(Path *path, const Node *node, int scores)
{
    Builder *build = path->rw->build;
    Addend gate = {.factor = 1};
    Value *factor = node->inputs[!scores];
    if (!node_is(node, "Mul") || !path->core->addends.count || !element_of_input(&path->at, !scores, &gate.at))
        return obstruct(path->obstacle, node, "it scales the scores by something other than one constant", "");
    Value *is_one = BUILD(build, "Equal", factor, build_scalar(build, factor->type.dtype, 1));
    Value *zero = build_scalar(build, DTYPE_FLOAT32, 0);
    gate.at.value = BUILD(build, "Where", is_one, zero, build_scalar(build, DTYPE_FLOAT32, -INFINITY));
    if (!path->core->gates.count)
        path->core->addends_after_gates = path->core->addends.count;
    VECTOR_PUSH(path->rw->scratch, path->core->gates, gate);
    return true;
}

static bool read_scaling(Path *path, const Node *node, int scores)
{
    double number;
    if (!uniform_operand(path, !scores, &number))
        return read_gate(path, node, scores);
    path->factor = node_is(node, "Mul") ? path->factor * number : path->factor / number;
    return true;
}

static bool read_floor(const Path *path, const Node *node, int scores)
{
    double floor;
    bool is_clip = node_is(node, "Clip");
    if (node->input_count == 2 && uniform_operand(path, is_clip ? 1 : !scores, &floor) &&
        floor * path->factor <= MASKED_SCORE && path->factor > 0) {
        Core *core = path->core;
        core->adds_after_floor |= core->addends.count > 0;
        core->floor = core->floor ? fmax(core->floor, floor * path->factor) : floor * path->factor;
        return true;
    }
    return obstruct(path->obstacle, node, "it clamps the scores", "");
}

static bool read_step(Path *path, Node *node, int scores)
{
    if (node_is(node, "Add") || node_is(node, "Sum") || node_is(node, "Sub"))
        return read_sum(path, node, scores);
    if (node_is(node, "Mul") || node_is(node, "Div"))
        return read_scaling(path, node, scores);
    if (node_is(node, "Where"))
        return read_fill(path, node, scores);
    if (node_is(node, "Max") || node_is(node, "Clip"))
        return read_floor(path, node, scores);
    if (!node_is(node, "Tanh"))
        return true;
    if (path->core->softcap || path->factor == 0)
        return obstruct(path->obstacle, node, "the scores are capped twice", "");
    path->core->softcap = fabs(path->factor);
    return true;
}

static bool has_other_reader(const Value *value, const Node *reader)
{
    for (const Use *use = value->uses; use; use = use->next)
        if (use->node != reader &&
            !(node_is(use->node, "ReduceMax") && value_only_reader(use->node->outputs[0]) == reader))
            return true;
    return false;
}

static bool read_product(Path *path)
{
    Core *core = path->core;
    const Node *product = path->at.value->producer;
    const Atom *key = dim_atom(core->scores.key), *position = dim_atom(core->scores.queries.position);
    int rank = path->at.value->type.rank;
    int keys = (key && dim_mentions(path->at.index[rank - 2], key)) ||
                       (position && dim_mentions(path->at.index[rank - 1], position))
                   ? 0
                   : 1;
    core->product = product;
    core->scale = path->factor * node_float(product, "alpha", 1);
    if (!product_operand(&path->at, !keys, core->scores.queries.channel, &core->query) ||
        !product_operand(&path->at, keys, core->scores.queries.channel, &core->key))
        return obstruct(path->obstacle, product, "the shapes of its operands are not known", "");
    return true;
}

bool read_score_path(Rewrite *rw, Core *core, Element scores, Obstacle *obstacle)
{
    Path path = {rw, core, obstacle, scores, 1};
    const Node *product = score_product(rw->flow, scores.value);
    for (const Node *reader = core->anchor;;) {
        Node *node = path.at.value->producer;
        if (has_other_reader(path.at.value, reader))
            return obstruct_as_shared(obstacle, path.at.value, false);
        if (node == product)
            return core->cleared.value
                       ? obstruct(obstacle, core->anchor, "weights of keys that it saw are set to 0", "")
                       : read_product(&path);
        int input = nearest_product(rw->flow, path.at.value).input;
        if (!read_step(&path, node, input))
            return false;
        bool followed = is_layout(node) ? step_back(core->scores.queries.tracer, &path.at)
                                        : element_of_input(&path.at, input, &path.at);
        if (!followed)
            return obstruct(obstacle, node, "the shape of the scores is not known here", "");
        reader = node;
    }
}
