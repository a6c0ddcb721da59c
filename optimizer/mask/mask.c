/* Reads padding, causality and a window off the cases of each addend. */

#include "optimizer/mask/cases.h"
#include "optimizer/mask/declared.h"
#include "optimizer/mask/sources.h"

#include <math.h>

enum { MAX_SPLIT_DEPTH = 4 };

/* Adding the same to every score changes nothing, unless it is so large that the scores lose their digits. */
static const double largest_harmless_shift = 100;
/* No product outweighs a score this far down. */
static const double strong_score = -1e30;

typedef struct {
    Rewrite *rw;
    const Scores *scores;
    bool self_attention;
} Analysis;

/* The bounds of an addend in each case. */
typedef struct {
    Cases cases;
    Interval values[2][MAX_BANDS];
    bool occurs[2][MAX_BANDS];
} Grid;

bool same_padding(const Padding *a, const Padding *b)
{
    return a->source == b->source && a->test == b->test && a->constant == b->constant && a->real_if == b->real_if;
}

Padding as_binary(const Padding *padding)
{
    double constant = padding->constant;
    bool zero_passes = padding->test == TEST_EQUAL  ? constant == 0
                       : padding->test == TEST_LESS ? constant > 0
                                                    : constant < 0;
    return (Padding){padding->source, TEST_EQUAL, 0, zero_passes == padding->real_if, padding->is_declared, true};
}

static void fill_grid(Grid *grid, const Term *term, double factor, int query_passes)
{
    for (int band = 0; band < grid->cases.band_count; band++) {
        for (int passes = 0; passes < 2; passes++) {
            Interval operands[] = {evaluate_case(&grid->cases, term, (Case){passes, band, query_passes}),
                                   {factor, factor}};
            grid->values[passes][band] = interval_apply(TERM_MUL, DTYPE_FLOAT64, operands);
            bool contradicts_query = grid->cases.starts[band] == 0 && query_passes == !passes;
            grid->occurs[passes][band] = band_occurs(&grid->cases, band) && !contradicts_query;
        }
    }
}

static bool is_hidden(const Grid *grid, int passes, int band)
{
    return !grid->occurs[passes][band] || grid->values[passes][band].high <= MASKED_SCORE;
}

static bool band_is_hidden(const Grid *grid, int band)
{
    return is_hidden(grid, 0, band) && is_hidden(grid, 1, band);
}

static bool hides_all(const Grid *grid, int passes)
{
    for (int band = 0; band < grid->cases.band_count; band++)
        if (!is_hidden(grid, passes, band))
            return false;
    return true;
}

static void read_structure(const Grid *grid, Mask *mask)
{
    const Cases *cases = &grid->cases;
    if (cases->flag.source && hides_all(grid, 0) != hides_all(grid, 1)) {
        mask->padding = cases->flag;
        mask->padding.real_if = hides_all(grid, 0);
    }
    mask->causal = true;
    for (int band = 0; band < cases->band_count; band++)
        mask->causal &= cases->starts[band] < 1 || band_is_hidden(grid, band);
    for (int band = 0; cases->starts[band + 1] <= 0 && band_is_hidden(grid, band); band++)
        if (band_occurs(cases, band))
            mask->window = 1 - cases->starts[band + 1];
    for (int band = cases->band_count - 1; !mask->causal && cases->starts[band] >= 1 && band_is_hidden(grid, band);
         band--)
        if (band_occurs(cases, band))
            mask->ahead = cases->starts[band];
}

/* True if every case that the structure leaves visible gets one and the same number. */
static bool structure_is_all(const Grid *grid, Mask *mask)
{
    const Interval *kept = NULL;
    bool all = true;
    for (int band = 0; band < grid->cases.band_count; band++) {
        int64_t start = grid->cases.starts[band];
        for (int passes = 0; passes < 2; passes++) {
            const Interval *value = &grid->values[passes][band];
            if (!grid->occurs[passes][band])
                continue;
            if ((mask->padding.source && passes != mask->padding.real_if) || (mask->causal && start >= 1) ||
                (mask->window && start <= -mask->window) || (mask->ahead && start >= mask->ahead)) {
                mask->is_weak |= value->high > strong_score;
                continue;
            }
            kept = kept ? kept : value;
            all &= value->low == kept->high && value->high == kept->low && fabs(kept->low) <= largest_harmless_shift;
        }
    }
    mask->shift = all && kept ? kept->low : 0;
    return all && kept;
}

