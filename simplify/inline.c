/* Calls of model-local functions become copies of their bodies. */

#include "graph/table.h"
#include "ops/op.h"
#include "simplify/simplify.h"

#include <string.h>

enum {
    MAX_NESTING = 64,          /* of calls and subgraphs together */
    MAX_COPIED_NODES = 400000, /* a few lines of nested calls can stand for billions */
    PARTS_PER_NODE = 8,        /* so many edges, attributes or constants count as one node more */
};

typedef struct {
    Model *model;
    Arena *scratch;
    Table functions; /* by function_key */
    size_t copied_parts;
    bool kept_a_call;
    Error *err;
} Inliner;

/* One copy of a body in the making. */
typedef struct {
    Inliner *inliner;
    const Node *call;
    const Function *function;
    Table copies; /* from a value of the body to a Copy */
} Expansion;

typedef struct {
    Value *value; /* NULL for an optional input that the caller left out */
} Copy;

static const char *function_key(Arena *arena, const char *domain, const char *name, const char *overload)
{
    return arena_printf(arena, "%zu %zu %s%s%s", strlen(domain), strlen(name), domain, name, overload);
}

static void record_copy(Expansion *expansion, const Value *original, Value *value)
{
    Copy *copy = NEW(expansion->copies.arena, Copy);
    copy->value = value;
    *table_slot_pointer(&expansion->copies, original) = copy;
}

static Value *copy_of(const Expansion *expansion, Value *original)
{
    const Copy *copy = original ? table_get_pointer(&expansion->copies, original) : NULL;
    return copy ? copy->value : original;
}

static Status charge(Inliner *inliner, size_t parts, int depth)
{
    inliner->copied_parts += parts;
    if (depth > MAX_NESTING)
        return fail(inliner->err, BAD_MODEL, "function calls nest more than %d deep; does a function call itself?",
                    MAX_NESTING);
    if (inliner->copied_parts / PARTS_PER_NODE > MAX_COPIED_NODES)
        return fail(inliner->err, BAD_MODEL, "the model's functions expand to more than %d nodes", MAX_COPIED_NODES);
    return OK;
}

static Status copy_nodes(Expansion *expansion, const Graph *source, Graph *target, Node *before, int depth);

static Status copy_graph(Expansion *expansion, const Graph *source, int depth, Graph **copy)
{
    Graph *graph = *copy = graph_create(source->model, source->name);
    graph->extras = source->extras;
    TRY(charge(expansion->inliner, PARTS_PER_NODE * (1 + source->inputs.count + source->outputs.count), depth));
    for (size_t i = 0; i < source->inputs.count; i++)
        record_copy(expansion, source->inputs.items[i].value, graph_add_input(graph, source->inputs.items[i]));
    TRY(copy_nodes(expansion, source, graph, NULL, depth));
    for (size_t i = 0; i < source->outputs.count; i++) {
        Value *output = copy_of(expansion, graph_output(source, i));
        if (!output)
            return fail(expansion->inliner->err, BAD_MODEL, "a subgraph returns an input that the call leaves out");
        graph_add_output(graph, source->outputs.items[i], output);
    }
    return OK;
}

/* The caller's attribute, the function's default for it, or NULL. */
static const Attribute *resolve_reference(const Expansion *expansion, const char *name)
{
    const Attribute *given = node_attribute(expansion->call, name);
    const Attributes *defaults = &expansion->function->defaults;
    for (size_t i = 0; !given && i < defaults->count; i++)
        if (strcmp(defaults->items[i].name, name) == 0)
            given = &defaults->items[i];
    return given;
}

static Status copy_attribute(Expansion *expansion, const Attribute *source, Node *node, int depth)
{
    const Attribute *given = source->reference ? resolve_reference(expansion, source->reference) : source;
    if (!given)
        return OK;
    Attribute attribute = *given;
    attribute.name = source->name;
    if (given->graphs) {
        attribute.graphs = NEW_ARRAY(node->graph->model->arena, Graph *, given->count);
        for (size_t i = 0; i < given->count; i++)
            TRY(copy_graph(expansion, given->graphs[i], depth + 1, &attribute.graphs[i]));
    }
    node_set_attribute(node, attribute);
    return OK;
}

static Status copy_node(Expansion *expansion, const Node *source, Graph *graph, Node *before, int depth)
{
    const size_t parts = (size_t)source->input_count + source->attributes.count + source->metadata.count;
    TRY(charge(expansion->inliner, PARTS_PER_NODE * (size_t)source->output_count + parts + 1, depth));
    Node *node = node_create(graph, before, source->domain, source->op_type, source->name);
    node->overload = source->overload;
    node->extras = source->extras;
    for (size_t i = 0; i < source->metadata.count; i++)
        VECTOR_PUSH(graph->model->arena, node->metadata, source->metadata.items[i]);
    for (int i = 0; i < source->input_count; i++)
        node_set_input(node, i, copy_of(expansion, source->inputs[i]));
    for (size_t i = 0; i < source->attributes.count; i++)
        TRY(copy_attribute(expansion, &source->attributes.items[i], node, depth));
    for (int i = 0; i < source->output_count; i++) {
        if (source->outputs[i])
            record_copy(expansion, source->outputs[i], node_add_output(node, i, source->outputs[i]->name));
        else
            node_adopt_output(node, i, NULL);
    }
    return OK;
}

