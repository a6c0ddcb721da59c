/*
 * Holds every entry of the table against itself on random nodes. No node may crash it, and symbolic shapes, tracked
 * elements, index maps and dependences must agree with what `eval` does. OPS_TRIALS sets the number of nodes for each
 * operator.
 */

#include "ops/walk.h"
#include "tests/unit/ops/random_node.h"
#include "tests/unit/suite.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const char suite_name[] = "operator table";

enum { USUAL_TRIALS = 300, MAX_TRIED_ELEMENTS = 1 << 14 };

/* Unlike ck_assert_msg, this writes nothing while all is well. */
#define EXPECT(trial, seed, condition)                                                                                 \
    do {                                                                                                               \
        if (!(condition))                                                                                              \
            ck_abort_msg("%s, seed %d: not so that %s", (trial)->node->op_type, seed, #condition);                     \
    } while (0)

typedef struct {
    RandomNode trial;
    int seed;
    Tensor out[MAX_RANDOM_OUTPUTS];
} Case;

/* Valid nodes may ask for gigabytes. */
static bool is_affordable(Case *tried)
{
    Node *node = tried->trial.node;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i])
            node->inputs[i]->type = type_of_tensor(tried->trial.in[i]);
    if (node_infer(node, tried->trial.small.err) != OK)
        return true;
    for (int i = 0; i < node->output_count; i++) {
        const Type *type = &node->outputs[i]->type;
        if (type->rank != RANK_UNKNOWN && dim_at_least(type_count(type), dim_of(MAX_TRIED_ELEMENTS)))
            return false;
    }
    return true;
}

static bool actual_size(const Atom *atom, const void *context, Dim *size)
{
    const Case *tried = context;
    const Value *value = atom->origin;
    if (atom->kind == ATOM_INPUT_SIZE)
        *size = dim_of(((const Tensor *)atom->origin)->dims[atom->axis]);
    else if (atom->kind == ATOM_FOUND_SIZE)
        *size = dim_of(tried->out[value->output_index].dims[atom->axis]);
    return atom->kind == ATOM_INPUT_SIZE || atom->kind == ATOM_FOUND_SIZE;
}

/* True unless the Dim surely has another value in this case. */
static bool comes_to(const Case *tried, Dim dim, int64_t actual)
{
    dim = dim_rewrite(dim, actual_size, tried);
    return !dim_is_constant(dim) || dim.constant == actual;
}

/* Replaces some sizes by symbols, and forgets some ranks and elements. */
static void blur_inputs(RandomNode *trial)
{
    for (int i = 0; i < trial->node->input_count; i++) {
        if (!trial->node->inputs[i] || random_below(trial, i ? 3 : 1))
            continue;
        Type *type = &trial->node->inputs[i]->type;
        type->constant = NULL;
        for (int axis = 0; axis < type->rank; axis++)
            if (random_below(trial, 2))
                type->dims[axis] =
                    dim_input_size(trial->small.model->dims, trial->in[i], axis, type->dims[axis].constant > 0);
        if (random_below(trial, 16) == 0)
            type->rank = RANK_UNKNOWN;
    }
}

/* False if an assumption fails, as when a size of 1 is broadcast. */
static bool bindings_hold(const Case *tried)
{
    const DimPool *pool = tried->trial.small.model->dims;
    for (size_t i = 0; i < dim_binding_count(pool); i++) {
        const Binding *binding = dim_binding(pool, i);
        bool holds = comes_to(tried, dim_sub(dim_of_atom(binding->atom), binding->value), 0);
        if (!holds && binding->why == EQUALITY_ASSUMED)
            return false;
        EXPECT(&tried->trial, tried->seed, holds);
    }
    return true;
}

static void check_index_map(const Case *tried, int output)
{
    const Node *node = tried->trial.node;
    const Tensor *in = tried->trial.in[0], *out = &tried->out[output];
    size_t size = dtype_size(in->dtype);
    int64_t at[MAX_RANK] = {0};
    for (int64_t flat = 0; flat < tensor_count(out); flat++, next_index(out->rank, out->dims, at)) {
        Dim index[MAX_RANK], source[MAX_RANK];
        for (int axis = 0; axis < out->rank; axis++)
            index[axis] = dim_of(at[axis]);
        if (!node->op->index_map(node, output, index, source))
            return;
        int64_t from = 0;
        for (int axis = 0; axis < in->rank; axis++) {
            Dim position = dim_rewrite(source[axis], actual_size, tried);
            if (!dim_is_constant(position))
                return;
            EXPECT(&tried->trial, tried->seed, dim_within(position, dim_of(in->dims[axis])));
            from = from * in->dims[axis] + position.constant;
        }
        EXPECT(&tried->trial, tried->seed,
               memcmp((char *)in->data + from * size, (char *)out->data + flat * size, size) == 0);
    }
}

