#include "optimizer/rotary/factor.h"

#include <math.h>

static bool read_position(const Frame *frame, Dim index, Position *position)
{
    index = dim_without_bounds(index);
    /* A look-up wraps a negative index round. The guard on positions rules that out. */
    for (const Atom *atom = dim_atom(index); atom && atom->kind == ATOM_MOD; atom = dim_atom(index)) {
        if (!dim_has_kind(atom->left, ATOM_NUMBER))
            return false;
        index = atom->left;
    }
    const Term *term = term_of_atom(frame->tracer, dim_atom(index));
    if (!term) {
        *position = (Position){.start = dim_sub(index, frame->position)};
        return !dim_has_kind(position->start, ATOM_INDEX) && !dim_has_kind(position->start, ATOM_NUMBER);
    }
    if (!term->at.value)
        return false;
    /* Positions may be worked out for the whole mask, of which the new tokens take the end. */
    Dim count = type_count(&term->at.value->type),
        start = dim_sub(dim_without_bounds(element_offset(&term->at)), frame->position);
    Dim row_length = count;
    if (dim_atom(frame->row) && dim_mentions(start, dim_atom(frame->row)) &&
        (!dim_split_linear(start, dim_atom(frame->row), &row_length, &start) ||
         !dim_equal(dim_mul(frame->batch, row_length), count)))
        return false;
    *position = (Position){term->at.value, start, row_length};
    return !dim_has_kind(start, ATOM_INDEX) && !dim_has_kind(start, ATOM_NUMBER) && dim_at_least(start, dim_of(0)) &&
           dim_at_least(row_length, dim_add(start, frame->length));
}

/* The least that positions are meant to be: a caller's start at 0, and a real token's running count at 1. */
static double usual_least(const Term *term)
{
    const Term *a = term->operands[0], *b = term->operands[1];
    switch (term->kind) {
    case TERM_LOAD:
        return node_kind(term->at.value->producer) == KIND_SUM;
    case TERM_INTEGER:
        return dim_is_constant(term->integer)           ? (double)term->integer.constant
               : dim_at_least(term->integer, dim_of(0)) ? 0
                                                        : -INFINITY;
    case TERM_CAST:
        return usual_least(a);
    case TERM_NEGATE:
        return -INFINITY;
    case TERM_ADD:
        return usual_least(a) + usual_least(b);
    case TERM_SUB:
        return usual_least(a) - (b->kind == TERM_INTEGER && dim_is_constant(b->integer) ? usual_least(b) : 0);
    case TERM_MUL:
        return fmin(usual_least(a), usual_least(b)) < 0 ? -INFINITY : usual_least(a) * usual_least(b);
    default:
        return 0;
    }
}

/* Our tables start at position 0. They are computed in float32, so the graph's angles must have been too. */
static bool read_angle(const Frame *frame, const Term *term, Factor *factor, int *positions)
{
    term = frame_choose(frame, term, factor->channel);
    double number;
    if (frame_evaluate_term(frame, term, -1, factor->channel, &number)) {
        factor->frequency *= number;
        return true;
    }
    if (dtype_is_float(term->dtype) && term->dtype != DTYPE_FLOAT32)
        return false;
    if (term->kind == TERM_INTEGER || dtype_is_integer(term->dtype))
        return ++*positions && usual_least(term) >= 0 &&
               read_position(frame, term_as_dim(frame->tracer, term), &factor->position);
    if (term->kind == TERM_NEGATE)
        factor->frequency = -factor->frequency;
    else if (term->kind == TERM_DIV && frame_evaluate_term(frame, term->operands[1], -1, factor->channel, &number))
        factor->frequency /= number;
    else if (term->kind == TERM_MUL ? !read_angle(frame, term->operands[1], factor, positions)
                                    : term->kind != TERM_CAST)
        return false;
    return read_angle(frame, term->operands[0], factor, positions);
}

static bool read_wave(const Frame *frame, Factor *factor)
{
    int positions = 0;
    factor->frequency = 1;
    if (!read_angle(frame, factor->term->operands[0], factor, &positions) || positions != 1 ||
        !isfinite(factor->frequency))
        return false;
    factor->kind = factor->term->kind == TERM_COS ? FACTOR_COS : FACTOR_SIN;
    if (factor->frequency < 0 && factor->kind == FACTOR_SIN)
        factor->scale = -factor->scale;
    factor->frequency = fabs(factor->frequency);
    return true;
}

static bool read_table(const Frame *frame, Factor *factor)
{
    Element element = factor->term->at;
    const Tensor *table = element.value->type.constant;
    int axis = 0;
    while (axis < table->rank && dim_is(element.index[axis], 0))
        axis++;
    if (axis == table->rank || !read_position(frame, element.index[axis], &factor->position))
        return false;
    element.index[axis] = dim_of(0);
    factor->table = table;
    factor->rows = table->dims[axis];
    factor->stride = shape_count(table->rank - axis - 1, table->dims + axis + 1);
    if (!frame_evaluate(frame, element_offset(&element), -1, factor->channel, &factor->column) || factor->column < 0 ||
        factor->column >= factor->stride)
        return false;
    factor->kind = FACTOR_TABLE;
    return true;
}

