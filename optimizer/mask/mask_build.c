/* Masks as nodes again, in the shapes that fused operators take. */

#include "optimizer/guards.h"
#include "optimizer/mask/mask.h"

#include <math.h>

enum { SCORE_INDICES = 5, SCORE_RANK = 4 };

/* An addend as a tensor with one axis for each index of the scores. */
typedef struct {
    Dim sizes[SCORE_INDICES];     /* in the scores' order; 1 where the addend does not vary */
    int64_t order[SCORE_INDICES]; /* the index that each stored axis runs over, outermost first */
} Arrangement;

static bool arrange(const Scores *scores, const Addend *addend, Arrangement *arrangement)
{
    const Frame *frame = &scores->queries;
    const Dim indices[] = {frame->row, frame->group, frame->member, frame->position, scores->key};
    Dim rest = dim_resolve(element_offset(&addend->at)), strides[SCORE_INDICES], reached = dim_of(1);
    bool placed[SCORE_INDICES] = {0};
    for (int i = 0; i < SCORE_INDICES; i++) {
        strides[i] = dim_of(0);
        if (dim_atom(indices[i]) && !dim_split_linear(rest, dim_atom(indices[i]), &strides[i], &rest))
            return false;
        arrangement->sizes[i] = dim_is(strides[i], 0) ? dim_of(1) : dim_atom(indices[i])->left;
    }
    for (int axis = SCORE_INDICES - 1; axis >= 0; axis--) {
        int next = SCORE_INDICES - 1;
        while (next >= 0 && (placed[next] || !(dim_is(strides[next], 0) || dim_equal(strides[next], reached))))
            next--;
        if (next < 0)
            return false;
        placed[next] = true;
        arrangement->order[axis] = next;
        reached = dim_mul(reached, arrangement->sizes[next]);
    }
    return dim_is(rest, 0) && dim_equal(reached, type_count(&addend->at.value->type));
}

bool addend_is_buildable(const Scores *scores, const Addend *addend)
{
    Arrangement arrangement;
    return arrange(scores, addend, &arrangement);
}

/* Rows that lie on several axes of `whole` must all be there in an addend, or none. */
static bool spread_over_rows(Builder *build, const Atom *row, const Element *whole, Element *element)
{
    int rank = whole->value->type.rank, missing = rank - element->value->type.rank;
    Element own, spread = {0};
    if (!row || !element_broadcast(element->value, rank, whole->index, &own) || !same_element(&own, element))
        return false;
    Dim shape[MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        bool is_kept = dim_mentions(whole->index[axis], row) ||
                       (axis >= missing && !dim_is(value_dim(own.value, axis - missing), 1));
        shape[axis] = is_kept ? value_dim(whole->value, axis) : dim_of(1);
        spread.index[axis] = is_kept ? whole->index[axis] : dim_of(0);
    }
    spread.value = build_expand(build, element->value, rank, shape);
    *element = spread;
    return build->status == OK;
}

bool make_buildable(Rewrite *rw, const Scores *scores, const Element *whole, Element *element)
{
    for (Element source = *element; source.value;) {
        if (addend_is_buildable(scores, &(Addend){source})) {
            *element = source;
            return true;
        }
        if (!step_back(scores->queries.tracer, &source))
            return spread_over_rows(rw->build, dim_atom(scores->queries.row), whole, element) &&
                   addend_is_buildable(scores, &(Addend){*element});
    }
    return false;
}

static Value *build_addend(Builder *build, const Scores *scores, const Addend *addend, DType dtype)
{
    Arrangement arrangement;
    Value *value = addend->at.value;
    if (!arrange(scores, addend, &arrangement))
        return value; /* not reached: the matcher has asked addend_is_buildable */
    Dim stored[SCORE_INDICES], *sizes = arrangement.sizes;
    int64_t permutation[SCORE_INDICES];
    bool in_order = true;
    for (int axis = 0; axis < SCORE_INDICES; axis++) {
        stored[axis] = sizes[arrangement.order[axis]];
        permutation[arrangement.order[axis]] = axis;
        in_order &= arrangement.order[axis] == axis;
    }
    if (!in_order)
        value = build_transpose(build, build_reshape(build, value, SCORE_INDICES, stored), SCORE_INDICES, permutation);
    const Frame *frame = &scores->queries;
    if (!dim_is(dim_mul(sizes[1], sizes[2]), 1) && !dim_is(dim_mul(sizes[1], sizes[2]), frame->heads)) {
        value = build_reshape(build, value, SCORE_INDICES, sizes);
        sizes[1] = dim_of(frame->heads / frame->group_size);
        sizes[2] = dim_of(frame->group_size);
        value = build_expand(build, value, SCORE_INDICES, sizes);
    }
    value = build_reshape(build, value, DIMS(sizes[0], dim_mul(sizes[1], sizes[2]), sizes[3], sizes[4]));
    if (addend->factor != 1)
        value = BUILD(build, "Mul", value, build_scalar(build, value->type.dtype, addend->factor));
    return build_cast(build, value, dtype);
}

