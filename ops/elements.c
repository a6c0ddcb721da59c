#include "ops/elements.h"

#include "ops/walk.h"

enum { MAX_TRACKED_OPERANDS = MAX_TRACKED_ELEMENTS, MASK_BITS = 32 };

_Static_assert(sizeof(Value) >= MAX_TRACKED_ELEMENTS, "each element of a value needs an address inside it");

int tracked_count(const Type *type)
{
    bool fits = type->dtype == DTYPE_INT64 || type->dtype == DTYPE_INT32 || type->dtype == DTYPE_BOOL;
    if (!fits || type->rank == RANK_UNKNOWN)
        return 0;
    int64_t count = 1;
    for (int axis = 0; axis < type->rank; axis++) {
        Dim size = type->dims[axis];
        if (!dim_is_constant(size) || size.constant < 0 || size.constant > MAX_TRACKED_ELEMENTS)
            return 0;
        count *= size.constant;
    }
    return count <= MAX_TRACKED_ELEMENTS ? (int)count : 0;
}

Dim *track_output(Infer *infer)
{
    int count = infer->pool ? tracked_count(infer->out) : 0;
    Dim *elements = count ? NEW_ARRAY(infer->arena, Dim, count) : NULL;
    infer->out->elements = elements;
    return elements;
}

/* A symbol for an element that only the run will tell. It keeps the rest of a shape of use. */
static Dim opaque_element(const Infer *infer, const Value *value, int64_t index)
{
    return dim_number(infer->pool, (const char *)value + index);
}

static bool is_readable(const Type *type)
{
    if (type->rank != RANK_UNKNOWN && dim_is(type_count(type), 0))
        return true;
    return tracked_count(type) && (type->constant || type->elements || type->rank <= 1);
}

static Dim input_element(const Infer *infer, int input, int64_t index)
{
    List list = infer_list(infer, input, NULL);
    return list.known ? list_at(&list, index) : opaque_element(infer, infer->node->inputs[input], index);
}

static void keep_if_telling(const Infer *infer, Type *type, const Dim *elements, int count)
{
    for (int i = 0; i < count; i++) {
        if (!dim_has_kind(elements[i], ATOM_NUMBER)) {
            type->elements = arena_copy(infer->arena, elements, count * sizeof *elements);
            return;
        }
    }
}

static bool is_moved(const OpDef *op, int input)
{
    return op->moved_inputs >> (input < MASK_BITS ? input : MASK_BITS - 1) & 1;
}

static bool can_track_moves(const OpDef *op, const Infer *infer)
{
    const Node *node = infer->node;
    if (node->input_count > MAX_TRACKED_OPERANDS || node->output_count > MAX_TRACKED_OPERANDS)
        return false;
    for (int i = 0; i < node->output_count; i++)
        if (!tracked_count(&infer->out[i]))
            return false;
    for (int i = 0; i < node->input_count; i++) {
        if (!infer->in[i])
            continue;
        List list = infer_list(infer, i, NULL);
        if (!is_readable(infer->in[i]) || (!is_moved(op, i) && !list_is_constant(&list)))
            return false;
    }
    return true;
}

static Tensor integers_shaped_like(Arena *arena, const Type *type)
{
    Tensor tensor = tensor_of_type(type);
    return *tensor_create(arena, DTYPE_INT64, tensor.rank, tensor.dims, NULL);
}

/* A moved element stands as a number that tells its input and its place there. */
static const Tensor *stand_in(const OpDef *op, const Infer *infer, int input, Arena *arena)
{
    Tensor *tensor = NEW(arena, Tensor);
    *tensor = integers_shaped_like(arena, infer->in[input]);
    int64_t *data = tensor->data;
    for (int i = 0; i < tracked_count(infer->in[input]); i++)
        data[i] = is_moved(op, input) ? input * MAX_TRACKED_ELEMENTS + i : input_element(infer, input, i).constant;
    return tensor;
}

static void adopt_moved(const Infer *infer, const Tensor *places, Type *type)
{
    Dim elements[MAX_TRACKED_ELEMENTS];
    int count = tracked_count(type);
    for (int i = 0; i < count; i++) {
        int64_t place = tensor_integer(places, i);
        elements[i] = input_element(infer, (int)(place / MAX_TRACKED_ELEMENTS), place % MAX_TRACKED_ELEMENTS);
    }
    keep_if_telling(infer, type, elements, count);
}

