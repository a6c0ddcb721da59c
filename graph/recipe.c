/* Makes and compares recipes. */

#include "graph/recipe_steps.h"
#include "graph/table.h"

#include <string.h>

/* Reading recurses, and a model chooses how long a chain of steps is. */
enum { MAX_RECIPE_DEPTH = 16 };
/* Enough to tell most tensors apart without reading a large one whole. */
enum { HASHED_BYTES = 4096 };

static uint64_t hash_pair(uint64_t a, uint64_t b)
{
    const uint64_t pair[] = {a, b};
    return hash_bytes(pair, sizeof pair);
}

static Tensor *describe(Arena *arena, DType dtype, int rank, const int64_t *dims)
{
    Tensor *tensor = NEW(arena, Tensor);
    tensor->dtype = dtype;
    tensor->rank = rank;
    for (int i = 0; i < rank; i++)
        tensor->dims[i] = dims[i];
    return tensor;
}

static Tensor *describe_bytes(Arena *arena, Tensor *tensor, const uint8_t *bytes, const Mapping *file)
{
    Recipe recipe = {STEP_MAPPED, .hash = (uintptr_t)bytes, .bytes = bytes, .file = file};
    tensor->recipe = arena_copy(arena, &recipe, sizeof recipe);
    return tensor;
}

Tensor *tensor_mapped(Arena *arena, DType dtype, int rank, const int64_t *dims, const void *bytes)
{
    return describe_bytes(arena, describe(arena, dtype, rank, dims), bytes, NULL);
}

Tensor *tensor_in_file(Arena *arena, DType dtype, int rank, const int64_t *dims, const Mapping *file, size_t offset)
{
    return describe_bytes(arena, describe(arena, dtype, rank, dims), file->bytes + offset, file);
}

static int depth_of(const Tensor *tensor)
{
    return tensor->data ? 0 : tensor->recipe->depth;
}

static const Tensor *shallow(Arena *arena, const Tensor *tensor)
{
    if (depth_of(tensor) < MAX_RECIPE_DEPTH)
        return tensor;
    Tensor *stored = tensor_create(arena, tensor->dtype, tensor->rank, tensor->dims, NULL);
    tensor_read(tensor, 0, tensor_count(tensor), stored->data);
    return stored;
}

static const Tensor *with_recipe(Arena *arena, Tensor *tensor, Recipe recipe)
{
    const Tensor **sources = NEW_ARRAY(arena, const Tensor *, (size_t)recipe.source_count);
    recipe.hash = hash_pair(recipe.hash, recipe.step);
    for (int i = 0; i < recipe.source_count; i++) {
        sources[i] = shallow(arena, recipe.sources[i]);
        recipe.hash = hash_pair(recipe.hash, tensor_hash(sources[i]));
        if (recipe.depth <= depth_of(sources[i]))
            recipe.depth = depth_of(sources[i]) + 1;
    }
    recipe.sources = sources;
    tensor->recipe = arena_copy(arena, &recipe, sizeof recipe);
    return tensor;
}

static Recipe step_along(Step step, const Tensor *result, int axis, const Tensor *const *sources, int source_count)
{
    return (Recipe){step, .sources = sources, .source_count = source_count, .rows = shape_count(axis, result->dims),
                    .columns = shape_count(result->rank - axis, result->dims + axis)};
}

const Tensor *tensor_reshaped(Arena *arena, const Tensor *source, int rank, const int64_t *dims)
{
    Tensor *tensor = describe(arena, source->dtype, rank, dims);
    if (tensor_same_shape(tensor, source))
        return source;
    tensor->data = source->data;
    tensor->recipe = source->recipe;
    /* Elements that we cannot read are kept there. */
    tensor->extras = dtype_bits(source->dtype) ? NULL : source->extras;
    return tensor;
}

