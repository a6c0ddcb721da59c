/* Follows recipes. Steps ask their sources for whole blocks, so that any chain of them works a tile at a time. */

#include "graph/recipe_steps.h"

#include <string.h>
#include <sys/param.h>

enum { TILE_BYTES = 16 << 10 };

/* A block that is a rectangle of its step's matrix. */
typedef struct {
    int64_t row, column, rows, width;
    uint8_t *out;
    size_t pitch;
} Rectangle;

const uint8_t *stored_bytes(const Tensor *tensor, size_t offset, size_t size, MappedWindow *window)
{
    if (tensor->data)
        return (const uint8_t *)tensor->data + offset;
    const Recipe *recipe = tensor->recipe;
    if (window && recipe->file)
        window_move(window, recipe->file, (size_t)(recipe->bytes - recipe->file->bytes) + offset, size);
    return recipe->bytes + offset;
}

/* Converts on the way if the types differ. */
static void read_stored(const Tensor *tensor, DType dtype, Block block, MappedWindow *window)
{
    size_t size = dtype_size(tensor->dtype), run = (size_t)block.width * size;
    for (int64_t row = 0; row < block.rows; row++, block.out += block.pitch) {
        const uint8_t *bytes = stored_bytes(tensor, (size_t)(block.first + row * block.stride) * size, run, window);
        if (dtype == tensor->dtype)
            memcpy(block.out, bytes, run);
        else
            convert_elements(tensor->dtype, bytes, dtype, block.out, block.width);
    }
}

/* The side of a square of elements that fits a tile. */
static int64_t tile_side(size_t element_size)
{
    return element_size <= sizeof(float) ? 64 : 32;
}

static void read_converted(const Tensor *source, DType dtype, Block block, MappedWindow *window)
{
    uint8_t tile[TILE_BYTES];
    size_t size = dtype_size(source->dtype);
    int64_t band = MIN(block.rows, tile_side(size)), span = TILE_BYTES / (int64_t)size / band;
    for (int64_t column = 0; column < block.width; column += span) {
        int64_t width = MIN(span, block.width - column);
        for (int64_t row = 0; row < block.rows; row += band) {
            int64_t first = block.first + row * block.stride + column;
            Block part = {first, block.stride, MIN(band, block.rows - row), width, tile, (size_t)width * size};
            read_block(source, part, window);
            uint8_t *out = block.out + (size_t)row * block.pitch + (size_t)column * dtype_size(dtype);
            for (int64_t i = 0; i < part.rows; i++, out += block.pitch)
                convert_elements(source->dtype, tile + (size_t)i * part.pitch, dtype, out, width);
        }
    }
}

static inline void copy_strided_as(size_t size, const uint8_t *from, size_t from_step, uint8_t *to, size_t to_step,
                                   int64_t count)
{
    for (int64_t i = 0; i < count; i++, from += from_step, to += to_step)
        memcpy(to, from, size);
}

/* The common sizes are spelled out so that each copy compiles to one move. */
static void copy_strided(size_t size, const uint8_t *from, size_t from_step, uint8_t *to, size_t to_step, int64_t count)
{
    if (size == sizeof(uint32_t))
        copy_strided_as(sizeof(uint32_t), from, from_step, to, to_step, count);
    else if (size == sizeof(uint16_t))
        copy_strided_as(sizeof(uint16_t), from, from_step, to, to_step, count);
    else
        copy_strided_as(size, from, from_step, to, to_step, count);
}