/* True if the entry lets this element of an output depend on that one of an input. */
static bool may_depend(const Case *tried, int output, const int64_t *at, int input, const int64_t *changed)
{
    Dim index[MAX_RANK];
    for (int axis = 0; axis < tried->out[output].rank; axis++)
        index[axis] = dim_of(at[axis]);
    Dependence on = node_dependence(tried->trial.node, output, input, index);
    for (int axis = 0; axis < tried->trial.in[input]->rank; axis++)
        if (!(on.combined >> axis & 1) && !comes_to(tried, on.index[axis], changed[axis]))
            return false;
    return true;
}

/* Changes one element of an input, and sees what moves. */
static void check_dependence(Case *tried, int input)
{
    RandomNode *trial = &tried->trial;
    const Tensor *given = trial->in[input], *in[MAX_RANDOM_INPUTS];
    if (!given || !dtype_is_number(given->dtype) || !tensor_count(given) || trial->node->inputs[input]->type.elements ||
        trial->node->op->shape_inputs >> input & 1 || node_purpose(trial->node, input) == FOR_AXES)
        return;
    int64_t flat = random_below(trial, (int)tensor_count(given)), changed[MAX_RANK] = {0};
    for (int64_t i = 0; i < flat; i++)
        next_index(given->rank, given->dims, changed);
    Tensor *other = tensor_create(trial->small.arena, given->dtype, given->rank, given->dims, given->data);
    store_double(other->dtype, other->data, flat, tensor_double(given, flat) == 0);
    memcpy(in, trial->in, sizeof in);
    in[input] = other;
    Tensor out[MAX_RANDOM_OUTPUTS];
    if (node_evaluate(trial->node, in, out, trial->small.arena, trial->small.err) != OK)
        return;
    for (int i = 0; i < trial->node->output_count && dtype_is_number(out[i].dtype); i++) {
        int64_t at[MAX_RANK] = {0};
        for (int64_t j = 0; j < tensor_count(&out[i]); j++, next_index(out[i].rank, out[i].dims, at)) {
            double before = tensor_double(&tried->out[i], j), after = tensor_double(&out[i], j);
            if (before != after && !(isnan(before) && isnan(after)))
                EXPECT(trial, tried->seed, may_depend(tried, i, at, input, changed));
        }
    }
}

static void check_inference(Case *tried)
{
    RandomNode *trial = &tried->trial;
    EXPECT(trial, tried->seed, node_infer(trial->node, trial->small.err) == OK);
    for (int i = 0; i < trial->node->output_count && bindings_hold(tried); i++) {
        const Type *type = &trial->node->outputs[i]->type;
        const Tensor *out = &tried->out[i];
        EXPECT(trial, tried->seed, type->dtype == out->dtype || type->dtype == DTYPE_UNKNOWN);
        EXPECT(trial, tried->seed, type->rank == out->rank || type->rank == RANK_UNKNOWN);
        /* Any size would do for the -1 of an empty tensor, and a symbol cannot tell which one is taken. */
        bool is_open = node_is(trial->node, "Reshape") && tensor_count(out) == 0;
        for (int axis = 0; axis < type->rank && !is_open; axis++)
            EXPECT(trial, tried->seed, comes_to(tried, type->dims[axis], out->dims[axis]));
        for (int64_t flat = 0; type->elements && flat < tensor_count(out); flat++)
            EXPECT(trial, tried->seed, comes_to(tried, type->elements[flat], tensor_integer(out, flat)));
        if (trial->node->op->index_map)
            check_index_map(tried, i);
    }
    bool couples_by_rounding = node_has_trait(trial->node, OP_ROUNDS_BY_RANGE);
    for (int i = couples_by_rounding; i < trial->node->input_count && bindings_hold(tried); i++)
        check_dependence(tried, i);
}

static void try_case(Case *tried)
{
    RandomNode *trial = &tried->trial;
    Error *err = trial->small.err;
    if (!is_affordable(tried))
        return;
    if (node_evaluate(trial->node, trial->in, tried->out, trial->small.arena, err) != OK) {
        EXPECT(trial, tried->seed, strstr(err->message, "node 'tried': ") != NULL);
        blur_inputs(trial);
        node_infer(trial->node, err); /* either result is fair, but for a crash */
        return;
    }
    check_inference(tried);
    /* Symbols are taken to stand for a form that the standard allows. */
    if (node_infer_or_refuse(trial->node, err) != OK || trial->node->refusal)
        return;
    blur_inputs(trial);
    check_inference(tried);
}

START_TEST(an_entry_agrees_with_itself)
{
    const char *wanted = getenv("OPS_TRIALS");
    long trials = wanted ? strtol(wanted, NULL, 10) : USUAL_TRIALS;
    const OpDef *op = op_at((size_t)_i);
    ck_assert_ptr_eq(op_find(op->domain, op->name, op->since_opset), op);
    ck_assert_ptr_null(op_find(op->domain, op->name, op->since_opset - 1));
    for (int seed = 0; seed < trials; seed++) {
        Case tried = {.seed = seed};
        random_node_open(&tried.trial, op, (uint64_t)seed);
        try_case(&tried);
        small_model_destroy(&tried.trial.small);
    }
}
END_TEST

void add_tests(TCase *tests)
{
    int count = 0;
    while (op_at((size_t)count))
        count++;
    tcase_add_loop_test(tests, an_entry_agrees_with_itself, 0, count);
}
