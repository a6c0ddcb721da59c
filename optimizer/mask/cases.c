#include "optimizer/mask/cases.h"

#include "optimizer/analysis/flow.h"

#include <math.h>

typedef enum { OF_NO_TOKEN, OF_KEY, OF_QUERY } Token;

Dim own_slot(const Scores *scores)
{
    return dim_add(scores->queries.position, dim_sub(scores->key_count, scores->queries.length));
}

static Token token_at(const Cases *cases, const Element *at)
{
    const Scores *scores = cases->scores;
    if (!at->value || at->value->type.constant || is_activation(cases->flow, at->value) ||
        !dim_equal(type_count(&at->value->type), dim_mul(scores->queries.batch, scores->key_count)))
        return OF_NO_TOKEN;
    Dim slot = dim_sub(dim_without_bounds(element_offset(at)), dim_mul(scores->queries.row, scores->key_count));
    return dim_equal(slot, scores->key) ? OF_KEY : dim_equal(slot, own_slot(scores)) ? OF_QUERY : OF_NO_TOKEN;
}

static bool has_load(const Term *term)
{
    for (int i = 0; i < MAX_OPERANDS && term->operands[i]; i++)
        if (has_load(term->operands[i]))
            return true;
    return term->kind == TERM_LOAD || (term->kind == TERM_NONNEGATIVE && dim_has_kind(term->integer, ATOM_NUMBER));
}

/* True if nothing in the term varies but its flags. */
static bool follows_from_flags(const Cases *cases, const Term *term);

static bool operands_follow_from_flags(const Cases *cases, const Term *term)
{
    for (int i = 0; i < MAX_OPERANDS && term->operands[i]; i++)
        if (!follows_from_flags(cases, term->operands[i]))
            return false;
    return term->operands[0] || term->kind == TERM_NUMBER ||
           (term->kind == TERM_INTEGER && dim_is_constant(term->integer));
}

static bool may_be_flag(const Cases *cases, const Term *term)
{
    return (term->kind == TERM_LOAD || !dtype_is_float(term->dtype)) && token_at(cases, &term->at) && has_load(term);
}

static bool follows_from_flags(const Cases *cases, const Term *term)
{
    return may_be_flag(cases, term) || operands_follow_from_flags(cases, term);
}

/* A flag is data with one element for each token: an input, or the first such value on a way that we cannot follow. */
static Token flag_of(const Cases *cases, const Term *term)
{
    return may_be_flag(cases, term) && !operands_follow_from_flags(cases, term) ? token_at(cases, &term->at)
                                                                                : OF_NO_TOKEN;
}

static bool as_constant(const Term *term, double *constant)
{
    const double largest_exact = 0x1p23;
    *constant = term->kind == TERM_NUMBER ? term->number : (double)term->integer.constant;
    bool is_constant = term->kind == TERM_NUMBER || (term->kind == TERM_INTEGER && dim_is_constant(term->integer));
    return is_constant && fabs(*constant) < largest_exact && *constant == floor(*constant);
}

static bool keeps_value(const Term *cast)
{
    DType from = cast->operands[0]->dtype;
    return cast->dtype != DTYPE_BOOL && dtype_size(cast->dtype) >= sizeof(float) &&
           (!dtype_is_float(from) || dtype_is_float(cast->dtype));
}

/* How `term` looks at its operand, which `outer` says for a cast that changes nothing. */
static Padding test_on_operand(const Term *term, int operand, Padding outer)
{
    Padding test = {.test = TEST_EQUAL};
    if (term->kind == TERM_CAST && keeps_value(term))
        return outer;
    if (term->kind == TERM_CAST && term->dtype == DTYPE_BOOL)
        return test;
    if ((term->kind == TERM_EQUAL || term->kind == TERM_LESS) &&
        as_constant(term->operands[1 - operand], &test.constant)) {
        test.test = term->kind == TERM_EQUAL ? TEST_EQUAL : operand == 0 ? TEST_LESS : TEST_GREATER;
        return test;
    }
    return (Padding){.assumes_binary = true};
}