static bool is_constant_at(const Frame *frame, const Term *term, int64_t channel)
{
    double number;
    return frame_evaluate_term(frame, term, -1, channel, &number);
}

bool factor_multiply(const Frame *frame, Factor *factor, const Term *term, int64_t channel)
{
    term = frame_choose(frame, term, channel);
    double number;
    if (frame_evaluate_term(frame, term, -1, channel, &number)) {
        factor->scale *= number;
        return true;
    }
    const Term *const *operands = term->operands;
    if (term->kind == TERM_NEGATE)
        factor->scale = -factor->scale;
    if (term->kind == TERM_NEGATE || (term->kind == TERM_CAST && dtype_is_float(operands[0]->dtype)))
        return factor_multiply(frame, factor, operands[0], channel);
    if (term->kind == TERM_MUL &&
        (is_constant_at(frame, operands[0], channel) || is_constant_at(frame, operands[1], channel)))
        return factor_multiply(frame, factor, operands[0], channel) &&
               factor_multiply(frame, factor, operands[1], channel);

    if (factor->kind != FACTOR_CONSTANT || !term->at.value)
        return false;
    factor->kind = FACTOR_COMPUTED;
    factor->term = term;
    factor->channel = channel;
    if (term->kind == TERM_COS || term->kind == TERM_SIN)
        read_wave(frame, factor);
    else if (term->kind == TERM_LOAD && term->at.value->type.constant)
        read_table(frame, factor);
    return true;
}

typedef struct {
    const Frame *frame;
    int64_t first, second;
} Channels;

static bool terms_match(const Channels *channels, const Term *a, const Term *b);

static bool differs_between(const Atom *atom, const void *context)
{
    const Channels *channels = context;
    const Term *term = term_of_atom(channels->frame->tracer, atom);
    return term && !terms_match(channels, term, term);
}

static bool indices_match(const Channels *channels, Dim a, Dim b)
{
    const Atom *channel = dim_atom(channels->frame->channel);
    return dim_equal(dim_substitute(a, channel, dim_of(channels->first)),
                     dim_substitute(b, channel, dim_of(channels->second))) &&
           !dim_any_atom(a, differs_between, channels);
}

static bool terms_match(const Channels *channels, const Term *a, const Term *b)
{
    const Frame *frame = channels->frame;
    double first, second;
    a = frame_choose(frame, a, channels->first);
    b = frame_choose(frame, b, channels->second);
    if (frame_evaluate_term(frame, a, -1, channels->first, &first))
        return frame_evaluate_term(frame, b, -1, channels->second, &second) && first == second;
    if (a->kind != b->kind || a->dtype != b->dtype || !indices_match(channels, a->integer, b->integer))
        return false;
    if (a->kind == TERM_LOAD)
        return a->at.value == b->at.value && indices_match(channels, element_offset(&a->at), element_offset(&b->at));
    for (int i = 0; i < MAX_OPERANDS && a->operands[i]; i++)
        if (!terms_match(channels, a->operands[i], b->operands[i]))
            return false;
    return true;
}

static bool columns_match(Table *cache, const Factor *a, const Factor *b, double sign)
{
    const struct {
        const Tensor *first_table, *second_table;
        int64_t first, second;
        double first_scale, second_scale;
    } key = {a->table, b->table, a->column, b->column, a->scale, sign * b->scale};
    void **known = table_slot(cache, &key, sizeof key);
    if (*known)
        return true;
    if (a->rows != b->rows)
        return false;
    for (int64_t row = 0; row < a->rows; row++)
        if (key.first_scale * tensor_double(a->table, row * a->stride + a->column) !=
            key.second_scale * tensor_double(b->table, row * b->stride + b->column))
            return false;
    *known = cache;
    return true;
}

static bool same_position(const Factor *a, const Factor *b)
{
    return a->position.given == b->position.given && dim_equal(a->position.start, b->position.start) &&
           dim_equal(a->position.row_length, b->position.row_length);
}

bool factors_match(const Frame *frame, Table *cache, const Factor *a, const Factor *b, double sign)
{
    if (a->kind != b->kind || a->kind == FACTOR_CONSTANT)
        return false;
    if (a->kind == FACTOR_TABLE)
        return same_position(a, b) && columns_match(cache, a, b, sign);
    if (a->scale != sign * b->scale)
        return false;
    if (a->kind == FACTOR_COMPUTED)
        return terms_match(&(Channels){frame, a->channel, b->channel}, a->term, b->term);
    return same_position(a, b) && a->frequency == b->frequency;
}

bool factors_share_tables(const Factor *cosines, const Factor *sines, int64_t pairs)
{
    for (int64_t i = 0; i < 2 * pairs; i++) {
        const Factor *first = i < pairs ? cosines : sines, *factor = &first[i % pairs];
        if (factor->kind == FACTOR_COMPUTED || factor->kind == FACTOR_CONSTANT || factor->kind != first->kind ||
            factor->table != first->table || factor->stride != first->stride || !same_position(factor, cosines))
            return false;
    }
    if (!cosines->table || !sines->table)
        return !cosines->table && !sines->table;
    return cosines->rows == sines->rows;
}
