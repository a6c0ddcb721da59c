#include "ops/window.h"

#include "ops/dependence.h"

/* Sums of products of two such numbers cannot overflow. */
enum { MAX_GEOMETRY = 1 << 30 };

typedef enum { PAD_EXPLICIT, PAD_VALID, PAD_SAME_UPPER, PAD_SAME_LOWER } AutoPad;

static Status check_geometry(const Infer *infer, const char *name, int64_t value, int64_t least)
{
    if (value < least || value > MAX_GEOMETRY)
        return reject(infer, "%" PRId64 " is out of range for %s", value, name);
    return OK;
}

/* Where the attribute is absent, each number is `least`. */
static Status read_numbers(const Infer *infer, const char *name, int count, int64_t least, int64_t *numbers)
{
    List list = infer_list(infer, NO_INPUT, name);
    if (list.count != 0 && list.count != count)
        return reject(infer, "%s has %" PRId64 " entries, but needs %d", name, list.count, count);
    for (int i = 0; i < count; i++) {
        numbers[i] = list.count ? list.ints[i] : least;
        TRY(check_geometry(infer, name, numbers[i], least));
    }
    return OK;
}

static Status read_kernel(const Infer *infer, const Type *weights, Window *window)
{
    bool listed = infer_list(infer, NO_INPUT, "kernel_shape").count > 0;
    if (!listed && !weights)
        return reject(infer, "has no kernel_shape");
    TRY(read_numbers(infer, "kernel_shape", window->rank, 1, window->kernel));
    for (int axis = 0; weights && axis < window->rank; axis++) {
        Dim size = weights->dims[FIRST_SPATIAL_AXIS + axis];
        if (listed) {
            TRY(require_equal(infer, size, dim_of(window->kernel[axis]), "kernel_shape and the weights' sizes"));
            continue;
        }
        if (!dim_is_constant(size))
            return unsupported(infer, "the kernel's size is not fixed");
        TRY(check_geometry(infer, "the kernel's size", size.constant, 1));
        window->kernel[axis] = size.constant;
    }
    return OK;
}

static int64_t extent(const Window *window, int axis)
{
    return (window->kernel[axis] - 1) * window->dilations[axis] + 1;
}

static void share_padding(Window *window, int axis, Dim total, AutoPad mode)
{
    int64_t both = dim_is_constant(total) ? total.constant : 0, half = dim_div(dim_of(both), dim_of(2)).constant;
    window->pad_before[axis] = mode == PAD_SAME_UPPER ? half : both - half;
    window->pad_after[axis] = both - window->pad_before[axis];
}

static void slide(Window *window, int axis, Dim size, AutoPad mode, bool ceil_mode)
{
    Dim stride = dim_of(window->strides[axis]), *positions = &window->output[axis];
    if (mode == PAD_SAME_UPPER || mode == PAD_SAME_LOWER) {
        *positions = count_steps(size, stride);
        Dim reach = dim_add(dim_mul(dim_sub(*positions, dim_of(1)), stride), dim_of(extent(window, axis)));
        share_padding(window, axis, dim_max(dim_sub(reach, size), dim_of(0)), mode);
        return;
    }
    Dim until_end = dim_add(size, dim_of(window->pad_before[axis]));
    Dim room = dim_add(until_end, dim_of(window->pad_after[axis] - extent(window, axis)));
    if (ceil_mode)
        room = dim_add(room, dim_sub(stride, dim_of(1)));
    *positions = dim_add(dim_div(room, stride), dim_of(1));
    if (ceil_mode) /* no window starts in the padding at the end */
        *positions = dim_min(*positions, count_steps(until_end, stride));
}