static void note_flag(Cases *cases, Value *source, Padding test)
{
    if (source->type.dtype == DTYPE_BOOL)
        test = (Padding){0};
    if (!cases->flag.source)
        cases->flag = test;
    else if (cases->flag.source != source)
        cases->has_conflict = true;
    else if (test.assumes_binary || test.test != cases->flag.test || test.constant != cases->flag.constant)
        cases->flag = (Padding){.assumes_binary = true};
    cases->flag.source = source;
}

/* Writes an integer as slope * distance + rest. */
static bool split_by_distance(const Scores *scores, Dim integer, int64_t *slope, Dim *rest)
{
    Dim factor = dim_of(0);
    *rest = integer = dim_without_bounds(integer);
    if (dim_atom(scores->key) && !dim_split_linear(integer, dim_atom(scores->key), &factor, rest))
        return false;
    *slope = factor.constant;
    *rest = dim_add(*rest, dim_mul(factor, own_slot(scores)));
    return dim_is_constant(factor);
}

static void add_band(Cases *cases, int64_t start)
{
    int at = 0;
    while (at < cases->band_count && cases->starts[at] < start)
        at++;
    if (cases->band_count == MAX_BANDS || (at < cases->band_count && cases->starts[at] == start))
        return;
    for (int i = cases->band_count++; i > at; i--)
        cases->starts[i] = cases->starts[i - 1];
    cases->starts[at] = start;
}

static void note_threshold(Cases *cases, Dim integer)
{
    int64_t slope;
    Dim rest;
    if (!split_by_distance(cases->scores, integer, &slope, &rest) || !slope || !dim_is_constant(rest))
        return;
    Dim steps = dim_div(rest, slope > 0 ? dim_of(slope) : dim_negate(dim_of(slope)));
    add_band(cases, (slope > 0 ? dim_negate(steps) : dim_add(steps, dim_of(1))).constant);
}

static void survey(Cases *cases, const Term *term, Padding test, bool inputs_only)
{
    if (flag_of(cases, term) && (!inputs_only || term->at.value->is_input)) {
        cases->reads_query |= flag_of(cases, term) == OF_QUERY;
        note_flag(cases, term->at.value, test);
        return;
    }
    if (term->kind == TERM_NONNEGATIVE)
        note_threshold(cases, term->integer);
    for (int i = 0; i < MAX_OPERANDS && term->operands[i]; i++)
        survey(cases, term->operands[i], test_on_operand(term, i, test), inputs_only);
}

/* Beside a mask input there may be values that only follow from it, such as a running count. Those are left unknown. */
Cases cases_of(const Scores *scores, const Flow *flow, const Term *term)
{
    Cases cases;
    for (int inputs_only = 0; inputs_only < 2; inputs_only++) {
        cases = (Cases){scores, flow, .band_count = 3, .starts = {INT64_MIN, 0, 1}};
        survey(&cases, term, (Padding){.assumes_binary = true}, inputs_only);
        if (!cases.has_conflict)
            return cases;
    }
    cases.flag = (Padding){0};
    return cases;
}

static Dim band_first(const Cases *cases, int band)
{
    return band ? dim_of(cases->starts[band]) : dim_sub(dim_of(1), cases->scores->key_count);
}

static Dim band_last(const Cases *cases, int band)
{
    Dim end = band + 1 < cases->band_count ? dim_of(cases->starts[band + 1]) : cases->scores->queries.length;
    return dim_sub(end, dim_of(1));
}

bool band_occurs(const Cases *cases, int band)
{
    return !dim_at_least(band_first(cases, band), cases->scores->queries.length) &&
           !dim_at_least(dim_negate(cases->scores->key_count), band_last(cases, band));
}

/* A linear function is least at one end of the band and greatest at the other. */
static Interval evaluate_threshold(const Cases *cases, Dim integer, int band)
{
    int64_t slope;
    Dim rest;
    if (!split_by_distance(cases->scores, integer, &slope, &rest))
        return interval_unknown(DTYPE_BOOL);
    Dim first = dim_add(dim_mul(dim_of(slope), band_first(cases, band)), rest);
    Dim last = dim_add(dim_mul(dim_of(slope), band_last(cases, band)), rest);
    if (dim_at_least(slope > 0 ? first : last, dim_of(0)))
        return (Interval){1, 1};
    return (Interval){0, dim_at_least(dim_of(-1), slope > 0 ? last : first) ? 0 : 1};
}

