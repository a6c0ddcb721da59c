/* Formulas for constants. Exporters store a causal mask or a range as a buffer as often as they compute it. */

#include "graph/recipe.h"
#include "optimizer/analysis/term.h"

#include <math.h>

enum { MAX_BANDS = 3, CHUNK = 256 };

typedef enum { PATTERN_NONE, PATTERN_AFFINE, PATTERN_BANDED } PatternKind;

typedef struct {
    PatternKind kind;
    int64_t first, steps[MAX_RANK]; /* affine: first + the sum of step * index */
    int band_count;                 /* banded: values[i] from the diagonal column - row = starts[i] on */
    int64_t starts[MAX_BANDS];
    double values[MAX_BANDS];
    bool repeats[MAX_RANK];
} Pattern;

static int64_t last_size(const Tensor *tensor, int from_the_end)
{
    return tensor->rank >= from_the_end ? tensor->dims[tensor->rank - from_the_end] : 1;
}

static double expected_at(const Pattern *pattern, const Tensor *tensor, int64_t offset)
{
    if (pattern->kind == PATTERN_BANDED) {
        int64_t columns = last_size(tensor, 1), diagonal = offset % columns - offset / columns % last_size(tensor, 2);
        int band = pattern->band_count - 1;
        while (band && diagonal < pattern->starts[band])
            band--;
        return pattern->values[band];
    }
    double value = (double)pattern->first;
    for (int i = tensor->rank - 1; i >= 0; offset /= tensor->dims[i--])
        value += (double)pattern->steps[i] * (double)(offset % tensor->dims[i]);
    return value;
}

static bool fits_everywhere(const Pattern *pattern, const Tensor *tensor)
{
    double chunk[CHUNK];
    for (int64_t first = 0, count = tensor_count(tensor); first < count; first += CHUNK) {
        int64_t length = count - first < CHUNK ? count - first : CHUNK;
        tensor_read(tensor, first, length, chunk);
        for (int64_t i = 0; i < length; i++)
            if (load_double(tensor->dtype, chunk, i) != expected_at(pattern, tensor, first + i))
                return false;
    }
    return true;
}

/* Reads the diagonals off the first column and the first row. */
static bool guess_bands(const Tensor *tensor, Pattern *pattern)
{
    int64_t rows = last_size(tensor, 2), columns = last_size(tensor, 1);
    *pattern = (Pattern){PATTERN_BANDED};
    for (int64_t diagonal = 1 - rows; diagonal < columns; diagonal++) {
        double value = tensor_double(tensor, diagonal < 0 ? -diagonal * columns : diagonal);
        if (pattern->band_count && value == pattern->values[pattern->band_count - 1])
            continue;
        if (pattern->band_count == MAX_BANDS)
            return false;
        pattern->starts[pattern->band_count] = diagonal;
        pattern->values[pattern->band_count++] = value;
    }
    return true;
}

static bool guess_affine(const Tensor *tensor, Pattern *pattern)
{
    const double largest_index = 0x1p31;
    double first = tensor_double(tensor, 0);
    if (!(fabs(first) < largest_index) || tensor->dtype == DTYPE_BOOL)
        return false;
    *pattern = (Pattern){PATTERN_AFFINE, (int64_t)first};
    int64_t stride = 1;
    for (int i = tensor->rank - 1; i >= 0; stride *= tensor->dims[i--]) {
        double step = tensor->dims[i] > 1 ? tensor_double(tensor, stride) - first : 0;
        if (!(fabs(step) < largest_index))
            return false;
        pattern->steps[i] = (int64_t)step;
    }
    return true;
}

static Pattern find_pattern(const Tensor *tensor)
{
    Pattern pattern;
    if (!dtype_is_number(tensor->dtype) || !tensor_count(tensor))
        return (Pattern){PATTERN_NONE};
    bool banded = guess_bands(tensor, &pattern) && fits_everywhere(&pattern, tensor);
    /* Two or three elements are trivially banded, but as indices they are better read as counting. */
    if (banded && (pattern.band_count == 1 || !dtype_is_integer(tensor->dtype)))
        return pattern;
    Pattern affine;
    if (guess_affine(tensor, &affine) && fits_everywhere(&affine, tensor))
        return affine;
    return banded ? pattern : (Pattern){PATTERN_NONE};
}

