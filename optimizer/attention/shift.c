#include "optimizer/attention/shift.h"

#include <math.h>

static int softmax_axis(const ShiftReader *reader)
{
    return axis_attribute(reader->core->anchor, -1, reader->softmax_input.value->type.rank);
}

static bool is_modest(const ShiftReader *reader, const Term *leaf)
{
    return leaf->at.value &&
           !(reach_of_addends(reader->path->rw, &(Addends){&(Addend){leaf->at, 1}, 1}) & REACHES_HIDING);
}

/* The maximum may be taken over the keys and a sink together, or over the keys and then with the sink. */
static bool read_shift(ShiftReader *reader, const Term *term, double factor, Shift *shift)
{
    const Scores *scores = &reader->core->scores;
    term = without_factors(reader->path, term, &factor);
    *shift = (Shift){term->at, factor};
    int inner = term->kind == TERM_MAX ? carried_operand(reader->path, term, 0) : -1;
    if (inner >= 0 && is_modest(reader, term->operands[!inner]))
        term = term_before_casts(term->operands[inner]);
    const Node *node = term->kind == TERM_LOAD ? term->at.value->producer : NULL;
    if (!is_carried(reader->path, term) || !node || !is_reduction(node) || node_primitive(node) != PRIMITIVE_MAX ||
        reduced_axis(node) < 0 || varies_with(&term->at, scores->key))
        return false;
    int axis = reduced_axis(node), own_axis = softmax_axis(reader);
    Element row = element_before_reduction(&term->at, scores->key);
    if (dim_equal(value_dim(row.value, axis), value_dim(reader->softmax_input.value, own_axis)))
        row.index[axis] = reader->softmax_input.index[own_axis];
    else if (!dim_equal(value_dim(row.value, axis), scores->key_count))
        return false;
    shift->scores_factor = 1;
    shift->scores = without_factors(reader->path, trace(&reader->path->tracer, row), &shift->scores_factor)->at;
    return shift->scores.value && factor < 0;
}

static bool are_close(double a, double b)
{
    const double rounding = 1e-6;
    return fabs(a - b) <= rounding * fabs(b);
}

/* Of a sum's operands, the one beside a shift; otherwise -1. */
static int beside_shift(ShiftReader *reader, const Term *sum, double factor, Shift *shift)
{
    if (read_shift(reader, sum->operands[1], sum->kind == TERM_SUB ? -factor : factor, shift))
        return 0;
    return read_shift(reader, sum->operands[0], factor, shift) ? 1 : -1;
}

int take_shift(ShiftReader *reader, const Term *sum, double factor)
{
    if (shift_is_pending(reader))
        return -1;
    reader->shift_count++;
    return beside_shift(reader, sum, factor, &reader->shift);
}

void meet_scores(ShiftReader *reader, const Term *term, double factor)
{
    Shift *shift = &reader->shift;
    if (same_element(&shift->scores, &term->at) && are_close(-shift->factor * shift->scores_factor, factor))
        shift->scores.value = NULL;
}

bool shift_is_pending(const ShiftReader *reader)
{
    return reader->shift.scores.value != NULL;
}

/* The sink as the graph has it before spreading it over rows and queries, if it does so. */
static bool place_sink(ShiftReader *reader, const Term *leaf, double factor)
{
    Core *core = reader->core;
    const Frame *frame = &core->scores.queries;
    Addend sink = {leaf->at, factor};
    double number;
    if (leaf_is_uniform(reader->path, leaf, &number))
        sink.at = (Element){build_scalar(reader->path->rw->build, DTYPE_FLOAT32, number)};
    for (Element source = sink.at; source.value;) {
        if (addend_is_buildable(&core->scores, &(Addend){source}))
            core->sink = (Addend){source, factor};
        if ((core->sink.at.value && sink_is_by_head(core)) || !step_back(frame->tracer, &source))
            break;
    }
    return core->sink.at.value && !(reach_of_addends(reader->path->rw, &(Addends){&core->sink, 1}) & REACHES_HIDING);
}

bool sink_is_by_head(const Core *core)
{
    const Frame *frame = &core->scores.queries;
    return !varies_with(&core->sink.at, frame->row) && !varies_with(&core->sink.at, frame->position);
}

/* A mask may have a column of zeros for the sink. */
static const Term *without_zeros(const Path *path, const Term *term, double *factor)
{
    double number;
    term = without_factors(path, term, factor);
    for (int side = 0; side < 2 && term->kind == TERM_ADD; side++)
        if (leaf_is_uniform(path, term->operands[side], &number) && number == 0)
            return without_zeros(path, term->operands[!side], factor);
    return term;
}

bool read_sink(ShiftReader *reader)
{
    Path *path = reader->path;
    int axis = softmax_axis(reader);
    const Scores *scores = &reader->core->scores;
    Element column = reader->softmax_input;
    column.index[axis] = dim_equal(column.index[axis], scores->key) ? scores->key_count : dim_of(0);
    double factor = 1;
    const Term *term = without_zeros(path, trace(&path->tracer, column), &factor);
    Shift shift = {0};
    int side = term->kind == TERM_ADD || term->kind == TERM_SUB ? beside_shift(reader, term, factor, &shift) : -1;
    bool is_shifted = side >= 0 || read_shift(reader, term, factor, &shift);
    if (side >= 0) {
        factor *= term->kind == TERM_SUB && side == 1 ? -1 : 1;
        term = without_zeros(path, term->operands[side], &factor);
    } else if (is_shifted) {
        term = term_number(&path->tracer, DTYPE_FLOAT32, 0);
    }
    const Shift *last = &reader->shift;
    return !is_carried(path, term) && reader->shift_count == is_shifted &&
           (!is_shifted || (same_element(&shift.at, &last->at) && are_close(shift.factor, last->factor))) &&
           place_sink(reader, term, factor);
}
