/* Reads the term of a Softmax's input, from the outside in, as a multiple of one product plus addends. */

#include "optimizer/attention/shift.h"

#include <math.h>

typedef struct {
    Rewrite *rw;
    Core *core;
    Obstacle *obstacle;
    Path path;
    ShiftReader shifts;
    Element at;    /* the carrier that was reached last */
    double factor; /* by which the Softmax sees the term in hand */
    double floor;  /* that later steps raise the scores to. It counts once an addend may take them lower */
    bool adds_after_floor;
    bool merges_hidden; /* a later step treats a key that is hidden already otherwise than a sum would */
    bool filters_nan;
} Reader;

static const Term *stop(Reader *reader, const char *reason)
{
    obstruct(reader->obstacle, reader->at.value->producer, reason, "");
    return NULL;
}

void note_binary_source(Rewrite *rw, Core *core, const GateEffect *effect)
{
    if (effect->binary_source)
        VECTOR_PUSH(rw->scratch, core->binary_sources, effect->binary_source);
}

static bool add_addend(Reader *reader, Addend addend)
{
    Core *core = reader->core;
    if (core->softcap)
        return stop(reader, "it adds to the scores before they are capped");
    if (core->on_queries.count)
        return stop(reader, "it adds to the scores before they are scaled by something that varies");
    if (!make_buildable(reader->rw, &core->scores, &reader->at, &addend.at))
        return stop(reader, "what it adds has a layout that no attention operator takes");
    if ((reader->merges_hidden || reader->floor) &&
        reach_of_addends(reader->rw, &(Addends){&addend, 1}) & REACHES_HIDING) {
        core->floor = reader->floor;
        core->dead_rows_differ |= reader->merges_hidden || reader->adds_after_floor;
    }
    VECTOR_PUSH(reader->rw->scratch, core->addends, addend);
    return true;
}

/* Replacing a score by one that has no weight is the same as adding that one to it. */
static bool add_fill(Reader *reader, Element condition, bool keeps_if, double fill)
{
    Builder *build = reader->rw->build;
    Value *zero = build_scalar(build, DTYPE_FLOAT32, 0), *low = build_scalar(build, DTYPE_FLOAT32, fill);
    condition.value = BUILD(build, "Where", condition.value, keeps_if ? zero : low, keeps_if ? low : zero);
    return condition.value->type.rank != RANK_UNKNOWN && add_addend(reader, (Addend){condition, 1, fill});
}

/* A Sum of several has no value for the first few together. */
static bool add_leaves(Reader *reader, const Term *term, double factor)
{
    if (!term->at.value && term->kind == TERM_ADD)
        return add_leaves(reader, term->operands[1], factor) && add_leaves(reader, term->operands[0], factor);
    return add_addend(reader, (Addend){term->at, factor});
}

static const Term *read_sum(Reader *reader, const Term *sum)
{
    Core *core = reader->core;
    int scores = carried_operand(&reader->path, sum, 0);
    if (scores >= 0) {
        double sign = sum->kind == TERM_SUB && scores == 0 ? -1 : 1;
        if (!add_leaves(reader, sum->operands[!scores], sign * reader->factor))
            return NULL;
    } else {
        scores = take_shift(&reader->shifts, sum, reader->factor);
        if (scores < 0 || core->softcap || core->on_queries.count)
            return stop(reader, "it combines the scores with more of them than each row's maximum");
        reader->merges_hidden |= core->addends.count || reader->floor || reader->filters_nan;
    }
    reader->factor *= sum->kind == TERM_SUB && scores == 1 ? -1 : 1;
    return sum->operands[scores];
}

/* A gate beside the next addend, as in `keep * scores + (1 - keep) * -1e9`, is a fill. */
static bool read_gate(Reader *reader, Gate gate)
{
    Rewrite *rw = reader->rw;
    Core *core = reader->core;
    if (!gate.at.value)
        return stop(reader, "it scales the scores by something that differs from key to key");
    if (!varies_with(&gate.at, core->scores.key) && make_buildable(rw, &core->scores, &reader->at, &gate.at)) {
        VECTOR_PUSH(rw->scratch, core->on_queries, gate);
        return true;
    }
    Addend *next = core->addends.count ? &core->addends.items[core->addends.count - 1] : NULL;
    GateEffect effect = next ? effect_of_gate(rw, &core->scores, gate, &(Addends){next, 1}) : (GateEffect){0};
    if (effect.is_binary && effect.is_covered && effect.open.low == 0 && effect.open.high == 0 &&
        effect.closed.low == effect.closed.high) {
        next->fill = effect.closed.low;
    } else {
        effect = effect_of_gate(rw, &core->scores, gate, &core->addends);
        core->dead_rows_differ = true;
    }
    note_binary_source(rw, core, &effect);
    return effect.is_covered || stop(reader, "it scales the scores by something that differs from key to key");
}