static Status spread(const Infer *infer, Window *window, AutoPad mode)
{
    int64_t extra[MAX_SPATIAL_RANK] = {0};
    TRY(read_numbers(infer, "output_padding", window->rank, 0, extra));
    List wanted = infer_list(infer, NO_INPUT, "output_shape");
    if (wanted.count != 0 && wanted.count != window->rank && wanted.count != infer->in[0]->rank)
        return reject(infer, "output_shape has %" PRId64 " entries, but needs %d", wanted.count, window->rank);
    for (int axis = 0; axis < window->rank; axis++) {
        Dim size = infer->in[0]->dims[FIRST_SPATIAL_AXIS + axis], stride = dim_of(window->strides[axis]);
        Dim full = dim_add(dim_mul(dim_sub(size, dim_of(1)), stride), dim_of(extra[axis] + extent(window, axis)));
        Dim *output = &window->output[axis];
        if (wanted.count) {
            *output = list_at(&wanted, wanted.count - window->rank + axis);
            TRY(check_geometry(infer, "output_shape", output->constant, 0));
        } else if (mode == PAD_SAME_UPPER || mode == PAD_SAME_LOWER) {
            *output = dim_min(dim_mul(size, stride), full);
        } else {
            *output = dim_sub(full, dim_of(window->pad_before[axis] + window->pad_after[axis]));
            continue;
        }
        share_padding(window, axis, dim_max(dim_sub(full, *output), dim_of(0)), mode);
    }
    return OK;
}

Status read_window(const Infer *infer, const Type *weights, Window *window)
{
    static const char *const modes[] = {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", NULL};
    const Type *input = infer->in[0];
    int mode;
    int64_t pads[2 * MAX_SPATIAL_RANK] = {0};
    TRY(require_rank(infer, 0, FIRST_SPATIAL_AXIS + 1, MAX_RANK));
    *window = (Window){input->rank - FIRST_SPATIAL_AXIS};
    TRY(infer_choice(infer, "auto_pad", modes, &mode));
    TRY(read_kernel(infer, weights, window));
    TRY(read_numbers(infer, "strides", window->rank, 1, window->strides));
    TRY(read_numbers(infer, "dilations", window->rank, 1, window->dilations));
    if (mode == PAD_EXPLICIT)
        TRY(read_numbers(infer, "pads", 2 * window->rank, 0, pads));

    const Dim *sizes = input->dims + FIRST_SPATIAL_AXIS;
    for (int axis = 0; axis < window->rank; axis++) {
        if (dim_is_constant(sizes[axis]))
            TRY(check_geometry(infer, "a spatial size", sizes[axis].constant, 0));
        window->pad_before[axis] = pads[axis];
        window->pad_after[axis] = pads[window->rank + axis];
    }
    if (node_is(infer->node, "ConvTranspose"))
        return spread(infer, window, (AutoPad)mode);
    bool ceil_mode = !weights && node_int(infer->node, "ceil_mode", 0);
    for (int axis = 0; axis < window->rank; axis++)
        slide(window, axis, sizes[axis], (AutoPad)mode, ceil_mode);
    return OK;
}

void set_windowed_shape(Infer *infer, const Window *window, Dim channels)
{
    Type *out = infer->out;
    set_shape(out, FIRST_SPATIAL_AXIS, (Dim[]){infer->in[0]->dims[BATCH_AXIS], channels});
    for (int axis = 0; axis < window->rank; axis++)
        out->dims[out->rank++] = window->output[axis];
}

void steps_inside(int64_t start, int64_t step, int64_t count, int64_t size, int64_t *first, int64_t *end)
{
    *first = start < 0 ? (step - 1 - start) / step : 0;
    *end = size > start ? (size - start + step - 1) / step : 0;
    *end = *end < count ? *end : count;
    *first = *first < *end ? *first : *end;
}

void depends_on_window(const Link *link, Dependence *on)
{
    int weights = node_place_for(link->node, FOR_WEIGHT);
    Window window;
    if (link->input != 0 || read_window(link->infer, weights < 0 ? NULL : link->infer->in[weights], &window) != OK)
        return;
    follow_broadcast(link, weights < 0 ? FIRST_SPATIAL_AXIS : CHANNEL_AXIS, 0, on);
    for (int i = 0; i < window.rank; i++) {
        int axis = FIRST_SPATIAL_AXIS + i;
        if (window.kernel[i] == 1 && window.strides[i] == 1 && window.pad_before[i] == 0 &&
            dim_equal(window.output[i], link->infer->in[0]->dims[axis]))
            follow_axis(on, axis, link->index[axis]);
    }
}