const Tensor *tensor_transposed(Arena *arena, const Tensor *source)
{
    const int64_t dims[] = {source->dims[1], source->dims[0]};
    if (dims[0] == 1 || dims[1] == 1)
        return tensor_reshaped(arena, source, 2, dims);
    if (!source->data && source->recipe->step == STEP_TRANSPOSE && source->recipe->rows == source->dims[0])
        return source->recipe->sources[0];
    Tensor *tensor = describe(arena, source->dtype, 2, dims);
    return with_recipe(arena, tensor, step_along(STEP_TRANSPOSE, tensor, 1, &source, 1));
}

const Tensor *tensor_converted(Arena *arena, const Tensor *source, DType dtype)
{
    if (source->dtype == dtype)
        return source;
    Tensor *tensor = describe(arena, dtype, source->rank, source->dims);
    return with_recipe(arena, tensor, (Recipe){STEP_CONVERT, .sources = &source, .source_count = 1});
}

const Tensor *tensor_concatenated(Arena *arena, const Tensor *const *parts, int count, int axis)
{
    if (count == 1)
        return parts[0];
    Tensor *tensor = describe(arena, parts[0]->dtype, parts[0]->rank, parts[0]->dims);
    for (int i = 1; i < count; i++)
        tensor->dims[axis] += parts[i]->dims[axis];
    return with_recipe(arena, tensor, step_along(STEP_CONCATENATE, tensor, axis, parts, count));
}

static bool counts_up(const int64_t *indices, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        if (indices[i] != i)
            return false;
    return true;
}

const Tensor *tensor_gathered(Arena *arena, const Tensor *source, int axis, const int64_t *indices, int64_t count)
{
    if (count == source->dims[axis] && counts_up(indices, count))
        return source;
    Tensor *tensor = describe(arena, source->dtype, source->rank, source->dims);
    tensor->dims[axis] = count;
    Recipe recipe = step_along(STEP_GATHER, tensor, axis, &source, 1);
    recipe.slice = shape_count(source->rank - axis - 1, source->dims + axis + 1);
    recipe.indices = arena_copy(arena, indices, (size_t)count * sizeof *indices);
    recipe.hash = hash_bytes(indices, (size_t)count * sizeof *indices);
    return with_recipe(arena, tensor, recipe);
}

const Tensor *tensor_scattered(Arena *arena, const Tensor *values, const int64_t *places, int rank, const int64_t *dims)
{
    Tensor *tensor = describe(arena, values->dtype, rank, dims);
    Recipe recipe = step_along(STEP_SCATTER, tensor, 0, &values, 1);
    recipe.indices = places;
    return with_recipe(arena, tensor, recipe);
}

static bool same_indices(const Recipe *a, const Recipe *b)
{
    if (a->step != STEP_GATHER)
        return a->indices == b->indices;
    size_t count = a->slice ? (size_t)(a->columns / a->slice) : 0;
    return a->slice == b->slice && (!count || memcmp(a->indices, b->indices, count * sizeof *a->indices) == 0);
}

static bool same_recipe(const Recipe *a, const Recipe *b)
{
    if (a == b)
        return true;
    if (a->hash != b->hash || a->step != b->step || a->bytes != b->bytes || a->source_count != b->source_count ||
        a->rows != b->rows || a->columns != b->columns || !same_indices(a, b))
        return false;
    for (int i = 0; i < a->source_count; i++)
        if (!tensor_same(a->sources[i], b->sources[i]))
            return false;
    return true;
}

bool tensor_same(const Tensor *a, const Tensor *b)
{
    if (a == b)
        return true;
    if (a->dtype != b->dtype || !dtype_bits(a->dtype) || !tensor_same_shape(a, b))
        return false;
    if (a->data && b->data)
        return memcmp(a->data, b->data, tensor_bytes(a)) == 0;
    return !a->data && !b->data && same_recipe(a->recipe, b->recipe);
}

uint64_t tensor_hash(const Tensor *tensor)
{
    uint64_t hash = hash_pair(tensor->dtype, hash_bytes(tensor->dims, (size_t)tensor->rank * sizeof *tensor->dims));
    if (!tensor->data)
        return hash_pair(hash, tensor->recipe->hash);
    size_t size = tensor_bytes(tensor);
    return hash_pair(hash, hash_bytes(tensor->data, size < HASHED_BYTES ? size : HASHED_BYTES));
}