static void read_transposed(const Recipe *recipe, size_t size, Rectangle area, MappedWindow *window)
{
    uint8_t tile[TILE_BYTES];
    /* The source's rows under one tile should fit the window, or the next tile would map their pages again. */
    int64_t span = MAX(1, MIN(tile_side(size), MAPPED_WINDOW_BYTES / (recipe->rows * (int64_t)size)));
    int64_t band = TILE_BYTES / (int64_t)size / span;
    for (int64_t column = 0; column < area.width; column += span) {
        int64_t width = MIN(span, area.width - column);
        for (int64_t row = 0; row < area.rows; row += band) {
            int64_t rows = MIN(band, area.rows - row);
            int64_t first = (area.column + column) * recipe->rows + area.row + row;
            Block part = {first, recipe->rows, width, rows, tile, (size_t)rows * size};
            read_block(recipe->sources[0], part, window);
            uint8_t *out = area.out + (size_t)row * area.pitch + (size_t)column * size;
            for (int64_t i = 0; i < rows; i++, out += area.pitch)
                copy_strided(size, tile + (size_t)i * size, part.pitch, out, size, width);
        }
    }
}

/* Reads `width` columns of a source from `column` on, for all the rows of `area`, and takes as many off its left. */
static void take_columns(const Recipe *recipe, const Tensor *source, int64_t column, int64_t width, Rectangle *area,
                         MappedWindow *window)
{
    int64_t columns = tensor_count(source) / recipe->rows;
    read_block(source, (Block){area->row * columns + column, columns, area->rows, width, area->out, area->pitch},
               window);
    area->out += (size_t)width * dtype_size(source->dtype);
    area->column += width;
    area->width -= width;
}

static void read_concatenated(const Recipe *recipe, Rectangle area, MappedWindow *window)
{
    int64_t start = 0;
    for (int i = 0; i < recipe->source_count && area.width; i++) {
        const Tensor *part = recipe->sources[i];
        int64_t end = start + tensor_count(part) / recipe->rows;
        if (area.column < end)
            take_columns(recipe, part, area.column - start, MIN(area.width, end - area.column), &area, window);
        start = end;
    }
}

/* Single columns that lie close together, as in a permutation within heads, are picked from one tile. */
static bool pick_columns(const Recipe *recipe, size_t size, Rectangle *area, MappedWindow *window)
{
    const int64_t *indices = recipe->indices + area->column;
    int64_t room = TILE_BYTES / (int64_t)size / area->rows, low = indices[0], high = indices[0], count = 1;
    for (; count < area->width; count++) {
        int64_t new_low = MIN(low, indices[count]), new_high = MAX(high, indices[count]);
        if (new_high - new_low >= room)
            break;
        low = new_low;
        high = new_high;
    }
    if (count == 1)
        return false;
    uint8_t tile[TILE_BYTES];
    size_t pitch = (size_t)(high - low + 1) * size;
    Rectangle span = {area->row, 0, area->rows, high - low + 1, tile, pitch};
    take_columns(recipe, recipe->sources[0], low, span.width, &span, window);
    for (int64_t i = 0; i < count; i++, area->out += size)
        copy_strided(size, tile + (size_t)(indices[i] - low) * size, pitch, area->out, area->pitch, area->rows);
    area->column += count;
    area->width -= count;
    return true;
}

static void read_gathered(const Recipe *recipe, size_t size, Rectangle area, MappedWindow *window)
{
    enum { BAND_ROWS = 16 };
    for (int64_t row = 0; row < area.rows; row += BAND_ROWS) {
        Rectangle band = area;
        band.row += row;
        band.rows = MIN(BAND_ROWS, area.rows - row);
        band.out += (size_t)row * area.pitch;
        while (band.width) {
            if (recipe->slice == 1 && pick_columns(recipe, size, &band, window))
                continue;
            int64_t inside = band.column % recipe->slice;
            int64_t column = recipe->indices[band.column / recipe->slice] * recipe->slice + inside;
            take_columns(recipe, recipe->sources[0], column, MIN(band.width, recipe->slice - inside), &band, window);
        }
    }
}

