/* x[..., 2:5] = y arrives as a scatter, often between transposes, which every engine runs element by element. */

#include "optimizer/analysis/term.h"
#include "optimizer/passes.h"

/* Axis i of a value is axis order[i] of `base`. */
typedef struct {
    Value *base;
    int64_t order[MAX_RANK];
} Permuted;

static Permuted before_transposes(Value *value)
{
    int rank = value->type.rank;
    Permuted found = {value};
    for (int axis = 0; axis < rank; axis++)
        found.order[axis] = axis;
    for (const Node *node; (node = value_made_by(found.base, "Transpose")); found.base = node->inputs[0]) {
        size_t count;
        const int64_t *permutation = node_ints(node, "perm", &count);
        for (int axis = 0; axis < rank; axis++)
            found.order[axis] = permutation ? permutation[found.order[axis]] : rank - 1 - found.order[axis];
    }
    return found;
}

typedef VECTOR(Value *) Parts;

/* What an earlier assignment wrote is taken from its source, so that a buffer that is filled in full goes away. */
static void add_stretch(Rewrite *rw, Parts *parts, Value *value, int axis, int64_t start, int64_t end)
{
    const Node *concat = value_made_by(value, "Concat");
    bool is_joined = concat && axis_attribute(concat, 0, value->type.rank) == axis;
    for (int i = 0; is_joined && i < concat->input_count; i++)
        is_joined =
            concat->inputs[i]->type.rank == value->type.rank && dim_is_constant(value_dim(concat->inputs[i], axis));
    if (!is_joined) {
        if (start < end)
            VECTOR_PUSH(rw->scratch, *parts, build_slice(rw->build, value, axis, start, end));
        return;
    }
    for (int64_t i = 0, first = 0, size; i < concat->input_count; i++, first += size) {
        size = value_dim(concat->inputs[i], axis).constant;
        int64_t from = start > first ? start - first : 0, to = end - first < size ? end - first : size;
        if (from < to)
            VECTOR_PUSH(rw->scratch, *parts, build_slice(rw->build, concat->inputs[i], axis, from, to));
    }
}

/* The one axis of which only a stretch is written, at fixed places. -1 for any other assignment. */
static int find_cut_axis(const Value *target, const Assignment *assignment)
{
    int cut = -1, last_update_axis = -1;
    for (int axis = 0; axis < assignment->depth; axis++) {
        const Stretch *stretch = &assignment->stretches[axis];
        Dim size = value_dim(target, axis);
        if (!dim_is(stretch->step, 1) || (stretch->update_axis >= 0 && stretch->update_axis < last_update_axis))
            return -1;
        last_update_axis = stretch->update_axis >= 0 ? stretch->update_axis : last_update_axis;
        if (dim_is(stretch->start, 0) && dim_equal(stretch->count, size))
            continue;
        if (cut >= 0 || !dim_is_constant(stretch->start) || !dim_is_constant(stretch->count) ||
            !dim_is_constant(size) || stretch->start.constant < 0 ||
            stretch->count.constant > size.constant - stretch->start.constant)
            return -1;
        cut = axis;
    }
    return cut;
}

static void respell_assignment(Rewrite *rw, Node *node, const Assignment *assignment, int cut)
{
    Builder *build = rw->build;
    Type written = node->outputs[0]->type;
    int64_t start = assignment->stretches[cut].start.constant, size = written.dims[cut].constant, order[MAX_RANK];
    written.dims[cut] = assignment->stretches[cut].count;
    for (int axis = 0; axis < written.rank; axis++)
        if (!dim_is_buildable(written.dims[axis]))
            return;
    Permuted update = before_transposes(build_reshape(build, node->inputs[2], written.rank, written.dims));
    Permuted target = before_transposes(node->inputs[0]);
    for (int axis = 0; axis < written.rank; axis++)
        order[update.order[axis]] = target.order[axis];
    Value *old = build_transpose(build, target.base, written.rank, order);
    int axis = (int)update.order[cut];
    Parts parts = {0};
    add_stretch(rw, &parts, old, axis, 0, start);
    VECTOR_PUSH(rw->scratch, parts, update.base);
    add_stretch(rw, &parts, old, axis, start + written.dims[cut].constant, size);
    Value *joined = build_concat(build, axis, (int)parts.count, parts.items);
    value_replace(node->outputs[0], build_transpose(build, joined, written.rank, update.order));
}

static void join_transposes(Rewrite *rw, Node *node)
{
    Permuted found = before_transposes(node->outputs[0]);
    value_replace(node->outputs[0], build_transpose(rw->build, found.base, found.base->type.rank, found.order));
}

Status respell_assignments(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        if (rw->build->status != OK || !node->op || !node_output(node, 0) || !node_ranks_are_known(node))
            continue;
        rewrite_at(rw, node);
        if (node_is(node, "Transpose") && value_made_by(node->inputs[0], "Transpose"))
            join_transposes(rw, node);
        if (!node_is(node, "ScatterND"))
            continue;
        Arena *arena = arena_create_child(rw->scratch);
        Tracer tracer = tracer_create(arena, rw->model->dims, &rw->patterns);
        Assignment assignment;
        int cut = read_assignment(&tracer, node, &assignment) ? find_cut_axis(node->inputs[0], &assignment) : -1;
        if (cut >= 0)
            respell_assignment(rw, node, &assignment, cut);
        arena_destroy(arena);
    }
    return OK;
}
