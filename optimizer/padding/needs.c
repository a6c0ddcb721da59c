/* Carries owners forwards through the graph and its branches, and then each reader's need backwards along their way. */

#include "optimizer/analysis/flow.h"
#include "optimizer/padding/owners.h"

static bool is_opaque(const Value *value, const void *flow)
{
    return is_activation(flow, value) && dtype_is_float(value->type.dtype);
}

Needs *needs_create(Rewrite *rw, Arena *arena, const Scores *scores, const Padding *padding)
{
    Needs *needs = NEW(arena, Needs);
    *needs = (Needs){rw,      arena,  tracer_create(arena, rw->model->dims, &rw->patterns), *scores, *padding, {arena},
                     {arena}, {arena}};
    needs->tracer.is_opaque = is_opaque;
    needs->tracer.context = rw->flow;
    return needs;
}

bool needs_cover(const Needs *needs, const Crossing *block)
{
    return same_padding(&needs->padding, &block->padding) &&
           dim_equal(needs->scores.key_count, block->scores.key_count) &&
           dim_equal(needs->scores.queries.batch, block->scores.queries.batch);
}

void needs_add_block(Needs *needs, const Crossing *block)
{
    for (size_t i = 0; i < COUNT_OF(block->nodes) && block->nodes[i]; i++)
        *table_slot_pointer(&needs->blocks, block->nodes[i]) = (void *)block;
}

static Mark *mark_of(Needs *needs, const Value *value)
{
    void **slot = table_slot_pointer(&needs->marks, value);
    return *slot ? *slot : (*slot = NEW(needs->arena, Mark));
}

void needs_add_packed(Needs *needs, Value *value, int token_axes, bool length_first)
{
    Element element = any_element(value, OWN_LABELS);
    Dim outer = element.index[0], inner = element.index[1];
    if (token_axes == 1) {
        Dim inner_size = length_first ? needs->scores.queries.batch : needs->scores.key_count;
        inner = dim_mod(outer, inner_size);
        outer = dim_div(outer, inner_size);
    }
    owners_add(&mark_of(needs, value)->owners, length_first ? (Owner){inner, outer} : (Owner){outer, inner});
    *table_slot_pointer(&needs->packed, value->producer) = needs;
}

static void note_reader(Needs *needs, const Value *value, const Node *node, Reading why)
{
    Mark *mark = table_get_pointer(&needs->marks, value);
    if (mark && mark->owners.count && !mark->need.node)
        mark->need = (Reader){node, why};
}

static void note_flow(Needs *needs, const Value *from, const Value *to)
{
    Flowing flow = {table_get_pointer(&needs->marks, from), mark_of(needs, to)};
    if (flow.from && flow.from->owners.count)
        VECTOR_PUSH(needs->arena, needs->flows, flow);
}

static void pass_owner(Needs *needs, const Value *from, const Value *to, Owner owner)
{
    if (owners_add(&mark_of(needs, to)->owners, owner))
        note_flow(needs, from, to);
    else
        note_reader(needs, from, to->producer, READS_ACROSS);
}

/* Removed padding comes back as zeros, which the original may never have had to divide by. */
static bool may_choke_on_zeros(const Needs *needs, const Node *node, int input)
{
    bool is_numerator = input == 0 && node_primitive(node) == PRIMITIVE_DIV;
    return needs->packed.count && node->op->is_unbounded && !is_numerator && !table_get_pointer(&needs->packed, node);
}

static void follow_input(Needs *needs, const Node *node, int input, int output)
{
    const Value *from = node->inputs[input], *to = node->outputs[output];
    const Owners *owners = owners_of(needs, from);
    mark_of(needs, to);
    for (int i = 0; i < owners->count; i++) {
        Owner owner = owners->items[i];
        if (!node->op || node_subgraph(node, 0) || to->type.rank == RANK_UNKNOWN) {
            note_reader(needs, from, node, READS_UNKNOWN);
            continue;
        }
        Fate fate = follow_owner(needs, node, input, output, &owner);
        if (fate == FATE_PASSES && may_choke_on_zeros(needs, node, input))
            note_reader(needs, from, node, READS_ZEROS);
        else if (fate == FATE_PASSES)
            pass_owner(needs, from, to, owner);
        else if (fate != FATE_SILENCED)
            note_reader(needs, from, node, fate == FATE_SELECTED ? READS_SELECTED : READS_ACROSS);
    }
}

static void follow_shape(Needs *needs, const Node *node)
{
    const Owners *owners = owners_of(needs, node->inputs[0]);
    for (int i = 0; i < owners->count; i++)
        if (owners->items[i].list && !length_only_shapes(node->outputs[0], owners->items[i].list))
            note_reader(needs, node->inputs[0], node, READS_ACROSS);
}

