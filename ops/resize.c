/* Resize and Upsample, one axis after the other. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/filter.h"
#include "ops/taps.h"

#include <math.h>

enum { RESIZE_REGION = 1, RESIZE_SCALES, RESIZE_SIZES };
enum { MODERN_RESIZE_OPSET = 11 };

typedef enum {
    HALF_PIXEL,
    HALF_PIXEL_SYMMETRIC,
    PYTORCH_HALF_PIXEL,
    TF_HALF_PIXEL,
    ALIGN_CORNERS,
    ASYMMETRIC,
    CROP
} Mapping;
typedef enum { HALF_DOWN, HALF_UP, DOWN, UP } Rounding;
typedef enum { STRETCH, NOT_LARGER, NOT_SMALLER } Policy;

static const char *const filters[] = {"nearest", "linear", "cubic", NULL};
static const char *const mappings[] = {
    "half_pixel",    "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn",
    "align_corners", "asymmetric",           "tf_crop_and_resize", NULL};
static const char *const roundings[] = {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil", NULL};
static const char *const policies[] = {"stretch", "not_larger", "not_smaller", NULL};

typedef struct {
    int filter, mapping, rounding, policy;
    bool legacy; /* before opset 11 there was one mapping, and the scales were input 1 */
    Axes axes;
    Dim sizes[MAX_RANK];
    double scales[MAX_RANK]; /* set where the size is a constant */
} Resize;

static Dim scaled_size(Dim size, float scale)
{
    enum { FINEST_FRACTION = 1 << 10 };
    const float too_large = 0x1p62F, largest_symbolic_scale = 0x1p10F;
    if (dim_is_constant(size)) /* in float32, as ONNX Runtime has it */
        return scale == 1 ? size : dim_of((int64_t)fminf((float)size.constant * scale, too_large));
    for (int denominator = 1; scale <= largest_symbolic_scale && denominator <= FINEST_FRACTION; denominator *= 2) {
        float numerator = scale * (float)denominator;
        if (numerator == floorf(numerator))
            return dim_div(dim_mul(size, dim_of((int64_t)numerator)), dim_of(denominator));
    }
    return UNKNOWN_SIZE;
}

static Status check_count(const Infer *infer, const Resize *resize, const List *list, const char *what)
{
    if (list->count >= 0 && list->count != resize->axes.count)
        return reject(infer, "has %" PRId64 " %s for %d axes", list->count, what, resize->axes.count);
    return OK;
}

static Status apply_scales(const Infer *infer, const List *list, const float *attribute, Resize *resize)
{
    TRY(check_count(infer, resize, list, "scales"));
    const Tensor *given = list->type ? list->type->constant : NULL;
    for (int i = 0; (given || attribute) && i < resize->axes.count; i++) {
        int axis = resize->axes.items[i];
        float scale = given ? (float)tensor_double(given, i) : attribute[i];
        if (!(scale > 0) || isinf(scale))
            return reject(infer, "the scale %g is not positive and finite", scale);
        resize->scales[axis] = scale;
        resize->sizes[axis] = scaled_size(infer->in[0]->dims[axis], scale);
    }
    return OK;
}

static void keep_aspect_ratio(const Type *input, Resize *resize)
{
    const double too_large = 0x1p62;
    double common = NAN;
    bool known = true;
    for (int i = 0; i < resize->axes.count; i++) {
        double scale = resize->scales[resize->axes.items[i]];
        known &= !isnan(scale);
        common = resize->policy == NOT_LARGER ? fmin(common, scale) : fmax(common, scale);
    }
    for (int i = 0; i < resize->axes.count; i++) {
        int axis = resize->axes.items[i];
        resize->scales[axis] = common;
        resize->sizes[axis] =
            known ? dim_of((int64_t)fmin(round(common * (double)input->dims[axis].constant), too_large)) : UNKNOWN_SIZE;
    }
}