Value *build_addends(Rewrite *rw, const Scores *scores, const Addends *addends, DType dtype)
{
    Value *sum = NULL;
    Builder *build = rw->build;
    for (size_t i = addends->count; i-- > 0;) {
        Value *next = build_addend(build, scores, &addends->items[i], dtype);
        if (sum && addends->items[i].fill)
            sum = BUILD(build, "Where", BUILD(build, "Less", next, build_scalar(build, dtype, 0)), next, sum);
        else
            sum = sum ? BUILD(build, "Add", sum, next) : next;
    }
    return sum;
}

static Value *build_test(Builder *build, const Padding *padding)
{
    static const char *const operators[] = {[TEST_EQUAL] = "Equal", [TEST_LESS] = "Less", [TEST_GREATER] = "Greater"};
    Value *source = padding->source;
    bool is_truth_value = padding->test == TEST_EQUAL && padding->constant == 0;
    Value *result = is_truth_value ? build_cast(build, source, DTYPE_BOOL)
                                   : BUILD(build, operators[padding->test], source,
                                           build_scalar(build, source->type.dtype, padding->constant));
    return padding->real_if == is_truth_value ? BUILD(build, "Not", result) : result;
}

void guard_binary(Rewrite *rw, Value *source)
{
    void **guarded = table_slot_pointer(&rw->masks, source);
    if (*guarded)
        return;
    *guarded = rw;
    Builder *build = rw->build;
    Value *truth = build_cast(build, build_cast(build, source, DTYPE_BOOL), DTYPE_FLOAT32);
    Value *broken = BUILD(build, "Not", BUILD(build, "Equal", build_cast(build, source, DTYPE_FLOAT32), truth));
    guard(rw, "mask_of_zeros_and_ones", GUARD_EVERYWHERE, broken,
          arena_printf(rw->scratch, "%s holds only 0 and 1.", source->name));
}

Value *build_real_keys(Rewrite *rw, const Scores *scores, const Padding *padding)
{
    if (padding->assumes_binary)
        guard_binary(rw, padding->source);
    const Dim key[] = {dim_of((int64_t)(intptr_t)padding->source), dim_of(padding->test), dim_of(padding->real_if),
                       dim_of((int64_t)padding->constant), scores->key_count};
    void **known = table_slot(&rw->masks, key, sizeof key);
    if (!*known || value_is_removed(*known))
        *known =
            build_reshape(rw->build, build_test(rw->build, padding), DIMS(scores->queries.batch, scores->key_count));
    return *known;
}

Value *build_last_keys(Builder *build, Value *real_keys, Dim length)
{
    Dim key_count = value_dim(real_keys, 1);
    if (dim_equal(key_count, length))
        return real_keys;
    Value *start = build_shape(build, DIMS(dim_negate(length)));
    Value *end = build_ints(build, INTS(INT64_MAX));
    return BUILD(build, "Slice", real_keys, start, end, build_ints(build, INTS(1)));
}

static Value *both(Builder *build, Value *a, Value *b)
{
    return a ? BUILD(build, "And", a, b) : b;
}

/* bool [length, key_count] */
static Value *build_band(Builder *build, const Scores *scores, bool causal, int64_t window)
{
    Dim first_slot = dim_sub(scores->key_count, scores->queries.length);
    Value *slots = build_unsqueeze(build, build_range(build, first_slot, scores->key_count), INTS(1));
    Value *keys = build_range(build, dim_of(0), scores->key_count);
    Value *visible = causal ? BUILD(build, "LessOrEqual", keys, slots) : NULL;
    if (!window)
        return visible;
    Value *too_old = BUILD(build, "Sub", slots, build_scalar(build, DTYPE_INT64, (double)window));
    return both(build, visible, BUILD(build, "Greater", keys, too_old));
}

