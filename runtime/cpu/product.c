#include "runtime/cpu/product.h"

#include "runtime/cpu/floats.h"

/* A task's rows of the left side stay in the L2 cache while its panels pass by. */
enum { TASK_ROWS = 96, MOST_TASK_PANELS = 16, TASKS_FOR_EACH_THREAD = 8 };

typedef struct {
    const Product *product;
    const Simd *simd;
    int64_t task_rows, task_columns, row_parts, column_parts;
    WorkerScratch scratch; /* a panel, then a task's rows of one */
} Tiling;

static void add_exactly(const PanelProduct *part, int32_t *target, int64_t stride, bool is_first)
{
    for (int64_t i = 0; i < part->rows; i++) {
        for (int64_t j = 0; j < part->columns; j++) {
            uint32_t before = is_first ? 0 : (uint32_t)target[i * stride + j];
            target[i * stride + j] = (int32_t)(before + (uint32_t)(int32_t)part->result[i * part->result_stride + j]);
        }
    }
}

static void multiply_panel(const Tiling *tiling, PanelPlace place, int64_t first_row, int64_t rows, float *buffer)
{
    const Product *p = tiling->product;
    const float *left = p->left.data + (p->left_offsets ? p->left_offsets[place.batch] : 0);
    int64_t corner = (place.batch * p->rows + first_row) * p->columns + place.first_column;
    PanelProduct part = {
        .rows = rows,
        .columns = place.columns,
        .left = p->left,
        .result = p->exact ? buffer + PANEL_DEPTH * WIDEST_PANEL : p->result + corner,
        .result_stride = p->exact ? WIDEST_PANEL : p->columns,
        .bias = p->bias ? p->bias + place.first_column : NULL,
    };
    /* With no depth at all, one pass still writes the bias. */
    for (; place.first_depth < p->depth || place.first_depth == 0; place.first_depth += PANEL_DEPTH) {
        part.depth = place.depth = part_at(place.first_depth, p->depth, PANEL_DEPTH);
        part.left.data = left + first_row * p->left.row_stride + place.first_depth * p->left.column_stride;
        part.panel = place.depth ? p->right.read(p->right.source, tiling->simd, place, buffer) : buffer;
        part.accumulate = !p->exact && place.first_depth > 0;
        tiling->simd->multiply(&part);
        if (p->exact)
            add_exactly(&part, p->exact + corner, p->columns, place.first_depth == 0);
    }
}

static void multiply_part(const void *context, int64_t index, int worker)
{
    const Tiling *tiling = context;
    const Product *p = tiling->product;
    int64_t batch = index / tiling->column_parts / tiling->row_parts, width = tiling->simd->panel_width;
    int64_t first_row = index / tiling->column_parts % tiling->row_parts * tiling->task_rows;
    int64_t first_column = index % tiling->column_parts * tiling->task_columns;
    int64_t rows = part_at(first_row, p->rows, tiling->task_rows);
    int64_t columns = part_at(first_column, p->columns, tiling->task_columns);
    for (int64_t done = 0; done < columns; done += width) {
        PanelPlace place = {batch, .first_column = first_column + done, .columns = part_at(done, columns, width)};
        multiply_panel(tiling, place, first_row, rows, worker_scratch(&tiling->scratch, worker));
    }
    for (int64_t i = 0; p->finish != UNARY_IDENTITY && i < rows; i++) {
        float *row = p->result + (batch * p->rows + first_row + i) * p->columns + first_column;
        tiling->simd->unary(p->finish, p->alpha, row, row, columns);
    }
}

Status product_run(const Call *call, const Product *product)
{
    const Cpu *cpu = call->backend;
    const Simd *simd = cpu->simd;
    if (product->rows == 0 || product->batch == 0)
        return OK;
    Tiling tiling = {product, simd};
    int64_t even_rows = parts_of(product->rows, parts_of(product->rows, TASK_ROWS));
    tiling.task_rows = parts_of(even_rows, simd->tile_rows) * simd->tile_rows;
    tiling.row_parts = parts_of(product->rows, tiling.task_rows);

    int64_t wanted_tasks = (int64_t)thread_pool_size(cpu->threads) * TASKS_FOR_EACH_THREAD;
    int64_t panels = parts_of(product->columns, simd->panel_width);
    int64_t task_panels = parts_of(panels, parts_of(wanted_tasks, product->batch * tiling.row_parts));
    tiling.task_columns = (task_panels < MOST_TASK_PANELS ? task_panels : MOST_TASK_PANELS) * simd->panel_width;
    tiling.column_parts = parts_of(product->columns, tiling.task_columns);

    TRY(cpu_take_for_workers(call, (PANEL_DEPTH + TASK_ROWS) * WIDEST_PANEL, &tiling.scratch));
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
