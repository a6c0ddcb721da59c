#include "runtime/cpu/product.h"

#include "runtime/cpu/coded.h"
#include "runtime/cpu/floats.h"

#include <string.h>

/* A task's rows of the left side stay in the L2 cache while its panels pass by. */
enum { TASK_ROWS = 96, MOST_TASK_PANELS = 16, TASKS_FOR_EACH_THREAD = 8 };

typedef struct {
    const Product *product;
    const Simd *simd;
    int64_t task_rows, task_columns, row_parts, column_parts;
    WorkerScratch scratch; /* a panel or a task's rows of one, then a task's part of the second product */
} Tiling;

enum { PANEL_ROOM = PANEL_DEPTH * WIDEST_PANEL };
_Static_assert(2 * TASK_ROWS <= PANEL_DEPTH, "a task's rows fit there");

Unary unary_of(Activation activation)
{
    static const Unary unaries[] = {[ACTIVATION_NONE] = UNARY_IDENTITY,
                                    [ACTIVATION_RELU] = UNARY_RELU,
                                    [ACTIVATION_GELU] = UNARY_GELU,
                                    [ACTIVATION_TANH_GELU] = UNARY_TANH_GELU,
                                    [ACTIVATION_SILU] = UNARY_SWISH};
    return unaries[activation];
}

/* The whole depth at once, with no floats made of the weights. */
static void multiply_codes(const Tiling *tiling, const CodedPanel *panel, PanelProduct part, int64_t first_row,
                           float *buffer)
{
    const Simd *simd = tiling->simd;
    const PanelProduct wanted = part;
    const size_t row_bytes = (size_t)part.columns * sizeof(float);
    float bias[WIDEST_PANEL] = {0};
    part.bias = part.bias ? memcpy(bias, part.bias, row_bytes) : bias;
    if (part.columns < simd->panel_width) {
        part.result = buffer;
        part.result_stride = WIDEST_PANEL;
    }
    if (tiling->product->bytes) {
        ByteRows rows = *tiling->product->bytes;
        rows.codes += first_row * rows.depth * simd->byte_planes;
        rows.of_blocks += first_row * rows.blocks;
        simd->multiply_bytes(&part, &rows, panel);
    } else {
        simd->multiply_coded(&part, panel);
    }
    for (int64_t i = 0; part.result != wanted.result && i < part.rows; i++)
        memcpy(wanted.result + i * wanted.result_stride, part.result + i * part.result_stride, row_bytes);
}

/* `part` has its rows, result and bias. */
static void multiply_panel(const Tiling *tiling, const Panels *right, PanelPlace place, PanelProduct part,
                           int64_t first_row, float *buffer)
{
    const Product *p = tiling->product;
    const float *left =
        p->bytes ? NULL
                 : p->left.data + (p->left_offsets ? p->left_offsets[place.batch] : 0) + first_row * p->left.row_stride;
    part.columns = place.columns;
    part.depth = p->depth;
    part.left = (Matrix){left, p->left.row_stride, p->left.column_stride};
    if (right->coded && (p->bytes || (part.rows <= FEW_ROWS && p->depth % SMALLEST_BYTE_BLOCK == 0))) {
        const CodedPanel panel = coded_panel(right->coded, place.first_column);
        multiply_codes(tiling, &panel, part, first_row, buffer);
        return;
    }
    if (place.columns > tiling->simd->panel_width) {
        part.panel = right->packed + place.first_column * p->depth;
        tiling->simd->multiply(&part);
        return;
    }
    /* With no depth at all, one pass still writes the bias. */
    for (; place.first_depth < p->depth || place.first_depth == 0; place.first_depth += PANEL_DEPTH) {
        part.depth = place.depth = part_at(place.first_depth, p->depth, PANEL_DEPTH);
        part.left.data = left + place.first_depth * p->left.column_stride;
        part.panel = place.depth ? right->read(right->source, tiling->simd, place, buffer) : buffer;
        part.accumulate = place.first_depth > 0;
        tiling->simd->multiply(&part);
    }
}

static bool can_stream(const Product *product, const Panels *right)
{
    return product->rows <= FEW_ROWS && right->packed;
}