static const Term *read_scaling(Reader *reader, const Term *product)
{
    int scores = carried_operand(&reader->path, product, 0);
    if (scores < 0 || (product->kind == TERM_DIV && scores != 0))
        return stop(reader, "it is not linear in the scores");
    Gate gate = {product->operands[!scores]->at, product->kind == TERM_DIV ? GATE_DIVIDES : GATE_MULTIPLIES};
    return read_gate(reader, gate) ? product->operands[scores] : NULL;
}

static bool raise_to(Reader *reader, double floor)
{
    Core *core = reader->core;
    if (!(floor * reader->factor <= MASKED_SCORE) || reader->factor <= 0 || core->on_queries.count)
        return stop(reader, "it clamps the scores");
    reader->adds_after_floor |= core->addends.count > 0;
    reader->floor = reader->floor ? fmax(reader->floor, floor * reader->factor) : floor * reader->factor;
    return true;
}

static const Term *read_filtered(Reader *reader, const Filter *filter)
{
    reader->filters_nan |= filter->replaces[IF_NAN];
    if (!filter->replaces[IF_MINUS_INFINITY])
        return filter->kept;
    /* Unlike a floor, it leaves the finite scores below its replacement as they are. */
    reader->merges_hidden |= filter->replacement > -dtype_max(filter->kept->dtype);
    return raise_to(reader, filter->replacement) ? filter->kept : NULL;
}

static const Term *read_choice(Reader *reader, const Term *choice)
{
    Filter filter;
    if (read_filter(&reader->path, choice, &filter))
        return read_filtered(reader, &filter);
    const Term *condition = choice->operands[0];
    int scores = carried_operand(&reader->path, choice, 1);
    double fill;
    if (!condition->at.value)
        return stop(reader, "it joins the scores with others");
    if (is_carried(&reader->path, condition))
        return stop(reader, "it chooses keys by their scores");
    if (scores < 0 || !leaf_is_uniform(&reader->path, choice->operands[3 - scores], &fill) ||
        !(fill * reader->factor <= MASKED_SCORE || (fill == 0 && reader->core->addends.count)))
        return stop(reader, "it replaces scores by values that still carry weight");
    bool is_read = fill == 0 ? read_gate(reader, (Gate){condition->at, scores == 1 ? GATE_KEEPS_IF : GATE_CLEARS_IF})
                             : add_fill(reader, condition->at, scores == 1, fill * reader->factor);
    return is_read ? choice->operands[scores] : NULL;
}

/* Scores do reach tens of thousands in some models. Near this one, float32 has rounded their differences away. */
static bool only_stops_overflow(double ceiling)
{
    const double least_ceiling = 1e9;
    return ceiling >= least_ceiling;
}

/* A ceiling that is out of reach for some keys, and one hiding number for the others, is a fill. */
static bool read_ceiling(Reader *reader, Element ceiling)
{
    Rewrite *rw = reader->rw;
    Element is_high = ceiling;
    is_high.value = BUILD(rw->build, "Greater", ceiling.value, build_scalar(rw->build, ceiling.value->type.dtype, 0));
    if (rw->build->status != OK)
        return false;
    GateEffect effect = effect_of_gate(rw, &reader->core->scores, (Gate){is_high, GATE_KEEPS_IF},
                                       &(Addends){&(Addend){ceiling, reader->factor}, 1});
    if (!effect.is_covered || !only_stops_overflow(effect.open.low) || effect.closed.low != effect.closed.high)
        return stop(reader, "it clamps the scores");
    note_binary_source(rw, reader->core, &effect);
    bool is_added = add_fill(reader, is_high, true, effect.closed.low);
    reader->merges_hidden = true;
    return is_added;
}

