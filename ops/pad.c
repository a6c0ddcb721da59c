/* Pad: negative amounts crop, and what is left is then extended. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/taps.h"
#include "ops/walk.h"

enum { PAD_AMOUNTS = 1, PAD_VALUE, PAD_AXES };

typedef enum { MODE_CONSTANT, MODE_REFLECT, MODE_EDGE, MODE_WRAP } PadMode;

static const char *const modes[] = {"constant", "reflect", "edge", "wrap", NULL};

/* Either may be UNKNOWN_SIZE. */
typedef struct {
    Dim before, after;
} Margin;

static Status read_margins(const Infer *infer, Margin *margins)
{
    int rank = infer->in[0]->rank;
    List amounts = infer_list(infer, PAD_AMOUNTS, "pads"), listed = infer_list(infer, PAD_AXES, NULL);
    bool axes_known = list_is_constant(&listed);
    Axes axes = axes_between(0, rank);
    if (listed.given && axes_known)
        TRY(resolve_axes(infer, &listed, rank, &axes));
    if (axes_known && amounts.count >= 0 && amounts.count != 2 * axes.count)
        return reject(infer, "has %" PRId64 " pads for %d axes", amounts.count, axes.count);
    for (int axis = 0; axis < rank; axis++)
        margins[axis] = axes.has[axis] ? (Margin){UNKNOWN_SIZE, UNKNOWN_SIZE} : (Margin){dim_of(0), dim_of(0)};
    for (int i = 0; axes_known && amounts.known && i < axes.count; i++)
        margins[axes.items[i]] = (Margin){list_at(&amounts, i), list_at(&amounts, axes.count + i)};
    return OK;
}

/* What cropping leaves of an axis. */
static Dim kept_size(Dim size, Margin margin)
{
    Dim cropped = dim_add(dim_min(margin.before, dim_of(0)), dim_min(margin.after, dim_of(0)));
    return dim_max(dim_add(size, cropped), dim_of(0));
}

static Status pad_infer(Infer *infer)
{
    const Type *input = infer->in[0], *value = infer_input(infer, PAD_VALUE);
    int mode;
    Margin margins[MAX_RANK];
    TRY(infer_choice(infer, "mode", modes, &mode));
    TRY(read_margins(infer, margins));
    if (value && !dim_is(type_count(value), 0))
        TRY(require_scalar(infer, PAD_VALUE));
    TRY(infer_rank(infer, input->rank));
    for (int axis = 0; axis < input->rank; axis++) {
        Margin margin = margins[axis];
        if (size_is_unknown(margin.before) || size_is_unknown(margin.after))
            continue;
        Dim size = dim_add(input->dims[axis], dim_add(margin.before, margin.after));
        if (dim_at_least(dim_of(-1), size))
            return reject(infer, "crops more from axis %d than %s has", axis, describe_shape(infer, input));
        if (mode != MODE_CONSTANT && dim_is(kept_size(input->dims[axis], margin), 0) && sizes_differ(size, dim_of(0)))
            return reject(infer, "nothing is left of axis %d, so only a constant can pad it", axis);
        infer->out->dims[axis] = size;
    }
    return OK;
}

/* One axis: the output's [lead, lead + kept) is the input's [skipped, skipped + kept). */
typedef struct {
    PadMode mode;
    int64_t lead, skipped, kept;
} Extension;

static Extension extension_of(PadMode mode, Dim size, Margin margin)
{
    int64_t before = margin.before.constant;
    return (Extension){mode, before > 0 ? before : 0, before < 0 ? -before : 0, kept_size(size, margin).constant};
}

static int64_t source_index(const Extension *axis, int64_t index)
{
    int64_t at = index - axis->lead, kept = axis->kept;
    if (at >= 0 && at < kept)
        return axis->skipped + at;
    if (axis->mode == MODE_CONSTANT)
        return NO_SOURCE;
    if (axis->mode == MODE_EDGE || kept == 1)
        return axis->skipped + (at < 0 ? 0 : kept - 1);
    int64_t period = axis->mode == MODE_WRAP ? kept : 2 * (kept - 1), phase = (at % period + period) % period;
    return axis->skipped + (phase < kept ? phase : period - phase);
}