static double score_of_padding(const Grid *grid, const Mask *mask)
{
    Interval all = {INFINITY, -INFINITY};
    for (int band = 0; mask->padding.source && band < grid->cases.band_count; band++)
        if (band_occurs(&grid->cases, band))
            all = interval_hull(all, grid->values[!mask->padding.real_if][band]);
    return !mask->padding.source ? 0 : all.low == all.high && !mask->padded_queries_differ ? all.low : NAN;
}

static bool describe(Grid *grid, const Term *term, double factor, int query_passes, Mask *mask)
{
    *mask = (Mask){.padded_queries_differ = query_passes != QUERY_UNKNOWN};
    fill_grid(grid, term, factor, query_passes);
    read_structure(grid, mask);
    mask->padded_score = score_of_padding(grid, mask);
    return structure_is_all(grid, mask);
}

/* Padding is hidden from padding too. Otherwise the flag marks two kinds of real tokens, such as two segments. */
static bool hides_padding_from_itself(Grid *grid, const Term *term, double factor, int real_if)
{
    if (!grid->cases.reads_query)
        return true;
    fill_grid(grid, term, factor, !real_if);
    for (int band = 0; band < grid->cases.band_count; band++)
        if (grid->cases.starts[band] != 0 && !is_hidden(grid, !real_if, band))
            return false;
    return true;
}

Tracer key_tracer(Rewrite *rw, const Scores *scores, Arena *arena)
{
    Tracer tracer = tracer_create(arena, rw->model->dims, &rw->patterns);
    tracer.key = scores->key;
    tracer.key_count = scores->key_count;
    return tracer;
}

/* True if the mask describes the term in full. */
static bool describe_padded(const Analysis *analysis, Grid *grid, const Term *term, double factor, Mask *mask)
{
    if (describe(grid, term, factor, QUERY_UNKNOWN, mask))
        return true;
    for (int real_if = 0; real_if < 2 && analysis->self_attention; real_if++) {
        Mask for_real_queries;
        bool is_all = describe(grid, term, factor, real_if, &for_real_queries);
        if (!for_real_queries.padding.source || for_real_queries.padding.real_if != real_if ||
            !hides_padding_from_itself(grid, term, factor, real_if))
            continue;
        if (is_all || !mask->padding.source)
            *mask = for_real_queries;
        if (is_all)
            return true;
    }
    return false;
}

/* True if each real query surely sees its own key, and so at least one. */
static bool shows_own_key(const Analysis *analysis, Tracer *tracer, Addend addend, const Mask *mask)
{
    const Scores *scores = analysis->scores;
    const Padding *padding = &mask->padding;
    for (int axis = 0; axis < addend.at.value->type.rank; axis++)
        addend.at.index[axis] = dim_substitute(addend.at.index[axis], dim_atom(scores->key), own_slot(scores));
    const Term *term = trace(tracer, addend.at);
    Cases cases = cases_of(scores, analysis->rw->flow, term);
    cases.flag = *padding;
    cases.trusts_biases = analysis->rw;
    Interval value = evaluate_case(&cases, term, (Case){padding->real_if, 0, padding->real_if});
    bool has_own_key =
        padding->source ? analysis->self_attention : dim_at_least(scores->key_count, scores->queries.length);
    return has_own_key && fmin(value.low * addend.factor, value.high * addend.factor) > MASKED_SCORE;
}

/* True if the mask describes the term in full. */
static bool describe_term(const Analysis *analysis, const Term *term, double factor, Mask *mask)
{
    Grid grid = {cases_of(analysis->scores, analysis->rw->flow, term)};
    bool is_all = describe_padded(analysis, &grid, term, factor, mask);
    /* A flag that marks no padding gets no guard, so nothing may rest on its being 0 or 1. */
    if (mask->padding.source || !grid.cases.flag.source)
        return is_all;
    grid.cases.flag = (Padding){0};
    return describe(&grid, term, factor, QUERY_UNKNOWN, mask);
}

static Mask analyse_whole(const Analysis *analysis, Addend addend)
{
    Rewrite *rw = analysis->rw;
    Tracer tracer = key_tracer(rw, analysis->scores, rw->scratch);
    Mask mask;
    if (describe_term(analysis, trace(&tracer, addend.at), addend.factor, &mask))
        return mask;
    mask.own_key_in_doubt = !shows_own_key(analysis, &tracer, addend, &mask) &&
                            reach_of_addends(rw, &(Addends){&addend, 1}) & REACHES_HIDING;
    VECTOR_PUSH(rw->scratch, mask.residual, addend);
    return mask;
}

static int64_t narrower(int64_t a, int64_t b)
{
    return b && (!a || b < a) ? b : a;
}

