#include "optimizer/rewrite.h"

#include <string.h>

enum { LONGEST_PREFIX = 100 };

/* TorchScript names a node by its path, "/layer.0/attention/Softmax": new nodes go into the same folder. */
void rewrite_at(Rewrite *rw, Node *node)
{
    const char *label = node_label(node), *slash = strrchr(label, '/');
    size_t length = slash && slash != label ? (size_t)(slash - label) : strlen(label);
    rw->build->before = node;
    rw->build->prefix = length <= LONGEST_PREFIX ? arena_printf(rw->scratch, "%.*s", (int)length, label) : "";
}

Status sort_and_sweep(Rewrite *rw)
{
    TRY(rw->build->status);
    TRY(graph_sort(rw->graph, rw->err));
    graph_sweep(rw->graph);
    return OK;
}

bool decline(Rewrite *rw, BlockReport *block, Pass pass, const Node *node, const char *advice, const char *format, ...)
{
    Arena *arena = rw->model->arena;
    va_list args;
    va_start(args, format);
    Declined declined = {pass, node_label(node), node->op_type, arena_vprintf(arena, format, args), advice};
    va_end(args);
    DeclinedList *list = block ? &block->declined : &rw->report->declined;
    VECTOR_PUSH(arena, *list, declined);
    if (block)
        block->outcomes[pass] = OUTCOME_DECLINED;
    return false;
}

static void say_once(Rewrite *rw, Sentences *sentences, const char *sentence)
{
    for (size_t i = 0; i < sentences->count; i++)
        if (strcmp(sentences->items[i], sentence) == 0)
            return;
    VECTOR_PUSH(rw->model->arena, *sentences, arena_strdup(rw->model->arena, sentence));
}

void report_assumption(Rewrite *rw, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    say_once(rw, &rw->report->assumptions, arena_vprintf(rw->scratch, format, args));
    va_end(args);
}

void report_note(Rewrite *rw, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    say_once(rw, &rw->report->notes, arena_vprintf(rw->scratch, format, args));
    va_end(args);
}

void report_needs_onnxruntime(Rewrite *rw, const char *version)
{
    if (strverscmp(version, rw->report->oldest_onnxruntime) > 0)
        rw->report->oldest_onnxruntime = version;
}
