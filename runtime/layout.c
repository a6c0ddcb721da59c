#include "runtime/layout.h"

#include "runtime/cache.h"
#include "runtime/given_outputs.h"
#include "runtime/last_position.h"
#include "runtime/packed_run.h"
#include "runtime/placement.h"
#include "runtime/real_tokens.h"
#include "runtime/token_places.h"

static Status give(Planner *planner, const Step *step, View view, bool *done)
{
    planner_set(planner, step->node->outputs[0], view_retain(&view));
    *done = true;
    return OK;
}

static Status reshape(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    View view;
    if (!view_reshape(in[0], shapes->rank, shapes->dims, &view)) {
        TRY(planner_make_dense(planner, &planner->values[step->node->inputs[0]->id],
                               moves_on_device(planner, step, in, shapes)));
        view_reshape(in[0], shapes->rank, shapes->dims, &view);
    }
    return give(planner, step, view, done);
}

static Status expand(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    return give(planner, step, view_expanded(in[0], shapes->rank, shapes->dims), done);
}

static Status fill(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    (void)in;
    if (!dtype_is_number(shapes->dtype))
        return OK;
    const Tensor *value = node_tensor(step->node, "value");
    View element = view_dense(shapes->dtype, 0, NULL);
    TRY(memory_allocate(&planner->memory, &element, false, planner->err));
    if (dtype_is_float(shapes->dtype))
        store_double(shapes->dtype, view_data(&element), 0, value ? tensor_double(value, 0) : 0);
    else
        store_integer(shapes->dtype, view_data(&element), 0, value ? tensor_integer(value, 0) : 0);
    planner_set(planner, step->node->outputs[0], view_expanded(&element, shapes->rank, shapes->dims));
    *done = true;
    return OK;
}

static Status measure(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    View result = *shapes;
    TRY(memory_allocate(&planner->memory, &result, false, planner->err));
    Tensor input = view_tensor(in[0]), output = view_tensor(&result);
    planner_set(planner, step->node->outputs[0], result);
    *done = true;
    return op_evaluate(step->node->op, &(Eval){step->node, step->opset, (const Tensor *[]){&input}, &output,
                                               planner->scratch, planner->err});
}

static bool offset_at(const Node *node, int output, const Dim *index, const View *input, int64_t *offset)
{
    Dim source[MAX_RANK];
    if (!node->op->index_map(node, output, index, source))
        return false;
    *offset = input->offset;
    for (int axis = 0; axis < input->rank; axis++)
        *offset += source[axis].constant * input->strides[axis];
    return true;
}

/* A linear index map shows its strides in one step along each axis. */
static bool probe_strides(const Node *node, int output, const View *input, View *view)
{
    view->buffer = input->buffer;
    if (view_count(view) == 0)
        return true;
    Dim index[MAX_RANK] = {0};
    if (!offset_at(node, output, index, input, &view->offset))
        return false;
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->dims[axis] == 1)
            continue;
        index[axis] = dim_of(1);
        if (!offset_at(node, output, index, input, &view->strides[axis]))
            return false;
        view->strides[axis] -= view->offset;
        index[axis] = dim_of(0);
    }
    return true;
}

static Value *with_type(Arena *scratch, const Value *value, Type type)
{
    Value *copy = arena_copy(scratch, value, sizeof *value);
    copy->type = type;
    return copy;
}

/* An index map reads the types of its node's values, so it is asked about a copy that has this run's. */
static bool probe_outputs(Planner *planner, const Node *node, const View *const *in, View *views)
{
    Arena *scratch = planner->scratch;
    Node typed = *node;
    typed.inputs = NEW_ARRAY(scratch, Value *, node->input_count);
    typed.outputs = NEW_ARRAY(scratch, Value *, node->output_count);
    for (int i = 0; i < node->input_count; i++)
        if (in[i])
            typed.inputs[i] =
                with_type(scratch, node->inputs[i], i > 0 ? view_constant_type(in[i], scratch) : view_type(in[i]));
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            typed.outputs[i] = with_type(scratch, node->outputs[i], view_type(&views[i]));
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && !probe_strides(&typed, i, in[0], &views[i]))
            return false;
    return true;
}

static bool runs_backwards(const View *view)
{
    for (int axis = 0; axis < view->rank; axis++)
        if (view->strides[axis] < 0)
            return true;
    return false;
}