static Status apply_sizes(const Infer *infer, const List *list, Resize *resize)
{
    TRY(check_count(infer, resize, list, "sizes"));
    for (int i = 0; i < resize->axes.count; i++) {
        int axis = resize->axes.items[i];
        Dim from = infer->in[0]->dims[axis], *to = &resize->sizes[axis];
        TRY(list_size(infer, list, i, to));
        bool fixed = dim_is_constant(from) && dim_is_constant(*to) && !size_is_unknown(*to);
        if (fixed && from.constant == 0 && to->constant > 0)
            return reject(infer, "cannot enlarge the empty axis %d", axis);
        resize->scales[axis] = !fixed ? NAN : from.constant ? (double)to->constant / (double)from.constant : 1;
    }
    if (resize->policy != STRETCH)
        keep_aspect_ratio(infer->in[0], resize);
    return OK;
}

static Status read_modes(const Infer *infer, Resize *resize)
{
    resize->legacy = infer->opset < MODERN_RESIZE_OPSET || node_is(infer->node, "Upsample");
    TRY(infer_choice(infer, "mode", filters, &resize->filter));
    TRY(infer_choice(infer, "coordinate_transformation_mode", mappings, &resize->mapping));
    resize->rounding = HALF_DOWN;
    if (resize->filter == FILTER_NEAREST)
        TRY(infer_choice(infer, "nearest_mode", roundings, &resize->rounding));
    if (resize->legacy)
        resize->mapping = ASYMMETRIC;
    return infer_choice(infer, "keep_aspect_ratio_policy", policies, &resize->policy);
}

static Status read_resize(const Infer *infer, Resize *resize)
{
    const Type *input = infer->in[0];
    List axes = infer_list(infer, NO_INPUT, "axes");
    TRY(read_modes(infer, resize));
    resize->axes = axes_between(0, input->rank);
    if (axes.count)
        TRY(resolve_axes(infer, &axes, input->rank, &resize->axes));
    for (int axis = 0; axis < input->rank; axis++) {
        resize->sizes[axis] = resize->axes.has[axis] ? UNKNOWN_SIZE : input->dims[axis];
        resize->scales[axis] = 1;
    }
    List region = infer_list(infer, RESIZE_REGION, NULL);
    if (resize->mapping == CROP && region.count > 0 && region.count != 2 * resize->axes.count)
        return reject(infer, "the region has %" PRId64 " numbers for %d axes", region.count, resize->axes.count);

    const Attribute *attribute = node_attribute(infer->node, "scales");
    if (attribute && attribute->kind == ATTRIBUTE_FLOATS)
        return apply_scales(infer, &(List){.count = (int64_t)attribute->count}, attribute->floats, resize);
    List scales = infer_list(infer, resize->legacy ? 1 : RESIZE_SCALES, NULL),
         sizes = infer_list(infer, RESIZE_SIZES, NULL);
    if ((scales.count > 0 && sizes.count > 0) || (scales.count == 0 && sizes.count == 0))
        return reject(infer, "needs either scales or sizes");
    return sizes.count ? apply_sizes(infer, &sizes, resize) : apply_scales(infer, &scales, NULL, resize);
}

static Status resize_infer(Infer *infer)
{
    Resize resize;
    TRY(read_resize(infer, &resize));
    set_shape(infer->out, infer->in[0]->rank, resize.sizes);
    return OK;
}

/* How one axis is resampled. */
typedef struct {
    const Resize *resize;
    int64_t from, to;
    double scale, region_start, region_end;
    double stretch; /* of the filter, against aliasing */
    double coefficient, outside_value;
    bool excludes_outside;
} Sampler;

static double source_position(const Sampler *sampler, double x)
{
    double last = (double)sampler->from - 1, to = (double)sampler->to, centred = (x + 0.5) / sampler->scale - 0.5;
    switch (sampler->resize->mapping) {
    case HALF_PIXEL_SYMMETRIC:
        return centred + ((double)sampler->from - to / sampler->scale) / 2;
    case PYTORCH_HALF_PIXEL:
        return to > 1 ? centred : 0;
    case TF_HALF_PIXEL:
        return (x + 0.5) / sampler->scale;
    case ALIGN_CORNERS:
        return to > 1 ? x * last / (to - 1) : 0;
    case ASYMMETRIC:
        return x / sampler->scale;
    case CROP:
        return sampler->region_start * last +
               (sampler->region_end - sampler->region_start) * last * (to > 1 ? x / (to - 1) : 0.5);
    default:
        return centred;
    }
}

