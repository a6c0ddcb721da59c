#include "api/verify/subject.h"

#include "api/verify/run.h"
#include "graph/table.h"
#include "simplify/simplify.h"

#include <math.h>
#include <string.h>

static void forget_shapes(Graph *graph)
{
    dim_unbind_to(graph->model->dims, 0);
    for (size_t i = 0; i < graph->inputs.count; i++)
        graph->inputs.items[i].value->type.rank = RANK_UNKNOWN;
    FOR_EACH_NODE (node, graph)
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                node->outputs[i]->type.rank = RANK_UNKNOWN;
}

static bool understands_attention(const Report *report)
{
    for (size_t i = 0; i < report->blocks.count; i++) {
        const BlockReport *block = report->blocks.items[i];
        bool came_fused = block->after.items == block->before.items;
        if (*block->became && !came_fused)
            return true;
    }
    return report->mask_inputs.count > 0;
}

static void adopt_mask(InputRole *input, bool one_is_real)
{
    bool is_added = dtype_is_float(input->port->dtype) && find_mask_sense(input->port->value) != SENSE_ONE_HIDES;
    input->role = ROLE_MASK;
    input->sense = one_is_real ? SENSE_ZERO_HIDES : is_added ? SENSE_ADDED : SENSE_ONE_HIDES;
}

Subject subject_study(Model *model, const Report *report)
{
    Arena *arena = model->arena;
    Error ignored; /* a session reports what is wrong with the model */
    bool is_inlined = inline_functions(model, &ignored) == OK;
    Subject subject = {model->graph, roles_find(arena, model->graph)};
    if (!is_inlined || simplify_graph(model->graph, &ignored) != OK)
        forget_shapes(model->graph);
    roles_learn_sizes(arena, &subject.roles);
    InputRole *inputs = arena_copy(arena, subject.roles.inputs, subject.roles.count * sizeof *inputs);
    subject.roles.inputs = inputs;

    for (size_t i = 0; i < report->mask_inputs.count; i++) {
        int64_t index = graph_find_input(model->graph, report->mask_inputs.items[i].name);
        if (index < 0 || inputs[index].port->rank == 0)
            continue;
        adopt_mask(&inputs[index], report->mask_inputs.items[i].one_is_real);
        VECTOR_PUSH(arena, subject.masks, &inputs[index]);
    }
    bool goes_by_roles = !understands_attention(report);
    for (size_t i = 0; goes_by_roles && i < subject.roles.count; i++)
        if (inputs[i].role == ROLE_MASK)
            VECTOR_PUSH(arena, subject.masks, &inputs[i]);
    return subject;
}

static bool look_up_size(const Atom *atom, const void *sizes, int64_t *value)
{
    const int64_t *size = table_get_pointer(sizes, atom);
    if (size)
        *value = *size;
    return size;
}

/* Each symbol that has no size yet takes the one that this input has on its axis. */
static void bind_symbols(Table *sizes, const Value *input, const int64_t *dims)
{
    for (int axis = 0; axis < input->type.rank; axis++) {
        const Atom *atom = dim_atom(value_dim(input, axis));
        void **size = atom && atom->kind == ATOM_INPUT_SIZE ? table_slot_pointer(sizes, atom) : NULL;
        if (size && !*size)
            *size = arena_copy(sizes->arena, &dims[axis], sizeof *dims);
    }
}

/* The axes of plain data are a guess, so it gives way where it shares a size. */
static bool is_sure_of_axes(const InputRole *input)
{
    return input->role != ROLE_DATA;
}

Roles subject_fit_sizes(const Subject *subject, const Batch *batch, Arena *arena)
{
    Roles roles = subject->roles;
    InputRole *inputs = arena_copy(arena, roles.inputs, roles.count * sizeof *inputs), *end = inputs + roles.count;
    Table sizes = {.arena = arena};
    for (InputRole *input = inputs; input < end; input++) {
        Tensor shape = made_up_shape(input, batch);
        memcpy(input->sizes, shape.dims, sizeof input->sizes);
        if (input->patch)
            bind_symbols(&sizes, input->port->value, input->sizes);
    }
    for (const InputRole *input = inputs; input < end; input++)
        if (is_sure_of_axes(input))
            bind_symbols(&sizes, input->port->value, input->sizes);
    for (const InputRole *input = inputs; input < end; input++)
        bind_symbols(&sizes, input->port->value, input->sizes);
    for (InputRole *input = inputs; input < end; input++) {
        int64_t size;
        for (int axis = 0; axis < input->port->value->type.rank; axis++)
            if (dim_evaluate(value_dim(input->port->value, axis), look_up_size, &sizes, &size) && size >= 0)
                input->sizes[axis] = size;
    }
    roles.inputs = inputs;
    return roles;
}

static double largest_value_in(const Graph *graph, const Table *sizes)
{
    double largest = 0;
    FOR_EACH_NODE (node, graph) {
        const Value *value = node_output(node, 0);
        double count = 1;
        bool varies = false;
        for (int axis = 0; value && axis < value->type.rank; axis++) {
            int64_t size;
            varies |= !dim_is_constant(value_dim(value, axis));
            count *= dim_evaluate(value_dim(value, axis), look_up_size, sizes, &size) ? (double)size : 1;
        }
        largest = fmax(largest, varies ? count : 0);
        for (size_t i = 0; node_subgraph(node, i); i++)
            largest = fmax(largest, largest_value_in(node_subgraph(node, i), sizes));
    }
    return largest;
}

double subject_largest_value(const Subject *subject, const Roles *fitted, Arena *arena)
{
    Table sizes = {.arena = arena};
    for (const InputRole *input = fitted->inputs; input < fitted->inputs + fitted->count; input++)
        bind_symbols(&sizes, input->port->value, input->sizes);
    return largest_value_in(subject->graph, &sizes);
}
