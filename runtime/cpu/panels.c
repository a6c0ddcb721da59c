#include "runtime/cpu/panels.h"

#include "ops/eval.h"
#include "runtime/cpu/coded.h"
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

static Status pack_floats(const Call *call, const Weight *weight, Panels *panels)
{
    const Cpu *cpu = call->backend;
    const int width = cpu->simd->panel_width;
    WeightTable table = weight->elements;
    Tensor *packed = NEW_ARRAY(call->lasting, Tensor, (size_t)weight->experts);
    TRY(table_load(call->scratch, &table, call->err));
    for (int64_t expert = 0; expert < weight->experts; expert++) {
        const int64_t offset = table.first + expert * table.expert_stride;
        const StridedMatrices from = {*table.tensor, table.depth_stride, table.column_stride, &offset};
        packed[expert] = (Tensor){table.tensor->dtype, 3, {parts_of(weight->columns, width), weight->depth, width}};
        TRY(tensor_allocate(call->lasting, &packed[expert], call->err));
        thread_pool_run(cpu->threads, packed->dims[0], (double)tensor_count(packed), pack_panel,
                        &(Packing){&from, weight->columns, &packed[expert]});
        panels[expert] = (Panels){read_packed, &packed[expert],
                                  .packed = packed->dtype == DTYPE_FLOAT32 ? packed[expert].data : NULL};
    }
    return OK;
}

typedef struct {
    Call call;
    const Weight *weight;
} Order;

static Status pack_weight(void *context, Arena *lasting, Arena *scratch, void **made, Error *err)
{
    Order *order = context;
    order->call.lasting = lasting;
    order->call.scratch = scratch;
    order->call.err = err;
    *made = NEW_ARRAY(lasting, Panels, (size_t)order->weight->experts);
    return (order->weight->bits ? pack_codes : pack_floats)(&order->call, order->weight, *made);
}

Status weight_panels(const Call *call, const Weight *weight, Panels *panels)
{
    const Cpu *cpu = call->backend;
    const WeightTable *table = &weight->elements;
    const int64_t key[] = {(intptr_t)table->tensor, table->first,  table->column_stride,
                           weight->columns,         weight->depth, weight->bits ? (intptr_t)call->node : 0};
    void *packed;
    TRY(store_get(cpu->store, key, sizeof key, pack_weight, &(Order){*call, weight}, &packed, call->err));
    memcpy(panels, packed, (size_t)weight->experts * sizeof *panels);
    return OK;
}

Status matrix_panels(const Call *call, int index, const View *matrix, Panels *panels)
{
    const Tensor *constant = value_constant(call->node->inputs[index]);
    if (constant || !matrix->buffer->host) {
        const WeightTable table = {constant ? constant : matrix->buffer->constant, .first = matrix->offset,
                                   .column_stride = matrix->strides[1], matrix->strides[0]};
        return weight_panels(call, &(Weight){1, matrix->dims[1], matrix->dims[0], .elements = table}, panels);
    }
    const StridedMatrices from = strided_matrices(matrix);
    *panels = strided_panels(arena_copy(call->scratch, &from, sizeof from));
    return OK;
}