static double nearest_position(const Sampler *sampler, double position)
{
    int rounding = !sampler->resize->legacy ? sampler->resize->rounding : sampler->scale < 1 ? UP : DOWN;
    position = (float)position; /* so that a tie which float64 just missed counts as one */
    if (rounding == HALF_DOWN || rounding == UP)
        return ceil(position - (rounding == HALF_DOWN ? 0.5 : 0));
    return floor(position + (rounding == HALF_UP ? 0.5 : 0));
}

static int64_t most_taps(const Sampler *sampler)
{
    Filter filter = (Filter)sampler->resize->filter;
    return filter == FILTER_NEAREST ? 1 : (int64_t)ceil(2 * filter_radius(filter) * sampler->stretch) + 1;
}

/* Returns how many elements make position `x`: none if it lies outside. */
static int64_t find_taps(const Sampler *sampler, int64_t x, int64_t *sources, double *weights)
{
    Filter filter = (Filter)sampler->resize->filter;
    double last = (double)sampler->from - 1, position = source_position(sampler, (double)x);
    if (sampler->resize->mapping == CROP && !(position >= 0 && position <= last))
        return 0;
    if (filter == FILTER_NEAREST) {
        *sources = (int64_t)fmin(fmax(nearest_position(sampler, position), 0), last);
        *weights = 1;
        return 1;
    }
    double reach = filter_radius(filter) * sampler->stretch, total = 0;
    int64_t count = 0;
    for (int64_t at = (int64_t)ceil(position - reach); (double)at < position + reach; at++) {
        sources[count] = at < 0 ? 0 : at >= sampler->from ? sampler->from - 1 : at;
        weights[count] = filter_weight(filter, sampler->coefficient, ((double)at - position) / sampler->stretch);
        if (weights[count] != 0 && (sources[count] == at || !sampler->excludes_outside))
            total += weights[count++];
    }
    for (int64_t tap = 0; tap < count; tap++)
        weights[tap] /= total;
    return count;
}

/* False if the axis stays as it is. */
static bool open_sampler(const Infer *infer, const Resize *resize, int listed, Sampler *sampler)
{
    const Node *node = infer->node;
    int axis = resize->axes.items[listed];
    *sampler = (Sampler){resize,
                         infer->in[0]->dims[axis].constant,
                         resize->sizes[axis].constant,
                         resize->scales[axis],
                         .region_end = 1,
                         .coefficient = node_float(node, "cubic_coeff_a", USUAL_CUBIC_COEFFICIENT),
                         .outside_value = node_float(node, "extrapolation_value", 0),
                         .excludes_outside = node_int(node, "exclude_outside", 0)};
    sampler->stretch = node_int(node, "antialias", 0) ? fmax(1, 1 / sampler->scale) : 1;
    const Type *given = resize->mapping == CROP ? infer_input(infer, RESIZE_REGION) : NULL;
    if (given && tensor_count(given->constant)) {
        const Tensor *region = given->constant;
        sampler->region_start = tensor_double(region, listed);
        sampler->region_end = tensor_double(region, resize->axes.count + listed);
    }
    return sampler->from != sampler->to || sampler->scale != 1 || sampler->region_start != 0 ||
           sampler->region_end != 1;
}

