#include "ops/sizes.h"

#include "ops/attention/heads.h"

int given_index(const Infer *infer, int index)
{
    return infer_input(infer, index) ? index : ABSENT;
}

int wanted_index(const Infer *infer, int index)
{
    return node_output(infer->node, index) ? index : ABSENT;
}

bool is_typed(const Infer *infer, const Type *type)
{
    return type && (type->dtype != DTYPE_UNKNOWN || !infer->pool);
}

Status require_sizes_or_one(const Infer *infer, int index, const char *name, unsigned broadcast, int rank,
                            const Dim *dims)
{
    const Type *type = infer_input(infer, index);
    if (!type)
        return OK;
    bool fits = type->rank == rank;
    for (int axis = 0; fits && axis < rank; axis++) {
        bool is_broadcast = (broadcast >> axis & 1) && !sizes_differ(type->dims[axis], dim_of(1));
        fits = is_broadcast || !sizes_differ(type->dims[axis], dims[axis]);
    }
    if (fits)
        return OK;
    Type wanted = type_unknown();
    set_shape(&wanted, rank, dims);
    return reject(infer, "%s has the shape %s, which does not fit %s", name, describe_shape(infer, type),
                  describe_shape(infer, &wanted));
}

Status require_sizes(const Infer *infer, int index, const char *name, int rank, const Dim *dims)
{
    return require_sizes_or_one(infer, index, name, 0, rank, dims);
}

Status require_elements(const Infer *infer, int index, const char *name, Dim count)
{
    const Type *type = infer_input(infer, index);
    if (!type || !dim_is_constant(count) || !sizes_differ(type_count(type), count))
        return OK;
    return reject(infer, "%s has the shape %s, but needs %" PRId64 " elements", name, describe_shape(infer, type),
                  count.constant);
}

Status require_together(const Infer *infer, int first, int second, const char *names)
{
    if (!infer_input(infer, first) != !infer_input(infer, second))
        return reject(infer, "%s must be given together", names);
    return OK;
}

Status require_count(const Infer *infer, const char *name, int64_t *count)
{
    *count = node_int(infer->node, name, 0);
    if (*count < 1 || *count > INT32_MAX)
        return reject(infer, "the attribute %s must be a positive 32-bit integer, not %" PRId64, name, *count);
    return OK;
}

Status split_evenly(const Infer *infer, const char *name, Dim width, int64_t parts, Dim *part)
{
    if (dim_is(width, 0))
        return reject(infer, "%s is empty", name);
    if (dim_is_constant(width) && (width.constant < 0 || width.constant % parts))
        return reject(infer, "%s is %" PRId64 " wide, which does not split into %" PRId64 " equal parts", name,
                      width.constant, parts);
    *part = dim_div(width, dim_of(parts));
    return OK;
}

void declare_sizes(const Infer *infer, int index, int rank, const Dim *dims)
{
    if (index < infer->node->output_count)
        set_shape(&infer->out[index], rank, dims);
}

Infer infer_again(const Node *node, const Type *const *in, Arena *scratch, Error *err)
{
    Type *out = NEW_ARRAY(scratch, Type, (size_t)node->output_count);
    return (Infer){node, model_opset(node->graph->model, node->domain), in, out, NULL, scratch, err};
}

const Type *const *types_of_inputs(const Node *node, const Tensor *const *in, Arena *arena)
{
    Type *types = NEW_ARRAY(arena, Type, (size_t)node->input_count);
    const Type **pointers = NEW_ARRAY(arena, const Type *, (size_t)node->input_count);
    for (int i = 0; i < node->input_count; i++) {
        if (in[i]) {
            types[i] = type_of_tensor(in[i]);
            pointers[i] = &types[i];
        }
    }
    return pointers;
}