/* False, with no change, if the two pad different keys. */
static bool merge(Arena *arena, Mask *mask, const Mask *part)
{
    if (mask->padding.source && part->padding.source && !same_padding(&mask->padding, &part->padding))
        return false;
    bool assumes_binary = mask->padding.assumes_binary || part->padding.assumes_binary;
    if (part->padding.source)
        mask->padding = part->padding;
    mask->padding.assumes_binary = assumes_binary;
    mask->causal |= part->causal;
    mask->window = narrower(mask->window, part->window);
    mask->ahead = narrower(mask->ahead, part->ahead);
    mask->padded_queries_differ |= part->padded_queries_differ;
    mask->is_weak |= part->is_weak;
    mask->shift += part->shift;
    mask->padded_score += part->padded_score;
    mask->own_key_in_doubt |= part->own_key_in_doubt;
    for (size_t i = 0; i < part->residual.count; i++)
        VECTOR_PUSH(arena, mask->residual, part->residual.items[i]);
    return true;
}

static bool hides_keys(const Mask *mask)
{
    return mask->padding.source || mask->window || mask->ahead || (mask->causal && !mask->residual.count);
}

static bool is_copied_from_a_constant(const Value *value)
{
    while (node_kind(value->producer) == KIND_MOVER && value->producer->op->moved_inputs == INPUT(0))
        value = value->producer->inputs[0];
    return value->initializer && !value->is_input;
}

/* A learned bias is finite, so filling a mask into it is the same as adding the mask. */
static bool split_filled_bias(const Analysis *analysis, Tracer *tracer, Addend choice, Mask *mask, Addend *bias)
{
    const Node *where = value_made_by(choice.at.value, "Where");
    Element condition;
    double fill;
    const int kept = where && input_is_uniform(tracer, &choice.at, 1, &fill) ? 2 : 1;
    *bias = (Addend){.factor = choice.factor};
    if (!where || !is_copied_from_a_constant(where->inputs[kept]) ||
        !input_is_uniform(tracer, &choice.at, 3 - kept, &fill) || !(fill * choice.factor <= MASKED_SCORE) ||
        !element_of_input(&choice.at, 0, &condition) || !element_of_input(&choice.at, kept, &bias->at) ||
        !addend_is_buildable(analysis->scores, bias))
        return false;
    DType dtype = choice.at.value->type.dtype;
    const Term *zero = term_number(tracer, dtype, 0), *low = term_number(tracer, dtype, fill);
    const Term *term = term_select(tracer, trace(tracer, condition), kept == 1 ? zero : low, kept == 1 ? low : zero);
    return term && describe_term(analysis, term, choice.factor, mask);
}

/* A sum of a mask and a bias is taken apart, so that the mask's nodes can go. */
static Mask analyse_sum(const Analysis *analysis, Addend addend, int depth)
{
    Mask whole = analyse_whole(analysis, addend), parts = {0};
    Element sum = addend.at;
    Tracer tracer = key_tracer(analysis->rw, analysis->scores, analysis->rw->scratch);
    while (is_layout(sum.value->producer) ? step_back(&tracer, &sum)
                                          : is_float_cast(sum.value->producer) && element_of_input(&sum, 0, &sum))
        continue;
    if (!whole.residual.count || depth == MAX_SPLIT_DEPTH)
        return whole;
    Addend bias;
    if (split_filled_bias(analysis, &tracer, (Addend){sum, addend.factor}, &parts, &bias)) {
        Mask rest = analyse_sum(analysis, bias, depth + 1);
        return merge(analysis->rw->scratch, &parts, &rest) ? parts : whole;
    }
    if (!value_made_by(sum.value, "Add"))
        return whole;
    bool gains = false;
    for (int i = 0; i < 2; i++) {
        Addend part = {.factor = addend.factor};
        if (!element_of_input(&sum, i, &part.at) || !addend_is_buildable(analysis->scores, &part))
            return whole;
        Mask mask = analyse_sum(analysis, part, depth + 1);
        gains |= hides_keys(&mask) && (mask.residual.count != 1 || mask.residual.items[0].at.value != part.at.value);
        if (!merge(analysis->rw->scratch, &parts, &mask))
            return whole;
    }
    return gains ? parts : whole;
}

static bool is_loose(const Scores *scores, Dim size)
{
    const Atom *atom = dim_atom(size);
    return atom && atom->kind == ATOM_INPUT_SIZE && !dim_mentions(scores->queries.batch, atom) &&
           !dim_mentions(scores->queries.length, atom) && !dim_mentions(scores->key_count, atom);
}

/*
 * An export that slices or gathers its mask input does not force that input's size. Assume that it is one flag for
 * each key, and keep the assumption, which a guard will check, only if the input then turns out to be the padding.
 */