void track_moved_elements(const OpDef *op, Infer *infer)
{
    if (!can_track_moves(op, infer))
        return;
    const Node *node = infer->node;
    Arena *scratch = arena_create_child(infer->arena);
    const Tensor **in = NEW_ARRAY(scratch, const Tensor *, node->input_count);
    Tensor *out = NEW_ARRAY(scratch, Tensor, node->output_count);
    for (int i = 0; i < node->input_count; i++)
        in[i] = infer->in[i] ? stand_in(op, infer, i, scratch) : NULL;
    for (int i = 0; i < node->output_count; i++)
        out[i] = integers_shaped_like(scratch, &infer->out[i]);

    Error ignored; /* the run reports a bad index, if it ever gets there */
    if (op->eval(&(Eval){node, infer->opset, in, out, scratch, &ignored}) == OK)
        for (int i = 0; i < node->output_count; i++)
            adopt_moved(infer, &out[i], &infer->out[i]);
    arena_destroy(scratch);
}

static Dim broadcast_element(const Infer *infer, int input, const int64_t *index)
{
    Tensor shape = tensor_of_type(infer->in[input]);
    Layout layout = broadcast_layout(shape.rank, shape.dims, infer->out->rank);
    int64_t flat = 0;
    for (int axis = 0; axis < infer->out->rank; axis++)
        flat += index[axis] * layout.strides[axis];
    return input_element(infer, input, flat);
}

static bool apply_rule(const Infer *infer, int arity, ElementRule *rule, const int64_t *index, Dim *result)
{
    Dim operands[MAX_RULE_OPERANDS];
    *result = broadcast_element(infer, 0, index);
    if (arity == 1)
        return rule((Dim[]){*result}, result);
    for (int next = 1; next < infer->node->input_count; next += arity - 1) {
        operands[0] = *result;
        for (int i = 1; i < arity; i++)
            operands[i] = broadcast_element(infer, next + i - 1, index);
        if (!rule(operands, result))
            return false;
    }
    return true;
}

static bool wraps(DType dtype, Dim element)
{
    if (dtype == DTYPE_BOOL)
        return !dim_is(element, 0) && !dim_is(element, 1);
    return dtype == DTYPE_INT32 &&
           (element.constant != (int32_t)element.constant || !dim_assume_at_least(dim_of(INT32_MAX), element) ||
            !dim_assume_at_least(element, dim_of(INT32_MIN)));
}

void track_elementwise(Infer *infer, int operands, ElementRule *rule)
{
    int count = infer->pool ? tracked_count(infer->out) : 0;
    for (int i = 0; count && i < (operands == 1 ? 1 : infer->node->input_count); i++)
        if (!is_readable(infer->in[i]))
            return;
    if (!count)
        return;

    Tensor shape = tensor_of_type(infer->out);
    Dim elements[MAX_TRACKED_ELEMENTS];
    int64_t index[MAX_RANK] = {0};
    for (int i = 0; i < count; i++, next_index(shape.rank, shape.dims, index)) {
        Dim *element = &elements[i];
        if (apply_rule(infer, operands, rule, index, element) && !dim_has_kind(*element, ATOM_NUMBER) &&
            !wraps(shape.dtype, *element))
            continue;
        if (shape.rank > 1)
            return;
        *element = opaque_element(infer, infer->node->outputs[0], i);
    }
    keep_if_telling(infer, infer->out, elements, count);
}

void track_reduction(Infer *infer, ElementRule *rule)
{
    List input = infer_list(infer, 0, NULL);
    if (!infer->pool || tracked_count(infer->out) != 1 || !tracked_count(infer->in[0]) || !input.known)
        return;
    Dim total = list_at(&input, 0);
    for (int64_t i = 1; i < input.count; i++)
        if (!rule((Dim[]){total, list_at(&input, i)}, &total))
            return;
    if (!wraps(infer->out->dtype, total))
        keep_if_telling(infer, infer->out, &total, 1);
}