static void fill_with_value(Eval *eval)
{
    const Tensor *value = eval_input(eval, PAD_VALUE);
    double element[2] = {0}; /* as wide as the widest complex number */
    store_double(eval->out->dtype, element, 0, node_float(eval->node, "value", 0));
    fill_tensor(eval->out, value && tensor_count(value) ? value->data : element);
}

static void extend_row(const Extension *axis, int64_t length, size_t size, const char *source, char *target)
{
    for (int64_t i = 0; i < length;) {
        int64_t from = source_index(axis, i), run = i == axis->lead && axis->kept > 0 ? axis->kept : 1;
        if (from != NO_SOURCE)
            copy_elements(size, source + from * size, 1, target + i * size, 1, run);
        i += run;
    }
}

static Status pad_eval(Eval *eval)
{
    const Tensor *input = eval->in[0];
    Tensor *out = eval->out;
    if (input->rank == 0)
        return eval_copy(eval);
    Inspection inspection;
    Margin margins[MAX_RANK] = {0};
    Extension axes[MAX_RANK] = {0};
    TRY(read_margins(inspect_eval(&inspection, eval), margins));
    for (int axis = 0; axis < input->rank; axis++)
        axes[axis] = extension_of((PadMode)eval_choice(eval, "mode", modes), dim_of(input->dims[axis]), margins[axis]);
    fill_with_value(eval);

    int last = input->rank - 1;
    int64_t index[MAX_RANK] = {0}, written = 0;
    do {
        int64_t row = 0;
        for (int axis = 0; axis < last && row != NO_SOURCE; axis++) {
            int64_t from = source_index(&axes[axis], index[axis]);
            row = from == NO_SOURCE ? NO_SOURCE : row * input->dims[axis] + from;
        }
        if (row != NO_SOURCE)
            extend_row(&axes[last], out->dims[last], dtype_size(out->dtype), element_at(input, row * input->dims[last]),
                       element_at(out, written));
        written += out->dims[last];
    } while (next_index(last, out->dims, index));
    return OK;
}

static Status pad_taps(const Infer *infer, int axis, int64_t positions, Taps *taps)
{
    int mode;
    Margin margins[MAX_RANK] = {0};
    TRY(infer_choice(infer, "mode", modes, &mode));
    TRY(read_margins(infer, margins));
    Extension extension = extension_of((PadMode)mode, infer->in[0]->dims[axis], margins[axis]);
    *taps = taps_create(infer->arena, TAPS_COPY, positions, 1);
    for (int64_t position = 0; position < positions; position++)
        taps->sources[position] = (int32_t)source_index(&extension, position);
    const Type *value = infer_input(infer, PAD_VALUE);
    taps->fill = node_float(infer->node, "value", 0);
    taps->fill_input = value && !dim_is(type_count(value), 0) ? PAD_VALUE : 0;
    return OK;
}

static void pad_depends(const Link *link, Dependence *on)
{
    int mode;
    Margin margins[MAX_RANK];
    if (link->input != 0 || infer_choice(link->infer, "mode", modes, &mode) != OK ||
        read_margins(link->infer, margins) != OK)
        return;
    for (int axis = 0; axis < link->infer->in[0]->rank; axis++) {
        Margin margin = margins[axis];
        bool is_plain = mode == MODE_CONSTANT || (dim_is(margin.before, 0) && dim_is(margin.after, 0));
        if (is_plain && !size_is_unknown(margin.before) && !dim_has_kind(margin.before, ATOM_NUMBER))
            follow_axis(on, axis, dim_sub(link->index[axis], margin.before));
    }
}

const OpDef pad_ops[] = {
    ONNX_OP("Pad", 2, {1, 4}, {1, 1}, {T_ANY, T_INDEX, T_AS_0, T_INDEX}, {T_AS_0},
            .shape_inputs = INPUT(PAD_AMOUNTS) | INPUT(PAD_AXES), .infer = pad_infer, .eval = pad_eval,
            .taps = pad_taps, .depends = pad_depends, .kind = KIND_MOVER, .purposes = {[PAD_AXES] = FOR_AXES},
            .halves = HALVES_FLOAT16),
    {0},
};
