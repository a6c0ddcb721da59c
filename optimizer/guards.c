#include "optimizer/guards.h"

#include "optimizer/analysis/flow.h"

typedef VECTOR(Value *) Values;

struct Guards {
    size_t first_binding, first_own_binding; /* inference made those in between, from broadcasts */
    /*
     * Until they are tied in, the zeros wait as inputs of the graph's sink, where sweeping spares them. A late one
     * reads an activation, so only an output surely comes after it.
     */
    VECTOR(bool) is_late;
    Table caches;
};

Guards *guards_create(Rewrite *rw)
{
    Guards *guards = NEW(rw->scratch, Guards);
    guards->first_binding = dim_binding_count(rw->model->dims);
    guards->caches.arena = rw->scratch;
    return guards;
}

static void add_guard(Rewrite *rw, const char *rule, GuardScope scope, Value *broken, const char *sentence, bool late)
{
    Builder *build = rw->build;
    Arena *arena = rw->model->arena;
    Value *violations = build_reduce(build, "ReduceSum", build_cast(build, broken, DTYPE_INT64), REDUCE_ALL, false);
    Value *shape = BUILD(build, "Add", violations, build_ints(build, INTS(1)));
    Value *zero = build_constant(build, tensor_create(arena, DTYPE_INT32, INTS(1), NULL));
    Node *node = build_begin(build, DOMAIN_ONNX, "Reshape", VALUES(zero, shape));
    node->name = arena_printf(arena, "onnx_fuse_requires_%s", rule);
    property_set(arena, &node->metadata, "onnx_fuse.rule", arena_strdup(arena, sentence));
    if (scope == GUARD_ONNXRUNTIME_ONLY)
        property_set(arena, &node->metadata, "onnx_fuse.only_for", "onnxruntime");
    Value *result = build_end(build, node, 1);
    result->type = (Type){DTYPE_INT32, 1, {dim_of(1)}};
    node_set_input(rw->graph->sink, rw->graph->sink->input_count, result);
    VECTOR_PUSH(rw->scratch, rw->guards->is_late, late);
    report_assumption(rw, "%s %s", sentence,
                      scope == GUARD_ONNXRUNTIME_ONLY ? "Otherwise ONNX Runtime stops; onnx-run needs no such rule."
                                                      : "Otherwise the run stops.");
}

void guard(Rewrite *rw, const char *rule, GuardScope scope, Value *broken, const char *sentence)
{
    add_guard(rw, rule, scope, broken, sentence, is_activation(rw->flow, broken));
}

void guards_note_cache(Rewrite *rw, const Value *past)
{
    *table_slot_pointer(&rw->guards->caches, past) = rw;
}

static const char *name_of_value(const void *value)
{
    return ((const Value *)value)->name;
}

static bool is_cache_size(const Rewrite *rw, const Atom *atom)
{
    return atom && atom->kind == ATOM_INPUT_SIZE && table_get_pointer(&rw->guards->caches, atom->origin);
}

/* min(a, b) = b says nothing new once a = b is checked. */
static bool follows_from_others(const Binding *binding)
{
    const Atom *atom = binding->atom;
    return atom->kind == ATOM_MIN &&
           dim_equal(dim_min(dim_resolve(atom->left), dim_resolve(atom->right)), dim_resolve(binding->value)) &&
           dim_equal(dim_resolve(atom->left), dim_resolve(atom->right));
}

static bool needs_check(const Rewrite *rw, size_t index)
{
    const Binding *binding = dim_binding(rw->model->dims, index);
    if (binding->why != EQUALITY_ASSUMED || follows_from_others(binding) || dim_has_kind(binding->value, ATOM_NUMBER) ||
        dim_has_kind(dim_of_atom(binding->atom), ATOM_NUMBER))
        return false;
    return index >= rw->guards->first_own_binding || !is_cache_size(rw, binding->atom) ||
           !is_cache_size(rw, dim_atom(dim_resolve(binding->value)));
}

/* True if only GroupQueryAttention reads the cache, so that nothing takes its length for the past's. */
static bool may_have_spare_room(const Value *past)
{
    for (const Use *use = past->uses; use; use = use->next)
        if (!node_is_microsoft(use->node, "GroupQueryAttention"))
            return false;
    return true;
}