static void multiply_part(const void *context, int64_t index, int worker)
{
    const Tiling *tiling = context;
    const Product *p = tiling->product;
    const Simd *simd = tiling->simd;
    int64_t batch = index / tiling->column_parts / tiling->row_parts, width = simd->panel_width;
    int64_t first_row = index / tiling->column_parts % tiling->row_parts * tiling->task_rows;
    int64_t first_column = index % tiling->column_parts * tiling->task_columns;
    int64_t rows = part_at(first_row, p->rows, tiling->task_rows);
    int64_t columns = part_at(first_column, p->columns, tiling->task_columns);
    int64_t corner = (batch * p->rows + first_row) * p->columns + first_column;
    const int64_t streamed = columns - columns % width;
    float *buffer = worker_scratch(&tiling->scratch, worker), *up = buffer + PANEL_ROOM;
    for (int second = 0; second <= (p->up.read != NULL); second++) {
        const float *bias = second ? p->up_bias : p->bias;
        const Panels *right = second ? &p->up : &p->right;
        for (int64_t done = 0, step; done < columns; done += step) {
            step = !done && columns > width && can_stream(p, right) ? streamed : width;
            PanelPlace place = {batch, .first_column = first_column + done, .columns = part_at(done, columns, step)};
            PanelProduct part = {rows, .result = (second ? up : p->result + corner) + done,
                                 second ? columns : p->columns, bias ? bias + place.first_column : NULL};
            multiply_panel(tiling, right, place, part, first_row, buffer);
        }
    }
    for (int64_t i = 0; i < rows; i++) {
        float *row = p->result + corner + i * p->columns;
        if (p->finish != UNARY_IDENTITY)
            simd->unary(p->finish, p->alpha, row, row, columns);
        if (p->up.read)
            simd->binary(BINARY_MULTIPLY, row, up + i * columns, row, columns);
        if (p->residual)
            simd->binary(BINARY_ADD, row, p->residual + corner + i * p->columns, row, columns);
    }
}

Status product_run(const Call *call, const Product *product)
{
    const Cpu *cpu = call->backend;
    const Simd *simd = cpu->simd;
    if (product->rows == 0 || product->batch == 0)
        return OK;
    if (product->right.coded && product->right.coded->may_round_input && !product->bytes) {
        ByteRows rows;
        Product rounded = *product;
        rounded.bytes = &rows;
        TRY(round_to_byte_rows(call, product->left.data, product->rows, &product->right, &rows));
        return product_run(call, &rounded);
    }
    Tiling tiling = {product, simd};
    int64_t even_rows = parts_of(product->rows, parts_of(product->rows, TASK_ROWS));
    tiling.task_rows = parts_of(even_rows, simd->tile_rows) * simd->tile_rows;
    tiling.row_parts = parts_of(product->rows, tiling.task_rows);

    int64_t wanted_tasks = (int64_t)thread_pool_size(cpu->threads) * TASKS_FOR_EACH_THREAD;
    int64_t panels = parts_of(product->columns, simd->panel_width);
    int64_t task_panels = parts_of(panels, parts_of(wanted_tasks, product->batch * tiling.row_parts));
    if (can_stream(product, &product->right) && panels >= (int64_t)thread_pool_size(cpu->threads) * STREAMED_PANELS)
        task_panels = parts_of(task_panels, STREAMED_PANELS) * STREAMED_PANELS;
    tiling.task_columns = (task_panels < MOST_TASK_PANELS ? task_panels : MOST_TASK_PANELS) * simd->panel_width;
    tiling.column_parts = parts_of(product->columns, tiling.task_columns);

    TRY(cpu_take_for_workers(call, PANEL_ROOM + (product->up.read ? tiling.task_rows * tiling.task_columns : 0),
                             &tiling.scratch));
    /* Reading a panel costs about as much as a tile of rows. */
    double work =
        (double)product->batch * (double)(product->rows + simd->tile_rows) * (double)panels * (double)product->depth;
    thread_pool_run(cpu->threads, product->batch * tiling.row_parts * tiling.column_parts, work, multiply_part,
                    &tiling);
    return OK;
}

Status product_of_rows(const Call *call, const View *left, int64_t columns, Product *product)
{
    int64_t rows = shape_count(left->rank - 1, left->dims), depth = left->dims[left->rank - 1];
    *product = (Product){1, rows, columns, depth};
    View matrix;
    if (left->dtype == DTYPE_FLOAT32 && rows * depth > 0 && view_reshape(left, 2, (int64_t[]){rows, depth}, &matrix))
        product->left = (Matrix){view_data(&matrix), matrix.strides[0], matrix.strides[1]};
    else
        product->left = (Matrix){cpu_floats(call, left), depth, 1};
    return product->left.data ? OK : OUT_OF_MEMORY;
}

Status product_to_output(const Call *call, Product *product)
{
    product->result = cpu_staging(call, call->out[0]);
    if (!product->result)
        return OUT_OF_MEMORY;
    TRY(product_run(call, product));
    cpu_store(call, product->result, call->out[0]);
    return OK;
}
