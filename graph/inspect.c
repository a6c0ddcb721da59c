#include "graph/inspect.h"

static const char *find_fault(const Node *node, const bool *is_placed)
{
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[i];
        if (!input)
            continue;
        if (value_is_removed(input))
            return "reads a node that was removed";
        if (input->producer && input->producer->graph == node->graph && !is_placed[input->producer->id])
            return "comes before a node that it reads";
    }
    for (int i = 0; i < node->output_count; i++) {
        const Value *output = node->outputs[i];
        if (output && (output->producer != node || output->output_index != i))
            return "has an output of another node";
        for (const Use *use = output ? output->uses : NULL; use; use = use->next)
            if (!use->node->graph || node_input(use->node, use->index) != output)
                return "lists a reader that does not read it";
    }
    return NULL;
}

Status graph_check(const Graph *graph, Error *err)
{
    Arena *scratch = arena_create_child(graph->model->arena);
    bool *is_placed = NEW_ARRAY(scratch, bool, graph->model->node_count);
    const Node *node = graph->first;
    const char *fault = NULL;
    for (; node && !(fault = find_fault(node, is_placed)); node = node->next)
        is_placed[node->id] = true;
    if (!node)
        fault = find_fault(node = graph->sink, is_placed);
    arena_destroy(scratch);
    return fault ? fail(err, UNSUPPORTED, "%s node '%.200s' %s", node->op_type, node_label(node), fault) : OK;
}

static const char *name_of(const void *value)
{
    return ((const Value *)value)->name;
}

static void list_output(Arena *scratch, const Value *value, FILE *file)
{
    fprintf(file, "%%%u %s", value->id, dtype_name(value->type.dtype));
    for (int axis = 0; axis < value->type.rank; axis++)
        fprintf(file, "%s%s", axis ? ", " : "[", dim_format(scratch, value_dim(value, axis), name_of));
    fputs(value->type.rank > 0 ? "] " : value->type.rank ? "[?] " : " ", file);
}

static void list_inputs(const Node *node, FILE *file)
{
    for (int i = 0; i < node->input_count; i++) {
        const Value *input = node->inputs[i];
        double number;
        fputs(i ? ", " : "", file);
        if (value_scalar(input, &number))
            fprintf(file, "%g", number);
        else if (input && input->producer)
            fprintf(file, "%%%u", input->id);
        else
            fputs(input ? input->name : "-", file);
    }
}

void graph_list(const Graph *graph, FILE *file)
{
    Arena *scratch = arena_create_child(graph->model->arena);
    FOR_EACH_NODE (node, graph) {
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i])
                list_output(scratch, node->outputs[i], file);
        fprintf(file, "= %s(", node->op_type);
        list_inputs(node, file);
        fprintf(file, ")  # %s\n", node_label(node));
        arena_reset(scratch);
    }
    fputs("outputs: ", file);
    list_inputs(graph->sink, file);
    fputs("\n", file);
    arena_destroy(scratch);
}
