#include "runtime/cpu/panels.h"

#include "graph/recipe.h"
#include "ops/eval.h"
#include "runtime/program.h"

#include <string.h>

StridedMatrices strided_matrices(const View *view)
{
    return (StridedMatrices){
        {.dtype = view->dtype, .data = view_data(view)}, view->strides[view->rank - 2], view->strides[view->rank - 1]};
}

/* Copies one panel in its own element type, along whichever axis is nearer in memory. */
static void gather_panel(const StridedMatrices *from, PanelPlace place, int width, char *target)
{
    int64_t size = (int64_t)dtype_size(from->elements.dtype);
    int64_t first = place.first_depth * from->depth_stride + place.first_column * from->column_stride;
    const char *source = element_at(&from->elements, first + (from->offsets ? from->offsets[place.batch] : 0));
    if (place.columns < width)
        memset(target, 0, (size_t)(place.depth * width * size));
    if (from->column_stride <= from->depth_stride)
        for (int64_t k = 0; k < place.depth; k++)
            copy_elements((size_t)size, source + k * from->depth_stride * size, from->column_stride,
                          target + k * width * size, 1, place.columns);
    else
        for (int64_t j = 0; j < place.columns; j++)
            copy_elements((size_t)size, source + j * from->column_stride * size, from->depth_stride, target + j * size,
                          width, place.depth);
}

static const float *read_strided(const void *source, const Simd *simd, PanelPlace place, float *buffer)
{
    const StridedMatrices *from = source;
    DType dtype = from->elements.dtype;
    if (dtype == DTYPE_FLOAT32) {
        gather_panel(from, place, simd->panel_width, (char *)buffer);
        return buffer;
    }
    uint16_t halves[PANEL_DEPTH * WIDEST_PANEL];
    gather_panel(from, place, simd->panel_width, (char *)halves);
    simd->widen(dtype, halves, buffer, place.depth * simd->panel_width);
    return buffer;
}

Panels strided_panels(const StridedMatrices *matrices)
{
    return (Panels){read_strided, matrices};
}

const Tensor *weight_behind(const Value *value)
{
    const Node *transpose = value_made_by(value, "Transpose");
    return value_constant(transpose ? transpose->inputs[0] : value);
}

bool is_fixed_input(const Call *call, int index)
{
    const Value *value = node_input(call->node, index);
    return !value || weight_behind(value);
}

/* A tensor of [panels, depth, width]. */
static const float *read_packed(const void *source, const Simd *simd, PanelPlace place, float *buffer)
{
    const Tensor *packed = source;
    void *panel = element_at(packed, place.first_column * packed->dims[1] + place.first_depth * simd->panel_width);
    if (packed->dtype == DTYPE_FLOAT32)
        return panel;
    simd->widen(packed->dtype, panel, buffer, place.depth * simd->panel_width);
    return buffer;
}

typedef struct {
    const StridedMatrices *from;
    int64_t columns;
    const Tensor *packed;
} Packing;

static void pack_panel(const void *context, int64_t index, int worker)
{
    const Packing *packing = context;
    int64_t depth = packing->packed->dims[1], width = packing->packed->dims[2], first = index * width;
    for (int64_t k = 0; k < depth; k += PANEL_DEPTH) {
        PanelPlace place = {0, k, part_at(k, depth, PANEL_DEPTH), first, part_at(first, packing->columns, width)};
        gather_panel(packing->from, place, (int)width, element_at(packing->packed, first * depth + k * width));
    }
    (void)worker;
}

static Status append_bytes(void *context, const void *bytes, size_t size, Error *err)
{
    char **end = context;
    *end = mempcpy(*end, bytes, size);
    (void)err;
    return OK;
}

/* A weight that the planner left in its file is read for this call alone, so that only its packed form stays. */
static Status load_matrices(const Call *call, const View *matrix, StridedMatrices *matrices)
{
    View loaded = *matrix;
    Buffer buffer = *matrix->buffer;
    if (!buffer.host) {
        Tensor copy = *buffer.constant;
        TRY(tensor_allocate(call->scratch, &copy, call->err));
        char *end = buffer.host = copy.data;
        TRY(tensor_stream(call->scratch, buffer.constant, append_bytes, &end, call->err));
    }
    loaded.buffer = &buffer;
    *matrices = strided_matrices(&loaded);
    return OK;
}