/* Which query an element of the block's output answers. */
static void locate_query(const Crossing *block, Dim *row, Dim *position)
{
    const Frame *frame = &block->scores.queries;
    Element element = any_element(block->output, OWN_LABELS);
    Dim rest = dim_div(element_offset(&element), dim_of(block->output_by_channel ? 1 : block->value_size));
    if (block->output_by_token)
        rest = dim_div(rest, dim_of(frame->heads));
    *position = dim_mod(rest, frame->length);
    rest = dim_div(rest, frame->length);
    if (block->output_by_channel)
        rest = dim_div(rest, dim_of(block->value_size));
    *row = block->output_by_token ? rest : dim_div(rest, dim_of(frame->heads));
}

static Dim at_query(const Frame *frame, Dim dim, Dim row, Dim position)
{
    if (dim_atom(frame->row))
        dim = dim_substitute(dim, dim_atom(frame->row), row);
    return dim_atom(frame->position) ? dim_substitute(dim, dim_atom(frame->position), position) : dim;
}

static bool is_other_index(const Atom *atom, const void *context)
{
    const Frame *frame = context;
    return atom->kind == ATOM_INDEX && atom != dim_atom(frame->row) && atom != dim_atom(frame->position) &&
           atom->axis != PICKED_LABEL;
}

static Owner owner_in_output(const Crossing *block, Owner owner)
{
    const Frame *frame = &block->scores.queries;
    Dim row, position;
    locate_query(block, &row, &position);
    return (Owner){at_query(frame, owner.row, row, position), at_query(frame, owner.slot, row, position)};
}

/* What is a hidden key's does not count. What is the query's stays with it. */
static void cross_operand(Needs *needs, const Crossing *block, const Element *operand, bool is_for_keys)
{
    const Frame *frame = &block->scores.queries;
    const Owners *owners = owners_of(needs, operand->value);
    for (int i = 0; i < owners->count; i++) {
        Owner owner = owner_at(owners->items[i], OWN_LABELS, operand->index);
        if (is_for_keys && needs_cover(needs, block) && same_owner(owner, (Owner){frame->row, block->scores.key})) {
            if (!block->never_reads_padding)
                note_reader(needs, operand->value, block->nodes[0], READS_WITHOUT_KEY);
            note_flow(needs, operand->value, block->output);
        } else if (owner.list || dim_any_atom(owner.row, is_other_index, frame) ||
                   dim_any_atom(owner.slot, is_other_index, frame)) {
            note_reader(needs, operand->value, block->nodes[0], READS_ACROSS);
        } else {
            pass_owner(needs, operand->value, block->output, owner_in_output(block, owner));
        }
    }
}

static void cross_block(Needs *needs, const Crossing *block)
{
    if (block->may_free_padding && needs_cover(needs, block))
        owners_add(&mark_of(needs, block->output)->owners,
                   owner_in_output(block, (Owner){block->scores.queries.row, own_slot(&block->scores)}));
    cross_operand(needs, block, &block->query, false);
    cross_operand(needs, block, &block->key, true);
    cross_operand(needs, block, &block->value, true);
    for (size_t i = 0; i < block->addends.count; i++)
        cross_operand(needs, block, &block->addends.items[i].at, true);
    if (table_get_pointer(&needs->marks, block->query.value) || table_get_pointer(&needs->marks, block->value.value))
        mark_of(needs, block->output);
}

static void leave_model(Needs *needs, const Value *output, OutputScope *scope)
{
    const Owners *owners = owners_of(needs, output);
    OutputScope found =
        owners->count && needs->padding.is_declared ? scope_of_output(needs, output, owners) : SCOPE_WHOLE;
    /* What the original masks itself, as with minus infinity, stays as it is. */
    if (needs->packed.count && *scope == SCOPE_WHOLE)
        found = SCOPE_WHOLE;
    if (found == SCOPE_WHOLE)
        note_reader(needs, output, output->producer, needs->padding.is_declared ? READS_AS_OUTPUT : READS_UNDECLARED);
    if (found != SCOPE_WHOLE || *scope == SCOPE_UNTRACED)
        *scope = found;
}

static void leave_subgraph(Needs *needs, const Value *result, const Node *owner, Value *outer)
{
    const Owners *owners = owners_of(needs, result);
    if (!owner->op || !node_is(owner, "If") || (outer && outer->type.rank != result->type.rank)) {
        note_reader(needs, result, owner, READS_UNKNOWN);
        return;
    }
    if (!outer)
        return;
    mark_of(needs, outer);
    for (int i = 0; i < owners->count; i++) {
        if (owners->items[i].list)
            note_reader(needs, result, owner, READS_ACROSS);
        else
            pass_owner(needs, result, outer,
                       owner_at(owners->items[i], OWN_LABELS, any_element(outer, OWN_LABELS).index));
    }
}