static Status copy_nodes(Expansion *expansion, const Graph *source, Graph *target, Node *before, int depth)
{
    TRY(charge(expansion->inliner, PARTS_PER_NODE * (1 + source->initializers.count), depth));
    for (size_t i = 0; i < source->initializers.count; i++) {
        Value *original = source->initializers.items[i];
        if (original->is_input)
            graph_set_default(copy_of(expansion, original), original->initializer);
        else
            record_copy(expansion, original, graph_add_constant(target, original->name, original->initializer));
    }
    FOR_EACH_NODE (node, source)
        TRY(copy_node(expansion, node, target, before, depth));
    return OK;
}

static Status connect_outputs(Expansion *expansion, const Node *call)
{
    for (int i = 0; i < call->output_count; i++) {
        Value *output = call->outputs[i];
        if (!output)
            continue;
        Value *result = copy_of(expansion, graph_output(expansion->function->body, (size_t)i));
        if (!result)
            return fail(expansion->inliner->err, BAD_MODEL, "output %d is an input that the call leaves out", i);
        /* A result that the body itself makes takes over the name by which the model knows it. */
        if (result->id > output->id)
            result->name = output->name;
        value_replace(output, result);
    }
    return OK;
}

/* Puts a copy of the body before the call. */
static Status expand_call(Inliner *inliner, Node *call, const Function *function, int depth)
{
    const Graph *body = function->body;
    if ((size_t)call->input_count > body->inputs.count || (size_t)call->output_count > body->outputs.count)
        return fail(inliner->err, BAD_MODEL, "node \"%.200s\" has more inputs or outputs than its function %.200s",
                    node_label(call), function->name);
    for (size_t i = 0; i < function->opsets.count; i++) {
        const Opset *opset = &function->opsets.items[i];
        if (!model_opset(inliner->model, opset->domain))
            model_set_opset(inliner->model, opset->domain, opset->version);
    }
    arena_reset(inliner->scratch);
    Expansion expansion = {inliner, call, function, {.arena = inliner->scratch}};
    TRY(charge(inliner, body->inputs.count + function->opsets.count, depth));
    for (size_t i = 0; i < body->inputs.count; i++)
        record_copy(&expansion, body->inputs.items[i].value, node_input(call, (int)i));
    TRY(copy_nodes(&expansion, body, call->graph, call, depth));
    return connect_outputs(&expansion, call);
}

/* An engine prefers its own kernel to a function of the same name, and so do we. */
static const Function *called_function(Inliner *inliner, const Node *node)
{
    arena_reset(inliner->scratch);
    const char *key = function_key(inliner->scratch, node->domain, node->op_type, node->overload);
    const Function *function = table_get_text(&inliner->functions, key);
    if (function && op_find(node->domain, node->op_type, model_opset(inliner->model, node->domain))) {
        inliner->kept_a_call = true;
        return NULL;
    }
    return function;
}

/* Inlines the calls from `first` up to `end`, and those that they bring in. */
static Status inline_between(Inliner *inliner, Node *first, const Node *end, int depth)
{
    for (Node *node = first, *next; node != end; node = next) {
        next = node->next;
        const Function *function = called_function(inliner, node);
        if (function) {
            const Node *previous = node->previous;
            TRY(expand_call(inliner, node, function, depth + 1));
            TRY(inline_between(inliner, previous ? previous->next : node->graph->first, node, depth + 1));
            node_remove(node);
            continue;
        }
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            TRY(inline_between(inliner, subgraph->first, NULL, depth + 1));
    }
    return OK;
}

Status inline_functions(Model *model, Error *err)
{
    if (!model->functions.count)
        return OK;
    Arena *arena = arena_create_child(model->arena);
    Inliner inliner = {model, arena_create_child(arena), {.arena = arena}, .err = err};
    for (size_t i = 0; i < model->functions.count; i++) {
        Function *function = &model->functions.items[i];
        const char *key = function_key(arena, function->domain, function->name, function->overload);
        *table_slot_text(&inliner.functions, key) = function;
    }
    const Status status = inline_between(&inliner, model->graph->first, NULL, 0);
    if (status == OK && !inliner.kept_a_call)
        model->functions.count = 0;
    arena_destroy(arena);
    return status;
}