static const Term *read_clamp(Reader *reader, const Term *clamp)
{
    int scores = carried_operand(&reader->path, clamp, 0);
    if (scores < 0 || reader->factor <= 0 || reader->core->on_queries.count)
        return stop(reader, "it clamps the scores");
    const Term *bound = clamp->operands[!scores];
    double number;
    bool is_read = false;
    if (leaf_is_uniform(&reader->path, bound, &number))
        is_read = clamp->kind == TERM_MAX
                      ? raise_to(reader, number)
                      : only_stops_overflow(number * reader->factor) || stop(reader, "it clamps the scores");
    else if (clamp->kind == TERM_MIN && bound->at.value)
        is_read = read_ceiling(reader, bound->at);
    else
        stop(reader, "it clamps the scores");
    return is_read ? clamp->operands[scores] : NULL;
}

static const Term *read_cap(Reader *reader, const Term *term)
{
    const Term *argument = term_argument(&reader->path.tracer, term, PRIMITIVE_TANH);
    if (!argument)
        return stop(reader, "it changes the scores in a way that is no scale, cap or mask");
    if (reader->core->softcap || reader->factor == 0)
        return stop(reader, "the scores are capped twice");
    if (reader->core->on_queries.count)
        return stop(reader, "it caps the scores before they are scaled by something that varies");
    reader->core->softcap = fabs(reader->factor);
    return argument;
}

static const Term *read_step(Reader *reader, const Term *term)
{
    switch (term->kind) {
    case TERM_ADD:
    case TERM_SUB:
        return read_sum(reader, term);
    case TERM_MUL:
    case TERM_DIV:
        return read_scaling(reader, term);
    case TERM_SELECT:
        return read_choice(reader, term);
    case TERM_MIN:
    case TERM_MAX:
        return read_clamp(reader, term);
    default:
        return read_cap(reader, term);
    }
}

static bool read_product(Reader *reader)
{
    Core *core = reader->core;
    const Element *at = &reader->at;
    const Atom *key = dim_atom(core->scores.key), *position = dim_atom(core->scores.queries.position);
    int rank = at->value->type.rank;
    int keys =
        !((key && dim_mentions(at->index[rank - 2], key)) || (position && dim_mentions(at->index[rank - 1], position)));
    core->scale = reader->factor * node_float(core->product, "alpha", 1);
    return (product_operand(at, !keys, core->scores.queries.channel, &core->query) &&
            product_operand(at, keys, core->scores.queries.channel, &core->key)) ||
           stop(reader, "the shapes of its operands are not known");
}

bool read_score_path(Rewrite *rw, Core *core, Element scores, Obstacle *obstacle)
{
    Reader reader = {rw, core, obstacle, .shifts = {core, &reader.path, scores}, scores, 1};
    const Value *product = core->product->outputs[0];
    if (!path_between(&reader.path, rw, core->scores.queries.tracer->arena, product, scores.value))
        return obstruct(obstacle, core->anchor, "the shape of the scores is not known", "");
    const Value *shared = path_shared_value(&reader.path, core->anchor);
    if (shared)
        return obstruct_as_shared(obstacle, shared, false);
    for (const Term *term = trace(&reader.path.tracer, scores);;) {
        term = without_factors(&reader.path, term, &reader.factor);
        if (!is_carried(&reader.path, term))
            return stop(&reader, "it joins the scores with others");
        reader.at = term->at.value ? term->at : reader.at;
        meet_scores(&reader.shifts, term, reader.factor);
        if (reader.at.value == product)
            break;
        term = read_step(&reader, term);
        if (!term)
            return false;
    }
    if (shift_is_pending(&reader.shifts))
        return obstruct(obstacle, core->anchor, "what is subtracted from its scores is not their own maximum", "");
    if (reader.filters_nan && addends_may_be_nan(rw, &core->scores, &core->addends))
        return obstruct(obstacle, core->anchor, "scores that are not numbers are replaced, and its mask may make some",
                        "");
    int axis = axis_attribute(core->anchor, -1, scores.value->type.rank);
    if (!dim_equal(value_dim(scores.value, axis), core->scores.key_count) && !read_sink(&reader.shifts))
        return obstruct(obstacle, core->anchor,
                        "it normalises over one more term, which is no fixed score beside those of the keys", "");
    return read_product(&reader);
}