/* All values on one side of the test behave alike, so one stands for them. */
static Interval flag_value(const Padding *flag, int passes)
{
    if (passes == QUERY_UNKNOWN)
        return interval_hull(flag_value(flag, false), flag_value(flag, true));
    double value = flag->constant + (flag->test == TEST_EQUAL ? !passes : flag->test == TEST_LESS ? -passes : passes);
    return (Interval){value, value};
}

/* Every case bounds the reduction one way. The query's own slot is surely among the keys, which bounds it the other. */
static Interval evaluate_reduction(const Cases *cases, const Term *term, int query_passes)
{
    const Interval nothing = {INFINITY, -INFINITY};
    Interval all = nothing, own = nothing;
    Cases of_any_key = *cases;
    of_any_key.pinned = NULL;
    for (int band = 0; band < cases->band_count; band++) {
        for (int passes = 0; passes < 2 && band_occurs(cases, band); passes++) {
            Interval value = evaluate_case(&of_any_key, term->operands[0], (Case){passes, band, query_passes});
            all = interval_hull(all, value);
            if (cases->starts[band] == 0 && (query_passes == QUERY_UNKNOWN || query_passes == passes))
                own = interval_hull(own, value);
        }
    }
    if (own.low > own.high || !dim_at_least(cases->scores->key_count, cases->scores->queries.length))
        own = all;
    if (term->kind == TERM_MIN_OVER_KEYS)
        return (Interval){all.low, own.high};
    if (term->kind == TERM_MAX_OVER_KEYS)
        return (Interval){own.low, all.high};
    return (Interval){all.low >= 0 ? own.low : -INFINITY, all.high <= 0 ? own.high : INFINITY};
}

static bool has_reduction(const Term *term)
{
    for (int i = 0; i < MAX_OPERANDS && term->operands[i]; i++)
        if (has_reduction(term->operands[i]))
            return true;
    return term->kind >= TERM_MIN_OVER_KEYS;
}

static Interval evaluate_formula(const Cases *cases, const Term *term, Case when)
{
    if (cases->pinned && same_element(&term->at, &cases->pinned->at))
        return (Interval){cases->pinned_truth, cases->pinned_truth};
    Token token = term->at.value == cases->flag.source ? flag_of(cases, term) : OF_NO_TOKEN;
    if (token)
        return flag_value(&cases->flag, token == OF_KEY ? when.key_passes : when.query_passes);
    switch (term->kind) {
    case TERM_LOAD:
    case TERM_NUMBER:
    case TERM_INTEGER:
        return interval_of_leaf(term);
    case TERM_NONNEGATIVE:
        return evaluate_threshold(cases, term->integer, when.band);
    case TERM_MIN_OVER_KEYS:
    case TERM_MAX_OVER_KEYS:
    case TERM_SUM_OVER_KEYS:
        /* Nested reductions would multiply the cases. */
        return has_reduction(term->operands[0]) ? (Interval){-INFINITY, INFINITY}
                                                : evaluate_reduction(cases, term, when.query_passes);
    default: {
        Interval operands[MAX_OPERANDS] = {{0}};
        for (int i = 0; i < MAX_OPERANDS && term->operands[i]; i++)
            operands[i] = evaluate_case(cases, term->operands[i], when);
        return interval_apply(term->kind, term->dtype, operands);
    }
    }
}

Interval evaluate_case(const Cases *cases, const Term *term, Case when)
{
    const Interval modest = {-100, 100}, value = evaluate_formula(cases, term, when);
    bool is_wide = value.low < modest.low || value.high > modest.high;
    bool is_bias = cases->trusts_biases && is_wide && term->at.value && dtype_is_float(term->dtype) &&
                   !(reach_of_addends(cases->trusts_biases, &(Addends){&(Addend){term->at}, 1}) & REACHES_HIDING);
    return is_bias ? modest : value;
}
