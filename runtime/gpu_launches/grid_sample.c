#include "ops/window.h"
#include "runtime/gpu_launches/lower.h"

#include <string.h>

enum { IMAGE, GRID };
enum { NEAREST_TAPS = 1, LINEAR_TAPS = 2, CUBIC_TAPS = 4 };

static bool accepts_grid_sample(const Call *call)
{
    return has_only_floats(call) && call->in[IMAGE]->rank <= FIRST_SPATIAL_AXIS + GRID_MAX_RANK &&
           view_count(call->in[IMAGE]) <= INT32_MAX;
}

static Status run_grid_sample(const Call *call)
{
    Gpu *gpu = call->backend;
    const View *image = call->in[IMAGE], *output = call->out[0];
    const char *mode = node_string(call->node, "mode", "linear"),
               *padding = node_string(call->node, "padding_mode", "zeros");
    GridSampleArgs args = {
        .type = element_type(image->dtype),
        .grid_type = element_type(call->in[GRID]->dtype),
        .output = device_data(output),
        .batch = image->dims[BATCH_AXIS],
        .channels = image->dims[CHANNEL_AXIS],
        .points = lines_of(output, 0, FIRST_SPATIAL_AXIS).inner,
        .rank = image->rank - FIRST_SPATIAL_AXIS,
        .taps = strstr(mode, "linear")  ? LINEAR_TAPS
                : strstr(mode, "cubic") ? CUBIC_TAPS
                                        : NEAREST_TAPS,
        .padding = strcmp(padding, "zeros") == 0    ? GRID_ZEROS
                   : strcmp(padding, "border") == 0 ? GRID_BORDER
                                                    : GRID_REFLECTION,
        .aligns_corners = node_int(call->node, "align_corners", 0),
    };
    for (int axis = 0; axis < args.rank; axis++)
        args.dims[axis] = (int32_t)image->dims[FIRST_SPATIAL_AXIS + axis];
    TRY(gpu_address(gpu, image, &args.image, call->err));
    TRY(gpu_address(gpu, call->in[GRID], &args.grid, call->err));
    *QUEUE_LAUNCH(gpu->queue, grid_sample) = args;
    return OK;
}

const KernelEntry grid_kernels[] = {
    {DOMAIN_ONNX, "GridSample", {"grid_sample", .accepts = accepts_grid_sample, .run = run_grid_sample}},
    {0},
};
