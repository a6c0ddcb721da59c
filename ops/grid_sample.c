/* GridSample, which deformable attention is built on. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/filter.h"
#include "ops/walk.h"
#include "ops/window.h"

#include <math.h>

enum { GRID = 1, MAX_TAPS = 4 };

typedef enum { BORDER_ZEROS, BORDER_EDGE, BORDER_REFLECTION } Border;

/* Opset 20 renamed two of the modes. */
static const char *const modes[] = {"linear", "bilinear", "nearest", "cubic", "bicubic", NULL};
static const Filter filter_of_mode[] = {FILTER_LINEAR, FILTER_LINEAR, FILTER_NEAREST, FILTER_CUBIC, FILTER_CUBIC};
static const char *const borders[] = {"zeros", "border", "reflection", NULL};

static Status grid_sample_infer(Infer *infer)
{
    const Type *input = infer->in[0], *grid = infer->in[GRID];
    int choice, spatial = input->rank - FIRST_SPATIAL_AXIS;
    TRY(infer_choice(infer, "mode", modes, &choice));
    TRY(infer_choice(infer, "padding_mode", borders, &choice));
    TRY(require_rank(infer, 0, FIRST_SPATIAL_AXIS + 1, MAX_RANK));
    TRY(require_rank(infer, GRID, input->rank, input->rank));
    TRY(require_equal(infer, input->dims[BATCH_AXIS], grid->dims[BATCH_AXIS], "the batch sizes of input and grid"));
    TRY(require_equal(infer, grid->dims[grid->rank - 1], dim_of(spatial), "the coordinates and the spatial axes"));
    TRY(infer_same_shape(infer));
    for (int axis = 0; axis < spatial; axis++) {
        if (dim_is(input->dims[FIRST_SPATIAL_AXIS + axis], 0))
            return reject(infer, "there is nothing to sample in %s", describe_shape(infer, input));
        infer->out->dims[FIRST_SPATIAL_AXIS + axis] = grid->dims[1 + axis];
    }
    return OK;
}

typedef struct {
    Filter filter;
    Border border;
    bool aligns_corners;
} Sampling;

/* The samples inside the input that one coordinate draws on. */
typedef struct {
    int64_t at[MAX_TAPS];
    double weights[MAX_TAPS];
} Taps;

static double bring_inside(const Sampling *sampling, double position, double size)
{
    double low = sampling->aligns_corners ? 0 : -0.5, span = sampling->aligns_corners ? size - 1 : size;
    if (sampling->border == BORDER_ZEROS)
        return position;
    if (sampling->border == BORDER_REFLECTION && span > 0)
        position = low + fabs(remainder(position - low, 2 * span));
    return fmin(fmax(position, 0), size - 1);
}

static int64_t find_taps(const Sampling *sampling, double coordinate, double size, Taps *taps)
{
    double position = sampling->aligns_corners ? (coordinate + 1) / 2 * (size - 1) : ((coordinate + 1) * size - 1) / 2;
    if (sampling->filter != FILTER_CUBIC)
        position = bring_inside(sampling, position, size);
    bool nearest = sampling->filter == FILTER_NEAREST;
    int radius = filter_radius(sampling->filter), count = 0;
    double first = nearest ? nearbyintf((float)position) : floor(position) + 1 - radius;
    for (int i = 0; i < (nearest ? 1 : 2 * radius); i++) {
        double at = bring_inside(sampling, first + i, size);
        if (at >= 0 && at < size) {
            taps->at[count] = (int64_t)at;
            taps->weights[count++] =
                nearest ? 1 : filter_weight(sampling->filter, USUAL_CUBIC_COEFFICIENT, first + i - position);
        }
    }
    return count;
}

/* Adds up all channels at one point of the grid, whose coordinates name the last axis first. */
static void sample_point(const Sampling *sampling, const Tensor *image, const double *coordinates, double *sums)
{
    int rank = image->rank - FIRST_SPATIAL_AXIS;
    const int64_t *dims = image->dims + FIRST_SPATIAL_AXIS;
    Taps taps[MAX_SPATIAL_RANK];
    int64_t counts[MAX_SPATIAL_RANK], tap[MAX_SPATIAL_RANK] = {0}, plane = shape_count(rank, dims);
    for (int axis = 0; axis < rank; axis++) {
        counts[axis] = find_taps(sampling, coordinates[rank - 1 - axis], (double)dims[axis], &taps[axis]);
        if (counts[axis] == 0)
            return;
    }
    do {
        double weight = 1;
        int64_t offset = 0;
        for (int axis = 0; axis < rank; axis++) {
            weight *= taps[axis].weights[tap[axis]];
            offset = offset * dims[axis] + taps[axis].at[tap[axis]];
        }
        for (int64_t channel = 0; channel < image->dims[CHANNEL_AXIS]; channel++)
            sums[channel] += weight * ((const double *)image->data)[channel * plane + offset];
    } while (next_index(rank, counts, tap));
}

static Status grid_sample_eval(Eval *eval)
{
    Sampling sampling = {filter_of_mode[eval_choice(eval, "mode", modes)],
                         (Border)eval_choice(eval, "padding_mode", borders), node_int(eval->node, "align_corners", 0)};
    Tensor input, grid;
    TRY(eval_converted(eval, eval->in[0], DTYPE_FLOAT64, &input));
    TRY(eval_converted(eval, eval->in[GRID], DTYPE_FLOAT64, &grid));
    Lanes channels = lanes_of(eval->out, CHANNEL_AXIS, CHANNEL_AXIS + 1);
    Tensor sums = {DTYPE_FLOAT64, 1, {channels.length}}, image = input;
    TRY(tensor_allocate(eval->arena, &sums, eval->err));
    for (int64_t point = 0; point < lane_count(channels); point++) {
        image.data = element_at(&input, point / channels.inner * (tensor_count(&input) / channels.outer));
        fill_tensor(&sums, NULL);
        sample_point(&sampling, &image, element_at(&grid, point * grid.dims[grid.rank - 1]), sums.data);
        write_lane(eval->out, channels, point, DTYPE_FLOAT64, sums.data);
    }
    return OK;
}

const OpDef grid_sample_ops[] = {
    ONNX_OP("GridSample", 16, {2, 2}, {1, 1}, {T_NUMBER, T_FLOAT}, {T_AS_0}, .infer = grid_sample_infer,
            .eval = grid_sample_eval),
    {0},
};