static Status resize_taps(const Infer *infer, int axis, int64_t positions, Taps *taps)
{
    Resize resize;
    Sampler sampler;
    TRY(read_resize(infer, &resize));
    int listed = 0;
    while (listed < resize.axes.count && resize.axes.items[listed] != axis)
        listed++;
    if (listed == resize.axes.count || !open_sampler(infer, &resize, listed, &sampler)) {
        *taps = taps_unchanged(infer->arena, positions);
        return OK;
    }
    bool copies = resize.filter == FILTER_NEAREST && resize.mapping != CROP;
    *taps = taps_create(infer->arena, copies ? TAPS_COPY : TAPS_WEIGH, positions, most_taps(&sampler));
    taps->fill = (float)sampler.outside_value;
    int64_t *sources = NEW_ARRAY(infer->arena, int64_t, taps->count + 1);
    double *weights = NEW_ARRAY(infer->arena, double, taps->count + 1);
    for (int64_t x = 0; x < positions; x++) {
        for (int64_t tap = find_taps(&sampler, x, sources, weights); tap-- > 0;) {
            taps->sources[x * taps->count + tap] = (int32_t)sources[tap];
            taps->weights[x * taps->count + tap] = (float)weights[tap];
        }
    }
    return OK;
}

static Status resize_axis(Eval *eval, const Infer *infer, const Resize *resize, int listed, Tensor *current)
{
    int axis = resize->axes.items[listed];
    Sampler sampler;
    if (!open_sampler(infer, resize, listed, &sampler))
        return OK;
    int64_t *sources = eval_scratch(eval, DTYPE_INT64, most_taps(&sampler) + 1);
    double *weights = eval_scratch(eval, DTYPE_FLOAT64, most_taps(&sampler) + 1);
    if (!sources || !weights)
        return OUT_OF_MEMORY;

    Lanes lanes = lanes_of(current, axis, axis + 1);
    const double *source = current->data;
    current->dims[axis] = sampler.to;
    TRY(tensor_allocate(eval->arena, current, eval->err));
    double *target = current->data;
    for (int64_t outer = 0; outer < lanes.outer; outer++, source += lanes.length * lanes.inner) {
        for (int64_t x = 0; x < sampler.to; x++) {
            int64_t count = find_taps(&sampler, x, sources, weights);
            for (int64_t inner = 0; inner < lanes.inner; inner++, target++) {
                *target = count ? weights[0] * source[sources[0] * lanes.inner + inner] : sampler.outside_value;
                for (int64_t tap = 1; tap < count; tap++)
                    *target += weights[tap] * source[sources[tap] * lanes.inner + inner];
            }
        }
    }
    return OK;
}

static Status resize_eval(Eval *eval)
{
    Inspection inspection;
    Resize resize;
    Tensor current;
    const Infer *infer = inspect_eval(&inspection, eval);
    TRY(read_resize(infer, &resize));
    TRY(eval_converted(eval, eval->in[0], DTYPE_FLOAT64, &current));
    for (int i = 0; i < resize.axes.count; i++)
        TRY(resize_axis(eval, infer, &resize, i, &current));
    double *values = current.data, highest = dtype_max(eval->out->dtype);
    for (int64_t i = 0; dtype_is_integer(eval->out->dtype) && i < tensor_count(&current); i++)
        values[i] = fmax(fmin(nearbyint(values[i]), highest), dtype_is_signed(eval->out->dtype) ? -highest - 1 : 0);
    store_result(&current, eval->out);
    return OK;
}

const OpDef resize_ops[] = {
    ONNX_OP("Resize", 10, {1, 4}, {1, 1}, {T_NUMBER, T_FLOAT, T_FLOAT, T_INDEX}, {T_AS_0},
            .shape_inputs = INPUT(RESIZE_REGION) | INPUT(RESIZE_SCALES) | INPUT(RESIZE_SIZES), .infer = resize_infer,
            .eval = resize_eval, .taps = resize_taps, .purposes = {[RESIZE_REGION] = FOR_FLOAT32, FOR_FLOAT32},
            .halves = HALVES_FLOAT16),
    ONNX_OP("Upsample", 7, {1, 2}, {1, 1}, {T_NUMBER, T_FLOAT}, {T_AS_0}, .shape_inputs = INPUT(1),
            .infer = resize_infer, .eval = resize_eval, .taps = resize_taps),
    {0},
};