static Status pack_weights(const Call *call, const View *matrix, void **kept)
{
    const Cpu *cpu = call->backend;
    int width = cpu->simd->panel_width;
    StridedMatrices from;
    Tensor packed = {matrix->dtype, 3, {parts_of(matrix->dims[1], width), matrix->dims[0], width}};
    TRY(load_matrices(call, matrix, &from));
    TRY(tensor_allocate(call->lasting, &packed, call->err));
    thread_pool_run(cpu->threads, packed.dims[0], (double)view_count(matrix), pack_panel,
                    &(Packing){&from, matrix->dims[1], &packed});
    *kept = arena_copy(call->lasting, &packed, sizeof packed);
    return OK;
}

Status matrix_panels(const Call *call, int index, const View *matrix, Panels *panels)
{
    Cpu *cpu = call->backend;
    if (!is_fixed_input(call, index)) {
        StridedMatrices *from = NEW(call->scratch, StridedMatrices);
        *panels = strided_panels(from);
        return load_matrices(call, matrix, from);
    }
    const struct {
        const Tensor *weight;
        int64_t depth, column_stride;
    } key = {weight_behind(call->node->inputs[index]), matrix->dims[0], matrix->strides[1]};
    void **kept = table_slot(&cpu->packed_weights, &key, sizeof key);
    if (!*kept)
        TRY(pack_weights(call, matrix, kept));
    *panels = (Panels){read_packed, *kept};
    return OK;
}

static Status allocate_zeros(const Call *call, DType dtype, int64_t rows, int64_t columns, void **data)
{
    Tensor tensor = {dtype, 2, {rows, columns}};
    TRY(tensor_allocate(call->lasting, &tensor, call->err));
    fill_tensor(&tensor, NULL);
    *data = tensor.data;
    return OK;
}

Status coded_weights_allocate(const Call *call, CodedWeights *weights)
{
    const Cpu *cpu = call->backend;
    weights->width = cpu->simd->panel_width;
    weights->blocks = parts_of(weights->depth, weights->block_size);
    int64_t columns = parts_of(weights->columns, weights->width) * weights->width;
    TRY(allocate_zeros(call, DTYPE_UINT8, columns, weights->depth, (void **)&weights->codes));
    TRY(allocate_zeros(call, DTYPE_FLOAT32, columns, weights->blocks, (void **)&weights->zeros));
    return allocate_zeros(call, DTYPE_FLOAT32, columns, weights->blocks, (void **)&weights->scales);
}

/* Within an array of [panels, rows, width]. */
static int64_t panel_offset(const CodedWeights *weights, int64_t rows, int64_t row, int64_t column)
{
    return (column / weights->width * rows + row) * weights->width + column % weights->width;
}

uint8_t *coded_column(const CodedWeights *weights, int64_t column)
{
    return weights->codes + panel_offset(weights, weights->depth, 0, column);
}

void set_coded_block(const CodedWeights *weights, int64_t column, int64_t block, float zero, float scale)
{
    int64_t at = panel_offset(weights, weights->blocks, block, column);
    weights->zeros[at] = zero;
    weights->scales[at] = scale;
}

static const float *read_coded(const void *source, const Simd *simd, PanelPlace place, float *buffer)
{
    const CodedWeights *weights = source;
    const uint8_t *codes = coded_column(weights, place.first_column) + place.first_depth * weights->width;
    int64_t at = panel_offset(weights, weights->blocks, place.first_depth / weights->block_size, place.first_column);
    int64_t left_in_block = weights->block_size - place.first_depth % weights->block_size;
    for (int64_t done = 0; done < place.depth; at += weights->width) {
        int64_t depth = part_at(done, place.depth, left_in_block);
        simd->dequantize(codes + done * weights->width, weights->zeros + at, weights->scales + at, depth,
                         buffer + done * weights->width);
        done += depth;
        left_in_block = weights->block_size;
    }
    return buffer;
}

Panels coded_panels(const CodedWeights *weights)
{
    return (Panels){read_coded, weights};
}