static Mask analyse_addend(const Analysis *analysis, Addend addend)
{
    const Dim wanted[] = {analysis->scores->queries.batch, analysis->scores->key_count};
    DimPool *pool = analysis->rw->model->dims;
    Sources sources = sources_of(analysis->rw, addend.at.value);
    for (size_t i = 0; i < sources.count; i++) {
        const Value *input = sources.items[i];
        size_t before = dim_binding_count(pool);
        for (int axis = 0; axis < 2 && input->is_input && input->type.rank == 2; axis++)
            if (is_loose(analysis->scores, value_dim(input, axis)))
                dim_bind(dim_atom(value_dim(input, axis)), wanted[axis], EQUALITY_ASSUMED);
        if (dim_binding_count(pool) == before)
            continue;
        Mask mask = analyse_sum(analysis, addend, 0);
        if (mask.padding.source == input)
            return mask;
        dim_unbind_to(pool, before);
    }
    return analyse_sum(analysis, addend, 0);
}

static const Mask *analyse_once(const Analysis *analysis, Addend addend)
{
    Table *cache = &analysis->rw->masks;
    struct {
        Addend addend;
        Dim batch, length, key_count;
        int64_t self_attention;
    } key = {addend, analysis->scores->queries.batch, analysis->scores->queries.length, analysis->scores->key_count,
             analysis->self_attention};
    void **known = table_slot(cache, &key, sizeof key);
    if (!*known) {
        Mask mask = analyse_addend(analysis, addend);
        mask.padding.is_declared = mask.padding.source && is_declared_padding(analysis->rw, &mask.padding);
        *known = arena_copy(cache->arena, &mask, sizeof mask);
    }
    return *known;
}

Mask mask_analyse(Rewrite *rw, const Scores *scores, const Addends *addends, bool self_attention)
{
    const Analysis analysis = {rw, scores, self_attention};
    Mask mask = {.causal = dim_is(scores->queries.length, 1)};
    for (size_t i = 0; i < addends->count; i++) {
        if (merge(rw->scratch, &mask, analyse_once(&analysis, addends->items[i])))
            continue;
        VECTOR_PUSH(rw->scratch, mask.residual, addends->items[i]);
        mask.own_key_in_doubt = true;
    }
    /* Operators know a window only as part of causality. */
    if ((mask.window || mask.ahead) && !mask.causal) {
        bool is_square = dim_equal(scores->key_count, scores->queries.length);
        if (mask.window && mask.ahead && is_square && !mask.residual.count)
            mask.both_sides = (Window){mask.window - 1, mask.ahead - 1, true};
        mask.own_key_in_doubt |= mask.ahead && !dim_at_least(scores->key_count, scores->queries.length);
        mask.window = 0;
        mask.residual = *addends;
    }
    return mask;
}

bool value_at_padding(Rewrite *rw, Arena *arena, const Scores *scores, const Padding *padding, Element element,
                      double *value)
{
    Tracer tracer = key_tracer(rw, scores, arena);
    const Term *term = trace(&tracer, element);
    Cases cases = cases_of(scores, rw->flow, term);
    bool is_one_value = padding->test == TEST_EQUAL &&
                        (!padding->real_if || padding->assumes_binary || padding->source->type.dtype == DTYPE_BOOL);
    bool is_same_test =
        !cases.flag.assumes_binary && cases.flag.test == padding->test && cases.flag.constant == padding->constant;
    if (cases.flag.source != padding->source || !(is_one_value || is_same_test))
        return false;
    cases.flag = *padding;
    Interval bounds = {INFINITY, -INFINITY};
    for (int band = 0; band < cases.band_count; band++)
        bounds = interval_hull(bounds, evaluate_case(&cases, term, (Case){!padding->real_if, band, QUERY_UNKNOWN}));
    *value = bounds.low;
    return bounds.low == bounds.high;
}

/* Interval arithmetic gives up on such a step, and has no upper bound from there on. */
bool addends_may_be_nan(Rewrite *rw, const Scores *scores, const Addends *addends)
{
    Tracer tracer = key_tracer(rw, scores, rw->scratch);
    for (size_t i = 0; i < addends->count; i++) {
        if (!(reach_of_addends(rw, &(Addends){&addends->items[i], 1}) & REACHES_INFINITY))
            continue;
        Grid grid = {.cases = {scores, rw->flow, .trusts_biases = rw, .band_count = 1, .starts = {INT64_MIN}}};
        fill_grid(&grid, trace(&tracer, addends->items[i].at), addends->items[i].factor, QUERY_UNKNOWN);
        if (grid.values[0][0].high == INFINITY)
            return true;
    }
    return false;
}