/* The cache length in `total = past + new`, if that cache may be longer than the past. */
static const Atom *roomy_cache_in(const Rewrite *rw, const Binding *binding)
{
    const Polynomial *sum = binding->value.symbolic;
    if (rw->options->target != TARGET_ORT_CUDA || binding->atom->kind != ATOM_INPUT_SIZE ||
        is_cache_size(rw, binding->atom))
        return NULL;
    for (int i = 0; sum && i < sum->count; i++) {
        const Atom *atom = sum->terms[i].atoms[0];
        Dim fresh = dim_sub(binding->value, dim_of_atom(atom));
        if (is_cache_size(rw, atom) && atom->axis == 2 && may_have_spare_room(atom->origin) &&
            !dim_mentions(fresh, atom) && dim_at_least(fresh, dim_of(0)))
            return atom;
    }
    return NULL;
}

/*
 * ONNX Runtime appends in place if past and present are one buffer with room for the total. The original fails on
 * such a cache, unless its mask has a length of 1 and is broadcast, so letting it pass changes no answer.
 */
static Dim expected_size(const Binding *binding, const Atom *room)
{
    if (!room)
        return binding->value;
    Dim total = dim_of_atom(binding->atom), capacity = dim_of_atom(room), fresh = dim_sub(binding->value, capacity);
    Dim within_room = dim_max(total, dim_max(fresh, dim_of(2)));
    Dim overshoots = dim_min(dim_max(dim_sub(total, capacity), dim_of(0)), dim_of(1));
    return dim_add(within_room, dim_mul(overshoots, dim_sub(binding->value, within_room)));
}

static bool is_size_of_removed(const Atom *atom, const void *unused)
{
    (void)unused;
    return atom->kind == ATOM_FOUND_SIZE && value_is_removed(atom->origin);
}

static bool is_size_of_activation(const Atom *atom, const void *flow)
{
    return atom->kind == ATOM_FOUND_SIZE && is_activation(flow, atom->origin);
}

static const char *describe(Arena *arena, const Binding *binding)
{
    const Atom *atom = binding->atom;
    Dim value = binding->value, rest = {0, value.symbolic};
    if (atom->kind != ATOM_MAX || !dim_equal(dim_add(atom->left, atom->right), value) || !value.symbolic)
        return arena_printf(arena, "%s = %s", dim_format(arena, dim_of_atom(atom), name_of_value),
                            dim_format(arena, value, name_of_value));
    bool is_limit = value.constant > 0;
    return arena_printf(
        arena, "%s %s %s", dim_format(arena, is_limit ? dim_negate(rest) : rest, name_of_value),
        is_limit ? "<=" : ">=", dim_format(arena, dim_of(is_limit ? value.constant : -value.constant), name_of_value));
}

/* Checks the bindings from `first` on: those of found sizes, or the others. */
static void guard_sizes(Rewrite *rw, size_t first, bool of_found_sizes)
{
    bool late = false;
    enum { MOST_NAMED = 4 };
    Builder *build = rw->build;
    Values actual = {0}, expected = {0};
    VECTOR(Dim) sides = {0};
    const char *named = "";
    for (size_t i = first; i < dim_binding_count(rw->model->dims); i++) {
        Binding binding = *dim_binding(rw->model->dims, i);
        Dim size = dim_of_atom(binding.atom);
        Dim both = dim_sub(size, binding.value);
        /* A value that is gone was merged into its twin, which has a binding of its own. */
        if (dim_has_kind(both, ATOM_FOUND_SIZE) != of_found_sizes || !needs_check(rw, i) ||
            dim_any_atom(both, is_size_of_removed, NULL))
            continue;
        late |= dim_any_atom(both, is_size_of_activation, rw->flow);
        if (sides.count / 2 < MOST_NAMED)
            named =
                arena_printf(rw->scratch, "%s%s%s", named, sides.count ? ", " : "", describe(rw->scratch, &binding));
        const Atom *room = roomy_cache_in(rw, &binding);
        if (room)
            report_note(rw, "Past and present may be bound to one buffer that is longer than the past.");
        VECTOR_PUSH(rw->scratch, sides, size);
        VECTOR_PUSH(rw->scratch, sides, expected_size(&binding, room));
    }
    /* Only now, since these nodes read the caches' shapes. */
    for (size_t i = 0; i < sides.count; i += 2) {
        VECTOR_PUSH(rw->scratch, actual, build_size_as_written(build, sides.items[i]));
        VECTOR_PUSH(rw->scratch, expected, build_size_as_written(build, sides.items[i + 1]));
    }
    if (!actual.count)
        return;
    Value *left = build_concat(build, 0, (int)actual.count, actual.items);
    Value *right = build_concat(build, 0, (int)expected.count, expected.items);
    const char *sentence = arena_printf(rw->scratch, "Sizes agree: %s%s.", named,
                                        actual.count > MOST_NAMED ? ", and more like these" : "");
    add_guard(rw, "matching_sizes", GUARD_EVERYWHERE, BUILD(build, "Not", BUILD(build, "Equal", left, right)), sentence,
              late);
}

