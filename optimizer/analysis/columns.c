#include "optimizer/analysis/columns.h"

#include <math.h>

Frame frame_create(Tracer *tracer, Dim batch, Dim length, int64_t heads, int64_t group_size, int64_t size)
{
    DimPool *pool = tracer->pool;
    return (Frame){
        tracer,
        batch,
        length,
        heads,
        group_size,
        size,
        .row = dim_index(pool, INDEX_ROW, batch),
        .position = dim_index(pool, INDEX_POSITION, length),
        .channel = dim_index(pool, INDEX_CHANNEL, dim_of(size)),
        .group = dim_index(pool, INDEX_GROUP, dim_of(heads / group_size)),
        .member = dim_index(pool, INDEX_MEMBER, dim_of(group_size)),
    };
}

Dim frame_head(const Frame *frame)
{
    return dim_add(dim_mul(frame->group, dim_of(frame->group_size)), frame->member);
}

typedef struct {
    const Frame *frame;
    int64_t head, channel;
} Point;

static bool symbol_at_point(const Atom *atom, const void *context, int64_t *value)
{
    const Point *point = context;
    const Frame *frame = point->frame;
    if (atom == dim_atom(frame->channel)) {
        *value = point->channel;
        return true;
    }
    if (atom == dim_atom(frame->group) || atom == dim_atom(frame->member)) {
        *value = atom->axis == INDEX_GROUP ? point->head / frame->group_size : point->head % frame->group_size;
        return point->head >= 0;
    }
    const Term *term = term_of_atom(frame->tracer, atom);
    double number;
    if (!term || !frame_evaluate_term(frame, term, point->head, point->channel, &number) || !(fabs(number) < INT32_MAX))
        return false;
    *value = (int64_t)number;
    return true;
}

bool frame_evaluate(const Frame *frame, Dim index, int64_t head, int64_t channel, int64_t *number)
{
    return dim_evaluate(index, symbol_at_point, &(Point){frame, head, channel}, number);
}

bool frame_evaluate_term(const Frame *frame, const Term *term, int64_t head, int64_t channel, double *number)
{
    int64_t integer;
    switch (term->kind) {
    case TERM_NUMBER:
        *number = term->number;
        return true;
    case TERM_INTEGER:
    case TERM_NONNEGATIVE:
        if (!frame_evaluate(frame, term->integer, head, channel, &integer))
            return false;
        *number = term->kind == TERM_INTEGER ? (double)integer : integer >= 0;
        return true;
    case TERM_LOAD: {
        const Tensor *tensor = term->at.value->type.constant;
        if (!tensor || !frame_evaluate(frame, element_offset(&term->at), head, channel, &integer) || integer < 0 ||
            integer >= tensor_count(tensor))
            return false;
        *number = tensor_double(tensor, integer);
        return true;
    }
    case TERM_MIN:
        return term->dtype == DTYPE_BOOL && frame_evaluate_term(frame, term->operands[0], head, channel, number) &&
               (*number == 0 || frame_evaluate_term(frame, term->operands[1], head, channel, number));
    case TERM_SELECT:
        return frame_evaluate_term(frame, term->operands[0], head, channel, number) &&
               frame_evaluate_term(frame, term->operands[*number != 0 ? 1 : 2], head, channel, number);
    default:
        return false;
    }
}

const Term *frame_choose(const Frame *frame, const Term *term, int64_t channel)
{
    double condition;
    while (term->kind == TERM_SELECT && frame_evaluate_term(frame, term->operands[0], -1, channel, &condition))
        term = term->operands[condition != 0 ? 1 : 2];
    return term;
}

/* Takes stride * index out of an offset. An index that is always 0 fits any stride, and leaves `stride` alone. */
static bool take_stride(Dim *offset, Dim index, Dim *stride)
{
    return dim_is_constant(index) || dim_split_linear(*offset, dim_atom(index), stride, offset);
}