/* Its matrix has one row. */
static void read_scattered(const Recipe *recipe, size_t size, Rectangle area, MappedWindow *window)
{
    const int64_t *places = recipe->indices;
    int64_t count = tensor_count(recipe->sources[0]), first = 0;
    for (int64_t end = count; first < end;) {
        int64_t middle = first + (end - first) / 2;
        if (places[middle] < area.column)
            first = middle + 1;
        else
            end = middle;
    }
    memset(area.out, 0, (size_t)area.width * size);
    for (int64_t i = first; i < count && places[i] < area.column + area.width; i++) {
        uint8_t *out = area.out + (size_t)(places[i] - area.column) * size;
        read_block(recipe->sources[0], (Block){.first = i, .rows = 1, .width = 1, .out = out}, window);
    }
}

static void read_rectangle(const Tensor *tensor, Rectangle area, MappedWindow *window)
{
    if (tensor->recipe->step == STEP_TRANSPOSE)
        read_transposed(tensor->recipe, dtype_size(tensor->dtype), area, window);
    else if (tensor->recipe->step == STEP_GATHER)
        read_gathered(tensor->recipe, dtype_size(tensor->dtype), area, window);
    else if (tensor->recipe->step == STEP_SCATTER)
        read_scattered(tensor->recipe, dtype_size(tensor->dtype), area, window);
    else
        read_concatenated(tensor->recipe, area, window);
}

/* A run is at most three rectangles: the end of a row, whole rows, and the start of a row. */
static void read_run(const Tensor *tensor, int64_t first, int64_t count, uint8_t *out, MappedWindow *window)
{
    int64_t columns = tensor->recipe->columns;
    while (count) {
        int64_t column = first % columns, width = MIN(count, columns - column);
        int64_t rows = width == columns ? count / columns : 1;
        size_t pitch = (size_t)width * dtype_size(tensor->dtype);
        read_rectangle(tensor, (Rectangle){first / columns, column, rows, width, out, pitch}, window);
        first += rows * width;
        count -= rows * width;
        out += (size_t)rows * pitch;
    }
}

static void read_moved(const Tensor *tensor, Block block, MappedWindow *window)
{
    int64_t columns = tensor->recipe->columns, column = block.first % columns;
    if (block.stride == columns && column + block.width <= columns) {
        Rectangle area = {block.first / columns, column, block.rows, block.width, block.out, block.pitch};
        read_rectangle(tensor, area, window);
        return;
    }
    for (int64_t row = 0; row < block.rows; row++)
        read_run(tensor, block.first + row * block.stride, block.width, block.out + (size_t)row * block.pitch, window);
}

/* A conversion that is asked for one long run would hand its source scraps of rows, so the run is cut into rows. */
static void read_converted_run(const Tensor *source, DType dtype, Block run, MappedWindow *window)
{
    int64_t columns = source->recipe->columns ? source->recipe->columns : run.width;
    while (run.width) {
        int64_t width = MIN(run.width, columns - run.first % columns);
        int64_t rows = width == columns ? run.width / columns : 1;
        size_t pitch = (size_t)width * dtype_size(dtype);
        read_converted(source, dtype, (Block){run.first, columns, rows, width, run.out, pitch}, window);
        run.first += rows * width;
        run.width -= rows * width;
        run.out += (size_t)rows * pitch;
    }
}

void read_block(const Tensor *tensor, Block block, MappedWindow *window)
{
    if (is_stored(tensor)) {
        read_stored(tensor, tensor->dtype, block, window);
        return;
    }
    const Tensor *source = tensor->recipe->sources[0];
    if (tensor->recipe->step != STEP_CONVERT)
        read_moved(tensor, block, window);
    else if (is_stored(source))
        read_stored(source, tensor->dtype, block, window);
    else if (block.rows == 1)
        read_converted_run(source, tensor->dtype, block, window);
    else
        read_converted(source, tensor->dtype, block, window);
}

void tensor_read(const Tensor *tensor, int64_t first, int64_t count, void *out)
{
    if (count > 0)
        read_block(tensor, (Block){.first = first, .rows = 1, .width = count, .out = out}, NULL);
}
