/* Reads whole tensors, and gives back the mapped pages on the way. */

#include "graph/recipe_steps.h"

#include <sys/param.h>

enum { CHUNK_BYTES = 2 << 20 };
/* Each row of a transposed matrix is spread over its whole source, so many are made at once, in long enough runs. */
enum { TRANSPOSED_CHUNK_BYTES = 12 << 20, SHORTEST_RUN_BYTES = 12 << 10 };

typedef struct {
    const Tensor *tensor;
    PlacedSink *sink;
    void *context;
    bool in_order;
    MappedWindow window;
} Flow;

static bool transposes(const Tensor *tensor)
{
    /* The first source stands for all, which keeps this linear; a wrong guess costs only time. */
    return !is_stored(tensor) && (tensor->recipe->step == STEP_TRANSPOSE || transposes(tensor->recipe->sources[0]));
}

/* Of the last step that keeps the rows of a transposed matrix, which there must be. */
static int64_t transposed_row_length(const Tensor *tensor)
{
    const Recipe *recipe = tensor->recipe;
    return recipe->rows > 1 || recipe->step == STEP_TRANSPOSE ? recipe->columns
                                                              : transposed_row_length(recipe->sources[0]);
}

static Status flow_stored(Flow *flow, Error *err)
{
    size_t total = tensor_bytes(flow->tensor);
    for (size_t done = 0; done < total; done += CHUNK_BYTES) {
        size_t size = MIN(total - done, CHUNK_BYTES);
        TRY(flow->sink(flow->context, done, stored_bytes(flow->tensor, done, size, &flow->window), size, err));
    }
    return OK;
}

static Status flow_block(Flow *flow, Block block, Error *err)
{
    size_t size = dtype_size(flow->tensor->dtype);
    block.pitch = (size_t)block.width * size;
    read_block(flow->tensor, block, &flow->window);
    for (int64_t row = 0; row < block.rows; row++)
        TRY(flow->sink(flow->context, (size_t)(block.first + row * block.stride) * size,
                       block.out + (size_t)row * block.pitch, block.pitch, err));
    return OK;
}

static Status flow_in_tiles(Flow *flow, int64_t columns, int64_t chunk, uint8_t *buffer, Error *err)
{
    int64_t rows = tensor_count(flow->tensor) / columns;
    int64_t span = MAX(SHORTEST_RUN_BYTES / (int64_t)dtype_size(flow->tensor->dtype), chunk / rows),
            band = chunk / span;
    for (int64_t row = 0; row < rows; row += band) {
        for (int64_t column = 0; column < columns; column += span) {
            Block tile = {row * columns + column, columns, MIN(band, rows - row), MIN(span, columns - column), buffer};
            TRY(flow_block(flow, tile, err));
        }
    }
    return OK;
}

static Status flow_computed(Arena *buffers, Flow *flow, Error *err)
{
    const Tensor *tensor = flow->tensor;
    int64_t size = (int64_t)dtype_size(tensor->dtype), total = tensor_count(tensor);
    int64_t chunk = MIN(total, (transposes(tensor) ? TRANSPOSED_CHUNK_BYTES : CHUNK_BYTES) / size);
    uint8_t *buffer = arena_try_alloc(buffers, (size_t)(chunk * size));
    if (!buffer)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    int64_t columns = !flow->in_order && chunk < total && transposes(tensor) ? transposed_row_length(tensor) : 0;
    if (columns * size > 2 * SHORTEST_RUN_BYTES && total % columns == 0)
        return flow_in_tiles(flow, columns, chunk, buffer, err);
    for (int64_t done = 0; done < total; done += chunk)
        TRY(flow_block(flow, (Block){.first = done, .rows = 1, .width = MIN(chunk, total - done), .out = buffer}, err));
    return OK;
}

static Status run_flow(Arena *scratch, Flow flow, Error *err)
{
    Status status;
    if (is_stored(flow.tensor)) {
        status = flow_stored(&flow, err);
    } else {
        Arena *buffers = arena_create_child(scratch);
        status = flow_computed(buffers, &flow, err);
        arena_destroy(buffers);
    }
    window_close(&flow.window);
    return status;
}

Status tensor_stream_placed(Arena *scratch, const Tensor *tensor, PlacedSink *sink, void *context, Error *err)
{
    return run_flow(scratch, (Flow){tensor, sink, context}, err);
}

typedef struct {
    TensorSink *sink;
    void *context;
} OrderedSink;

static Status drop_offset(void *context, size_t offset, const void *bytes, size_t size, Error *err)
{
    (void)offset;
    const OrderedSink *ordered = context;
    return ordered->sink(ordered->context, bytes, size, err);
}

Status tensor_stream(Arena *scratch, const Tensor *tensor, TensorSink *sink, void *context, Error *err)
{
    return run_flow(scratch, (Flow){tensor, drop_offset, &(OrderedSink){sink, context}, .in_order = true}, err);
}

Status tensor_make_resident(Arena *arena, const Tensor *tensor, const Tensor **resident, Error *err)
{
    *resident = tensor;
    if (tensor->data)
        return OK;
    Tensor *copy = arena_copy(arena, tensor, sizeof *tensor);
    size_t size = dtype_size(tensor->dtype);
    if (is_stored(tensor) && (!size || (uintptr_t)tensor->recipe->bytes % size == 0)) {
        copy->data = (void *)tensor->recipe->bytes;
    } else {
        TRY(tensor_allocate(arena, copy, err));
        MappedWindow window = {0};
        if (tensor_count(tensor))
            read_block(tensor, (Block){.rows = 1, .width = tensor_count(tensor), .out = copy->data}, &window);
        window_close(&window);
    }
    *resident = copy;
    return OK;
}