static Status restride(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    const Node *node = step->node;
    View *views = arena_copy(planner->scratch, shapes, node->output_count * sizeof *shapes);
    *done = dtype_size(in[0]->dtype) && probe_outputs(planner, node, in, views);
    for (int i = 0; *done && i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        View view = view_retain(&views[i]);
        if (runs_backwards(&view))
            TRY(planner_make_dense(planner, &view, moves_on_device(planner, step, in, &view)));
        planner_set(planner, node->outputs[i], view);
    }
    return OK;
}

static int axis_of(const Node *node, int rank)
{
    int64_t axis = node_int(node, "axis", 0);
    return (int)(axis < 0 ? axis + rank : axis);
}

/* Gather by one index that the host knows. Bad ones are left to the kernel, which reports them. */
static Status pick(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    const View *data = in[0], *indices = in[1];
    if (view_count(indices) != 1 || view_is_on_device(indices) || indices->rank > 1)
        return OK;
    TRY(memory_to_host(&planner->memory, indices->buffer, planner->err));
    int axis = axis_of(step->node, data->rank);
    int64_t index = load_integer(indices->dtype, view_data(indices), 0), size = data->dims[axis];
    if (index < -size || index >= size)
        return OK;
    View slice = view_narrowed(data, axis, index < 0 ? index + size : index, 1), view;
    return view_reshape(&slice, shapes->rank, shapes->dims, &view) ? give(planner, step, view, done) : OK;
}

static Status pad_by_nothing(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    const View *amounts = node_input(step->node, 1) ? in[1] : NULL;
    for (int64_t i = 0; amounts && i < view_count(amounts); i++)
        if (load_integer(amounts->dtype, view_data(amounts), i) != 0)
            return OK;
    return amounts && view_same_shape(in[0], shapes) ? give(planner, step, *in[0], done) : OK;
}

static Status keep_last(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    (void)shapes;
    int axis = in[0]->rank - 2;
    if (planner->run->sequences && is_longer_than_last_tokens(planner->run->sequences, in[0])) {
        View last;
        TRY(take_last_tokens(planner, in[0], &last));
        planner_set(planner, step->node->outputs[0], last);
        *done = true;
        return OK;
    }
    if (planner->run->sequences && planner->run->sequences->count > 1)
        return give(planner, step, *in[0], done);
    bool cuts = axis >= 0 && in[0]->dims[axis] > 1 && (planner->run->last_position_only || is_always_last(step->node));
    return give(planner, step, cuts ? view_narrowed(in[0], axis, in[0]->dims[axis] - 1, 1) : *in[0], done);
}

static Status concatenate(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done)
{
    const Node *node = step->node;
    bool on_device = moves_on_device(planner, step, in, shapes);
    View result = *shapes;
    int axis = axis_of(node, result.rank);
    bool in_place = extend_in_place(planner, in[0], node->outputs[0], &result);
    for (int i = 0; i < node->input_count && !in_place; i++)
        if (view_same_shape(in[i], shapes) && !in[i]->buffer->cache)
            return give(planner, step, *in[i], done);
    if (!in_place)
        TRY(allocate_result(planner, node->outputs[0], NULL, on_device, &result));
    planner_set(planner, node->outputs[0], result);
    *done = true;

    int64_t first = 0;
    for (int i = 0; i < node->input_count; i++) {
        if (view_count(in[i]) == 0)
            continue;
        View part = view_narrowed(&result, axis, first, in[i]->dims[axis]);
        if (i > 0 || !in_place)
            TRY(planner_copy(planner, in[i], &part));
        first += in[i]->dims[axis];
    }
    return OK;
}

Shortcut *find_shortcut(const Node *node)
{
    static const struct {
        const char *op_type;
        Shortcut *shortcut;
    } shortcuts[] = {
        {"Expand", expand},      {"ConstantOfShape", fill}, {"Shape", measure},  {"Size", measure},
        {"Slice", restride},     {"Transpose", restride},   {"Split", restride}, {"Gather", pick},
        {"Concat", concatenate}, {"Pad", pad_by_nothing},
    };
    if (node->op == &op_last_position)
        return keep_last;
    if (find_packing_shortcut(node))
        return find_packing_shortcut(node);
    if (find_place_shortcut(node))
        return find_place_shortcut(node);
    if ((node->op->traits & OP_RESHAPES) && !node_output(node, 1))
        return reshape;
    for (size_t i = 0; i < COUNT_OF(shortcuts); i++)
        if (node_is(node, shortcuts[i].op_type))
            return shortcuts[i].shortcut;
    return NULL;
}
