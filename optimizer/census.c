#include "optimizer/census.h"

#include "optimizer/analysis/flow.h"

#include <stdlib.h>
#include <string.h>

static int compare_operators(const void *a, const void *b)
{
    const OperatorCount *left = a, *right = b;
    int by_domain = strcmp(left->domain, right->domain);
    return by_domain ? by_domain : strcmp(left->op_type, right->op_type);
}

/* `counts` has a table of operators for each domain. */
static void count_operators(Rewrite *rw, Table *counts, const Graph *graph, bool is_after)
{
    FOR_EACH_NODE (node, graph) {
        void **domain = table_slot_text(counts, node->domain);
        if (!*domain)
            *domain = arena_copy(counts->arena, &(Table){counts->arena}, sizeof(Table));
        void **place = table_slot_text(*domain, node->op_type);
        if (!*place) {
            *place = arena_copy(counts->arena, &rw->report->operators.count, sizeof(size_t));
            VECTOR_PUSH(rw->model->arena, rw->report->operators, (OperatorCount){node->domain, node->op_type});
        }
        OperatorCount *count = &rw->report->operators.items[*(size_t *)*place];
        ++*(is_after ? &count->after : &count->before);
        ++*(is_after ? &rw->report->nodes_after : &rw->report->nodes_before);
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            count_operators(rw, counts, subgraph, is_after);
    }
}

static void count_model(Rewrite *rw, bool is_after)
{
    Report *report = rw->report;
    Table counts = {arena_create_child(rw->model->arena)};
    count_operators(rw, &counts, rw->model->graph, is_after);
    for (size_t i = 0; i < rw->model->functions.count; i++)
        count_operators(rw, &counts, rw->model->functions.items[i].body, is_after);
    arena_destroy(counts.arena);

    OperatorCount *items = report->operators.items;
    size_t kept = 0;
    if (items)
        qsort(items, report->operators.count, sizeof *items, compare_operators);
    for (size_t i = 0; items && i < report->operators.count; i++) {
        if (kept && compare_operators(&items[kept - 1], &items[i]) == 0) {
            items[kept - 1].before += items[i].before;
            items[kept - 1].after += items[i].after;
        } else {
            items[kept++] = items[i];
        }
    }
    report->operators.count = kept;
}

void census_before(Rewrite *rw)
{
    rw->report->opset_before = model_opset(rw->model, DOMAIN_ONNX);
    count_model(rw, false);
}

/* Packed rows are the only ones whose number is found at run time. A pooler's rows are no tokens. */
static void count_work(Report *report, const Graph *graph)
{
    FOR_EACH_NODE (node, graph) {
        const Value *input = node_input(node, 0), *weight = node_input_for(node, FOR_WEIGHT);
        if (node_kind(node) == KIND_CONVOLUTION || !input || !weight || !weight->type.constant || input->type.rank < 2)
            continue;
        bool is_packed = input->type.rank == 2 && dim_has_kind(value_dim(input, 0), ATOM_FOUND_SIZE);
        if (input->type.rank == 2 && !is_packed && dim_atom(value_dim(input, 0)))
            continue;
        double work = node_attribute(node, "K") ? (double)node_int(node, "K", 0) * (double)node_int(node, "N", 0)
                                                : (double)tensor_count(weight->type.constant);
        report->work_per_token += work;
        report->packed_work_per_token += is_packed ? work : 0;
    }
}

void census_after(Rewrite *rw)
{
    rw->report->opset_after = model_opset(rw->model, DOMAIN_ONNX);
    count_model(rw, true);
    count_work(rw->report, rw->model->graph);
}

void census_unchanged(Report *report)
{
    report->opset_after = report->opset_before;
    report->nodes_after = report->nodes_before;
    report->assumptions.count = 0;
    for (size_t i = 0; i < report->operators.count; i++)
        report->operators.items[i].after = report->operators.items[i].before;
}