static void leave_graph(Needs *needs, const Graph *graph)
{
    for (size_t i = 0; i < graph->outputs.count; i++) {
        const Value *output = graph_output(graph, i);
        if (!table_get_pointer(&needs->marks, output))
            continue;
        if (graph->owner)
            leave_subgraph(needs, output, graph->owner, node_output(graph->owner, (int)i));
        else
            leave_model(needs, output, &needs->rw->report->output_scopes[i]);
    }
}

static void follow_nodes(Needs *needs, const Graph *graph, const Node *first);

static void follow_node(Needs *needs, const Node *node)
{
    const Crossing *block = table_get_pointer(&needs->blocks, node);
    if (block) {
        if (node == block->nodes[0])
            cross_block(needs, block);
        return;
    }
    if (node->op && node_has_trait(node, OP_READS_SHAPE)) {
        follow_shape(needs, node);
        return;
    }
    for (int input = 0; input < node->input_count; input++)
        for (int output = 0; table_get_pointer(&needs->marks, node->inputs[input]) && output < node->output_count;
             output++)
            if (node->outputs[output])
                follow_input(needs, node, input, output);
    const Graph *subgraph;
    for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
        follow_nodes(needs, subgraph, subgraph->first);
}

static void follow_nodes(Needs *needs, const Graph *graph, const Node *first)
{
    for (const Node *node = first; node; node = node->next)
        follow_node(needs, node);
    leave_graph(needs, graph);
}

/* Whenever this branch runs, its results have the sizes that the If could only name. */
static void share_sizes_with_owner(const Graph *branch)
{
    for (size_t i = 0; node_is(branch->owner, "If") && i < branch->outputs.count; i++) {
        const Value *result = graph_output(branch, i), *outer = node_output(branch->owner, (int)i);
        for (int axis = 0; outer && outer->type.rank == result->type.rank && axis < outer->type.rank; axis++) {
            const Atom *found = dim_atom(value_dim(outer, axis));
            if (found && found->kind == ATOM_FOUND_SIZE && !dim_mentions(value_dim(result, axis), found))
                dim_bind(found, value_dim(result, axis), EQUALITY_FORCED);
        }
    }
}

void needs_solve(Needs *needs)
{
    Rewrite *rw = needs->rw;
    size_t bindings = dim_binding_count(rw->model->dims);
    if (!rw->report->output_scopes)
        rw->report->output_scopes = NEW_ARRAY(rw->model->arena, OutputScope, rw->model->graph->outputs.count);
    for (const Graph *graph = rw->graph; graph->owner; graph = graph->owner->graph)
        share_sizes_with_owner(graph);
    follow_nodes(needs, rw->graph, rw->graph->first);
    for (const Node *owner = rw->graph->owner; owner; owner = owner->graph->owner)
        follow_nodes(needs, owner->graph, owner->next);
    dim_unbind_to(rw->model->dims, bindings);

    for (size_t i = needs->flows.count; i-- > 0;) {
        const Flowing *flow = &needs->flows.items[i];
        if (!flow->from->need.node)
            flow->from->need = flow->to->need;
    }
}

const Reader *needed_by(const Needs *needs, const Value *value)
{
    const Mark *mark = table_get_pointer(&needs->marks, value);
    return mark && mark->need.node ? &mark->need : NULL;
}

const char *reader_reason(const Reader *reader)
{
    static const char *const reasons[] = {
        [READS_ACROSS] = "it is not proved to keep padded positions out of its result",
        [READS_UNKNOWN] = "it reads padded positions, and what it does with them is not known",
        [READS_SELECTED] = "it selects the results of the hidden tokens, so they are no padding",
        [READS_WITHOUT_KEY] = "a real query may see no key, and then its result comes from the hidden ones",
        [READS_UNDECLARED] = "no mask input marks the hidden tokens as padding, so their own results count",
        [READS_AS_OUTPUT] = "its result is an output that is specified wherever padded positions go into it",
        [READS_ZEROS] = "it might not give a finite result where the padding was removed",
    };
    return reasons[reader->why];
}

const char *reader_advice(const Reader *reader)
{
    OpKind kind = node_kind(reader->node);
    if (reader->why == READS_ACROSS && (kind == KIND_SUM || kind == KIND_CONVOLUTION))
        return "If padding is not meant to count, multiply by the mask before that node.";
    return reader->why == READS_UNDECLARED ? "If they are padding, export the model with a mask as an input." : "";
}
