#include "optimizer/attention/path.h"

#include "optimizer/analysis/flow.h"

#include <math.h>

enum { MAX_PATH_LENGTH = 48, UNKNOWN = -1 };

bool path_carries(const Path *path, const Value *value)
{
    return table_get_pointer(&path->seen, value) == path;
}

static bool may_carry(const Node *node)
{
    return node && node->op &&
           (is_layout(node) || is_reduction(node) || node_has_trait(node, OP_ELEMENTWISE) || node_is(node, "Concat") ||
            node_is(node, "Pad"));
}

static bool mark_carriers(Path *path, const Value *value, int steps)
{
    if (table_get_pointer(&path->seen, value))
        return path_carries(path, value);
    const Node *node = value->producer;
    bool carries = value == path->start;
    if (!carries && steps && may_carry(node) && provenance_of(path->rw->flow, value) != FROM_SIDE_DATA)
        for (int i = 0; i < node->input_count; i++)
            carries |= node->inputs[i] && mark_carriers(path, node->inputs[i], steps - 1);
    carries &= value->type.rank != RANK_UNKNOWN;
    *table_slot_pointer(&path->seen, value) = carries ? (void *)path : path->rw;
    if (carries)
        VECTOR_PUSH(path->seen.arena, path->carriers, value);
    return carries;
}

static bool is_leaf(const Value *value, const void *context)
{
    const Path *path = context;
    return value == path->start || !path_carries(path, value);
}

bool path_between(Path *path, Rewrite *rw, Arena *arena, const Value *start, const Value *end)
{
    *path = (Path){rw, tracer_create(arena, rw->model->dims, &rw->patterns), start, {arena}};
    path->tracer.is_leaf = is_leaf;
    path->tracer.context = path;
    return mark_carriers(path, end, MAX_PATH_LENGTH);
}

const Value *path_shared_value(const Path *path, const Node *reader)
{
    for (size_t i = 0; i < path->carriers.count; i++)
        for (const Use *use = path->carriers.items[i]->uses; use; use = use->next)
            if (use->node != reader && (!node_output(use->node, 0) || !path_carries(path, use->node->outputs[0])) &&
                (use_is_graph_output(use) || node_is_read(use->node)))
                return path->carriers.items[i];
    return NULL;
}

bool is_carried(const Path *path, const Term *term)
{
    if (term->at.value && term->kind != TERM_NUMBER)
        return path_carries(path, term->at.value);
    for (int i = 0; i < MAX_OPERANDS && term->operands[i]; i++)
        if (is_carried(path, term->operands[i]))
            return true;
    return false;
}

int carried_operand(const Path *path, const Term *term, int first)
{
    bool in_first = is_carried(path, term->operands[first]);
    return in_first == is_carried(path, term->operands[first + 1]) ? -1 : first + !in_first;
}

bool leaf_is_uniform(const Path *path, const Term *term, double *number)
{
    if (is_carried(path, term))
        return false;
    Tracer tracer = tracer_create(path->tracer.arena, path->tracer.pool, path->tracer.patterns);
    if (term->kind == TERM_LOAD && !is_activation(path->rw->flow, term->at.value))
        term = trace(&tracer, term->at);
    *number = term->number;
    return term->kind == TERM_NUMBER;
}

/* Of a product, or a quotient, with a constant: the other operand. Otherwise NULL. */
static const Term *scaled_operand(const Path *path, const Term *term, double *factor)
{
    double number;
    if (term->kind == TERM_NEGATE) {
        *factor = -*factor;
        return term->operands[0];
    }
    for (int side = term->kind == TERM_MUL ? 0 : term->kind == TERM_DIV ? 1 : 2; side < 2; side++) {
        if (leaf_is_uniform(path, term->operands[side], &number)) {
            *factor = term->kind == TERM_DIV ? *factor / number : *factor * number;
            return term->operands[!side];
        }
    }
    return NULL;
}

const Term *without_factors(const Path *path, const Term *term, double *factor)
{
    for (const Term *inner = term; inner; inner = scaled_operand(path, term, factor))
        term = term_before_casts(inner);
    return term;
}

/* One filter may test what an earlier one was given. */
static bool is_tested(const Path *path, const Term *term, const Term *kept)
{
    term = term_before_casts(term);
    kept = term_before_casts(kept);
    if (same_element(&term->at, &kept->at))
        return true;
    int inner = kept->kind == TERM_SELECT && is_carried(path, kept->operands[0]) ? carried_operand(path, kept, 1) : -1;
    return inner > 0 && is_tested(path, term, kept->operands[inner]);
}

static int compare_class(Path *path, const Term *test, const Term *kept, NumberClass numbers)
{
    int side = carried_operand(path, test, 0);
    double other, own = numbers == IF_NAN ? NAN : numbers == IF_INFINITY ? INFINITY : -INFINITY;
    if (side < 0)
        return test->kind == TERM_EQUAL && is_tested(path, test->operands[0], kept) &&
                       same_element(&test->operands[0]->at, &test->operands[1]->at)
                   ? numbers != IF_NAN
                   : UNKNOWN;
    if (!is_tested(path, test->operands[side], kept) || !leaf_is_uniform(path, test->operands[!side], &other))
        return UNKNOWN;
    if (numbers == IF_FINITE)
        return test->kind == TERM_EQUAL && isinf(other) ? 0 : UNKNOWN;
    return test->kind == TERM_EQUAL ? own == other : side ? other < own : own < other;
}

/* 1, 0 or UNKNOWN, for all numbers of one class. */
static int test_class(Path *path, const Term *test, const Term *kept, NumberClass numbers)
{
    const Term *argument = term_argument(&path->tracer, test, PRIMITIVE_IS_NAN);
    if (argument)
        return is_tested(path, argument, kept) ? numbers == IF_NAN : UNKNOWN;
    argument = term_argument(&path->tracer, test, PRIMITIVE_IS_INFINITE);
    if (argument && is_tested(path, argument, kept))
        return numbers >= IF_MINUS_INFINITY &&
               node_int(test->at.value->producer, numbers == IF_INFINITY ? "detect_positive" : "detect_negative", 1);
    if (test->kind == TERM_LESS || test->kind == TERM_EQUAL)
        return compare_class(path, test, kept, numbers);
    if (test->dtype != DTYPE_BOOL || (test->kind != TERM_NOT && test->kind != TERM_MIN && test->kind != TERM_MAX))
        return UNKNOWN;
    int first = test_class(path, test->operands[0], kept, numbers), decides = test->kind == TERM_MAX;
    if (test->kind == TERM_NOT)
        return first == UNKNOWN ? UNKNOWN : !first;
    int second = test_class(path, test->operands[1], kept, numbers);
    return first == decides || second == decides ? decides : first == second ? first : UNKNOWN;
}

bool read_filter(Path *path, const Term *term, Filter *filter)
{
    int kept = term->kind == TERM_SELECT && is_carried(path, term->operands[0]) ? carried_operand(path, term, 1) : -1;
    if (kept < 0 || !leaf_is_uniform(path, term->operands[3 - kept], &filter->replacement))
        return false;
    filter->kept = term->operands[kept];
    for (NumberClass numbers = IF_FINITE; numbers < NUMBER_CLASSES; numbers++) {
        int outcome = test_class(path, term->operands[0], filter->kept, numbers);
        if (outcome == UNKNOWN)
            return false;
        filter->replaces[numbers] = outcome == (kept == 2);
    }
    return !filter->replaces[IF_FINITE];
}