bool locate_column(const Frame *frame, const Element *element, TokenLayout *layout, Dim *column)
{
    Dim width, tokens = dim_mul(frame->batch, frame->length);
    if (!dim_divide_exactly(type_count(&element->value->type), tokens, &width) || !dim_is_constant(width) ||
        width.constant <= 0)
        return false;
    Dim rest = element_offset(element), row_size = dim_mul(frame->length, width);
    Dim row_stride = row_size, position_stride = width;
    if (!take_stride(&rest, frame->row, &row_stride) || !take_stride(&rest, frame->position, &position_stride))
        return false;

    *layout = (TokenLayout){element->value, frame->batch, frame->length, width.constant, width.constant};
    *column = rest;
    if (!dim_equal(row_stride, row_size)) {
        layout->length_first = true;
        return dim_equal(row_stride, width) && dim_equal(position_stride, dim_mul(frame->batch, width));
    }
    if (dim_equal(position_stride, width))
        return true;
    layout->inner = position_stride.constant;
    if (!dim_is_constant(position_stride) || layout->inner <= 0 || width.constant % layout->inner)
        return false;
    Dim outer;
    if (!dim_divide_exactly(dim_div(rest, position_stride), frame->length, &outer))
        return false;
    *column = dim_add(dim_mul(outer, position_stride), dim_mod(rest, position_stride));
    return true;
}

bool locate_columns(const Frame *frame, const Element *element, Columns *columns)
{
    Dim column;
    if (!locate_column(frame, element, &columns->layout, &column))
        return false;
    columns->count = frame->heads * frame->size;
    columns->items = NEW_ARRAY(frame->tracer->arena, int64_t, (size_t)columns->count);
    for (int64_t i = 0; i < columns->count; i++)
        if (!frame_evaluate(frame, column, i / frame->size, i % frame->size, &columns->items[i]) ||
            columns->items[i] < 0 || columns->items[i] >= columns->layout.width)
            return false;
    return true;
}

bool same_layout(const TokenLayout *a, const TokenLayout *b)
{
    return a->source == b->source && dim_equal(a->batch, b->batch) && dim_equal(a->length, b->length) &&
           a->inner == b->inner && a->length_first == b->length_first;
}

bool columns_are_run(const Columns *columns, int64_t first)
{
    for (int64_t i = 0; i < columns->count; i++)
        if (columns->items[i] != first + i)
            return false;
    return true;
}

Columns columns_of_heads(Arena *arena, const Columns *columns, int64_t size, const int64_t *heads, int64_t count)
{
    Columns chosen = {columns->layout, NEW_ARRAY(arena, int64_t, (size_t)(count * size)), count * size};
    for (int64_t i = 0; i < chosen.count; i++)
        chosen.items[i] = columns->items[heads[i / size] * size + i % size];
    return chosen;
}

Value *build_tokens(Builder *build, const TokenLayout *layout)
{
    Dim batch = layout->batch, length = layout->length, width = dim_of(layout->width);
    Value *value = layout->source;
    if (layout->length_first) {
        value = build_transpose(build, build_reshape(build, value, DIMS(length, batch, width)), INTS(1, 0, 2));
    } else if (layout->inner != layout->width) {
        Dim outer = dim_of(layout->width / layout->inner);
        value = build_reshape(build, value, DIMS(batch, outer, length, dim_of(layout->inner)));
        value = build_transpose(build, value, INTS(0, 2, 1, 3));
    }
    return build_reshape(build, value, DIMS(batch, length, width));
}

/* The part that a Split of the last axis already makes, or NULL. */
static Value *existing_part(const Value *tokens, const Graph *graph, int64_t first, int64_t count)
{
    for (const Use *use = tokens->uses; use; use = use->next) {
        const Node *split = use->node;
        if (!node_is(split, "Split") || split->graph != graph || axis_attribute(split, 0, 3) != 2)
            continue;
        Dim start = dim_of(0);
        for (int i = 0; i < split->output_count && split->outputs[i] && split->outputs[i]->type.rank == 3; i++) {
            if (dim_is(start, first) && dim_is(value_dim(split->outputs[i], 2), count))
                return split->outputs[i];
            start = dim_add(start, value_dim(split->outputs[i], 2));
        }
    }
    return NULL;
}

Value *build_columns(Builder *build, const Columns *columns)
{
    Value *tokens = build_tokens(build, &columns->layout);
    int64_t first = columns->items[0];
    if (!columns_are_run(columns, first))
        return build_on_axis(build, "Gather", 2,
                             VALUES(tokens, build_ints(build, (int)columns->count, columns->items)));
    Value *part = existing_part(tokens, build->graph, first, columns->count);
    return part ? part : build_slice(build, tokens, 2, first, first + columns->count);
}