Value *build_window_bias(Builder *build, Value *positions, Window window, DType dtype)
{
    Value *queries = build_unsqueeze(build, positions, INTS(1, 3)),
          *keys = build_unsqueeze(build, positions, INTS(1, 2));
    Value *first = BUILD(build, "Sub", queries, build_scalar(build, DTYPE_INT64, (double)window.before));
    Value *last = BUILD(build, "Add", queries, build_scalar(build, DTYPE_INT64, (double)window.after));
    Value *hidden = BUILD(build, "Or", BUILD(build, "Less", keys, first), BUILD(build, "Greater", keys, last));
    return BUILD(build, "Where", hidden, build_scalar(build, dtype, -dtype_max(dtype)), build_scalar(build, dtype, 0));
}

/* NULL if those parts hide nothing. */
static Value *build_visible(Rewrite *rw, const Scores *scores, const Mask *mask, unsigned parts)
{
    bool causal = parts & BIAS_CAUSAL && mask->causal && !dim_is(scores->queries.length, 1);
    int64_t window = parts & BIAS_WINDOW ? mask->window : 0;
    Value *visible = causal || window ? build_band(rw->build, scores, causal, window) : NULL;
    if (!(parts & BIAS_PADDING) || !mask->padding.source)
        return visible;
    return both(rw->build, visible,
                build_unsqueeze(rw->build, build_real_keys(rw, scores, &mask->padding), INTS(1, 2)));
}

/* With minus infinity, a padded row that sees no key turns NaN, and spreads that in the next layer. */
static Value *build_finite(Rewrite *rw, Value *bias, DType dtype)
{
    /* ONNX Runtime's standard Attention takes the lowest number for minus infinity. */
    double lowest = -dtype_max(dtype) / (rw->options->target == TARGET_ONNX ? 2 : 1);
    return BUILD(rw->build, "Max", bias, build_scalar(rw->build, bias->type.dtype, lowest));
}

bool bias_needs_centring(Rewrite *rw, const Addends *addends, DType dtype)
{
    return (dtype != DTYPE_FLOAT32 || rw->options->dtype) && reach_of_addends(rw, addends) & REACHES_POSITIONS;
}

/* The keys that have weight then have a bias near 0, where a half type is precise. */
static Value *build_centred(Rewrite *rw, const Scores *scores, const Mask *mask, Value *bias)
{
    Builder *build = rw->build;
    Value *visible = build_visible(rw, scores, mask, BIAS_PADDING | BIAS_CAUSAL | BIAS_WINDOW), *seen = bias;
    if (visible)
        seen = BUILD(build, "Where", visible, bias, build_scalar(build, DTYPE_FLOAT32, -INFINITY));
    Value *top = build_reduce(build, "ReduceMax", seen, SCORE_RANK - 1, true);
    Value *sees_none = BUILD(build, "Equal", top, build_scalar(build, DTYPE_FLOAT32, -INFINITY));
    return BUILD(build, "Sub", bias, BUILD(build, "Where", sees_none, build_scalar(build, DTYPE_FLOAT32, 0), top));
}

Value *build_whole_bias(Builder *build, const Scores *scores, Value *bias)
{
    Dim shape[SCORE_RANK] = {dim_of(1), dim_of(1), scores->queries.length, scores->key_count};
    for (int axis = 0; axis < 2 && bias->type.rank == SCORE_RANK; axis++)
        shape[axis] = value_dim(bias, axis);
    return build_expand(build, bias, SCORE_RANK, shape);
}

Value *build_bias(Rewrite *rw, const Scores *scores, const Mask *mask, unsigned parts, DType dtype)
{
    Builder *build = rw->build;
    bool is_centred = !(parts & BIAS_UNCENTRED) && bias_needs_centring(rw, &mask->residual, dtype);
    Value *visible = build_visible(rw, scores, mask, parts);
    Value *bias = build_addends(rw, scores, &mask->residual, is_centred ? DTYPE_FLOAT32 : dtype);
    if (!bias && !visible)
        return NULL;
    if (bias && is_centred)
        bias = build_centred(rw, scores, mask, bias);
    if (bias && reach_of_addends(rw, &mask->residual) & REACHES_HIDING)
        bias = build_finite(rw, bias, dtype);
    bias = bias ? build_cast(build, bias, dtype) : build_scalar(build, dtype, 0);
    if (visible)
        bias = BUILD(build, "Where", visible, bias, build_scalar(build, dtype, -dtype_max(dtype)));
    return build_whole_bias(build, scores, bias);
}