/* Found sizes are checked at once, while the values that have them are still there. */
void guards_note_inferred(Rewrite *rw)
{
    rw->guards->first_own_binding = dim_binding_count(rw->model->dims);
    rw->build->prefix = "guards";
    guard_sizes(rw, rw->guards->first_binding, true);
}

static void tie_to_shape(Rewrite *rw, Node *reader, int input, Value *zero)
{
    Builder *build = rw->build;
    Value *value = reader->inputs[input];
    /* Broadcasting to [1] leaves a shape that later tools can still infer, but would give a scalar an axis. */
    bool has_axis = value->type.rank > 0;
    Value *shape = has_axis ? build_ints(build, INTS(1)) : BUILD(build, "Shape", value);
    shape = BUILD(build, "Add", shape, build_cast(build, zero, DTYPE_INT64));
    Value *tied = BUILD(build, has_axis ? "Expand" : "Reshape", value, shape);
    tied->type = value->type;
    tied->type.constant = NULL;
    tied->type.elements = NULL;
    node_set_input(reader, input, tied);
}

static int first_tensor_output(const Graph *graph)
{
    for (size_t i = 0; i < graph->outputs.count; i++)
        if (dtype_is_number(graph_output(graph, i)->type.dtype) || dtype_is_number(graph->outputs.items[i].dtype))
            return (int)i;
    return -1;
}

static void tie_to_attention(Rewrite *rw, Node *attention, Value *zero)
{
    Value *counts = node_input_for(attention, FOR_LENGTHS);
    if (!counts || counts->type.rank < 1) {
        tie_to_shape(rw, attention, 0, zero);
        return;
    }
    Value *tied = BUILD(rw->build, "Add", counts, zero);
    for (Use *use = counts->uses, *next; use; use = next) {
        next = use->next;
        if (use->node->graph == rw->graph && node_purpose(use->node, use->index) == FOR_LENGTHS)
            node_set_input(use->node, use->index, tied);
    }
}

Status guards_finish(Rewrite *rw)
{
    Builder *build = rw->build;
    Graph *graph = rw->graph;
    build->before = NULL;
    build->prefix = "guards";
    guard_sizes(rw, rw->guards->first_binding, false);
    guard_sizes(rw, rw->guards->first_own_binding, true);

    Node *attention = graph->first;
    while (attention && node_kind(attention) != KIND_ATTENTION)
        attention = attention->next;
    Value *sums[2] = {NULL, NULL};
    for (size_t i = 0; i < rw->guards->is_late.count; i++) {
        Value *zero = graph->sink->inputs[graph->outputs.count + i],
              **sum = &sums[rw->guards->is_late.items[i] || !attention];
        /* Other tools cannot infer a guard's shape, but do know that of one element of it. */
        zero = BUILD(build, "Gather", zero, build_ints(build, INTS(0)));
        *sum = *sum ? BUILD(build, "Add", *sum, zero) : zero;
    }
    node_truncate_inputs(graph->sink, (int)graph->outputs.count);
    if (sums[0])
        tie_to_attention(rw, attention, sums[0]);
    if (sums[1] && first_tensor_output(graph) >= 0)
        tie_to_shape(rw, graph->sink, first_tensor_output(graph), sums[1]);
    return OK;
}