static const Term *term_of_pattern(Tracer *tracer, const Pattern *pattern, const Element *element)
{
    const Type *type = &element->value->type;
    if (pattern->kind == PATTERN_AFFINE) {
        Dim value = dim_of(pattern->first);
        for (int i = 0; i < type->rank; i++)
            value = dim_add(value, dim_mul(dim_of(pattern->steps[i]), element->index[i]));
        return term_integer(tracer, type->dtype, value);
    }
    Dim diagonal = dim_sub(element->index[type->rank - 1], type->rank > 1 ? element->index[type->rank - 2] : dim_of(0));
    const Term *term = term_number(tracer, type->dtype, pattern->values[0]);
    for (int i = 1; i < pattern->band_count; i++)
        term = term_select(tracer, term_nonnegative(tracer, dim_sub(diagonal, dim_of(pattern->starts[i]))),
                           term_number(tracer, type->dtype, pattern->values[i]), term);
    return term;
}

static bool repeats_along(const Tensor *tensor, int axis)
{
    int64_t stride = shape_count(tensor->rank - axis - 1, tensor->dims + axis + 1);
    for (int64_t offset = stride; offset < tensor_count(tensor); offset++)
        if (offset / stride % tensor->dims[axis] &&
            tensor_double(tensor, offset) != tensor_double(tensor, offset - stride))
            return false;
    return true;
}

static const Pattern *pattern_of(Tracer *tracer, const Tensor *tensor)
{
    void **known = table_slot_pointer(tracer->patterns, tensor);
    if (!*known) {
        Pattern pattern = find_pattern(tensor);
        for (int axis = 0; axis < tensor->rank && pattern.kind == PATTERN_NONE && dtype_is_number(tensor->dtype);
             axis++)
            pattern.repeats[axis] = tensor->dims[axis] > 1 && tensor_count(tensor) && repeats_along(tensor, axis);
        *known = arena_copy(tracer->patterns->arena, &pattern, sizeof pattern);
    }
    return *known;
}

void ignore_repeats(Tracer *tracer, Element *element)
{
    const Tensor *tensor = element->value->type.constant;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (!dim_is_constant(element->index[axis]) && pattern_of(tracer, tensor)->repeats[axis])
            element->index[axis] = dim_of(0);
}

/* A grid of coordinates, as GatherND takes, counts up once the coordinate on its last axis is chosen. */
static const Tensor *coordinate_of(Tracer *tracer, const Tensor *grid, Dim coordinate)
{
    if (!dtype_is_integer(grid->dtype) || !dim_is_constant(coordinate) ||
        !dim_within(coordinate, dim_of(last_size(grid, 1))))
        return grid;
    const int64_t key[] = {(int64_t)(intptr_t)grid, coordinate.constant};
    void **known = table_slot(tracer->patterns, key, sizeof key);
    if (!*known)
        *known = (void *)tensor_gathered(tracer->patterns->arena, grid, grid->rank - 1, &coordinate.constant, 1);
    return *known;
}

const Term *term_of_constant(Tracer *tracer, const Element *element)
{
    const Tensor *tensor = element->value->type.constant;
    Dim offset = tensor_count(tensor) == 1 ? dim_of(0) : element_offset(element);
    if (dim_is_constant(offset) && dim_within(offset, dim_of(tensor_count(tensor))) && dtype_is_number(tensor->dtype))
        return term_number(tracer, tensor->dtype, tensor_double(tensor, offset.constant));
    if (!tensor->rank)
        return NULL;
    Element at = *element;
    const Pattern *pattern = pattern_of(tracer, tensor);
    if (pattern->kind == PATTERN_NONE) {
        const Tensor *coordinate = coordinate_of(tracer, tensor, at.index[tensor->rank - 1]);
        pattern = pattern_of(tracer, coordinate);
        at.index[tensor->rank - 1] = dim_of(0);
    }
    return pattern->kind == PATTERN_NONE ? NULL : term_of_pattern(tracer, pattern, &at);
}
