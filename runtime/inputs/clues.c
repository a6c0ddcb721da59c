#include "runtime/inputs/clues.h"

#include "graph/table.h"
#include "ops/attention/attention.h"
#include "runtime/token_places.h"

#include <math.h>
#include <string.h>

/* How far a value has come from the input. */
typedef enum { STAGE_SAME, STAGE_SCALED, STAGE_EXTENDED, STAGE_COUNTED } Stage;

typedef struct {
    const Value *value;
    int64_t stage;
} Visit;

typedef struct {
    const Graph *graph;
    Table seen;
    VECTOR(Visit) pending;
    Clues clues;
} Search;

const Tensor *stored_tensor(const Value *value)
{
    while (value && value->producer && IS_ONE_OF(value->producer, "Cast", "Identity", "DequantizeLinear"))
        value = node_input(value->producer, 0);
    if (!value)
        return NULL;
    return node_is(value->producer, "Constant") ? node_tensor(value->producer, "value") : value->initializer;
}

bool stored_scalar(const Value *value, double *number)
{
    const Tensor *tensor = stored_tensor(value);
    if (!tensor || !dtype_is_number(tensor->dtype) || tensor_count(tensor) != 1)
        return false;
    *number = tensor_double(tensor, 0);
    return true;
}

static void follow(Search *search, const Value *value, Stage stage)
{
    Visit visit = {value, stage};
    void **slot = table_slot(&search->seen, &visit, sizeof visit);
    if (value && !*slot) {
        *slot = search;
        VECTOR_PUSH(search->seen.arena, search->pending, visit);
    }
}

bool use_keeps_values(const Use *use)
{
    const Node *node = use->node;
    if (IS_ONE_OF(node, "Where"))
        return use->index > 0;
    if (IS_ONE_OF(node, "Min", "Max"))
        return true;
    return use->index == 0 && IS_ONE_OF(node, "Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze",
                                        "Unsqueeze", "Expand", "Slice", "Split", "Transpose", "Gather", "Clip");
}

static void note_table(Search *search, const Value *value)
{
    const Tensor *table = stored_tensor(value);
    int64_t *rows = &search->clues.table_rows;
    if (table && table->rank >= 2 && (*rows == 0 || table->dims[0] < *rows))
        *rows = table->dims[0];
}

static void note_embedding(Search *search, const Use *use)
{
    enum { WORDS, SEGMENTS, WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE, POSITIONS = 8 };
    if (use->index == WORDS || use->index == SEGMENTS || use->index == POSITIONS) {
        int table = use->index == WORDS ? WORD_TABLE : use->index == SEGMENTS ? SEGMENT_TABLE : POSITION_TABLE;
        note_table(search, node_input(use->node, table));
    }
}

static void note_attention(Search *search, const Use *use)
{
    enum { GROUP_QUERY_POSITIONS = 9 };
    int past = attention_past_input(use->node), offset = use->index - past;
    bool is_stacked = node_is_microsoft(use->node, "Attention");
    if (past != ABSENT && (offset == 0 || (offset == 1 && !is_stacked)) && node_output(use->node, 1 + offset))
        follow(search, after_eviction(use->node->outputs[1 + offset]), STAGE_EXTENDED);
    search->clues.turns |= node_is_microsoft(use->node, "GroupQueryAttention") && use->index == GROUP_QUERY_POSITIONS;
}

static void note_mark(Marks *marks, const Use *test)
{
    double mark = NAN;
    if (marks->count == MOST_MARKS ||
        !(node_is(test->node, "IsNaN") || stored_scalar(node_input(test->node, !test->index), &mark)))
        return;
    for (int i = 0; i < marks->count; i++)
        if (marks->values[i] == mark)
            return;
    marks->values[marks->count++] = mark;
}

static void note_plain_use(Search *search, const Use *use)
{
    const Node *node = use->node;
    Clues *clues = &search->clues;
    const Tensor *weights = use->index == 0 ? stored_tensor(node_input(node, 1)) : NULL;
    if (IS_ONE_OF(node, "Gather", "GatherBlockQuantized") && use->index == 1)
        note_table(search, node->inputs[0]);
    else if (IS_ONE_OF(node, "EmbedLayerNormalization", "QEmbedLayerNormalization"))
        note_embedding(search, use);
    else if (node_is_attention(node))
        note_attention(search, use);
    else if (node_is(node, "Concat") && use->index == 0)
        follow(search, node_output(node, 0), STAGE_EXTENDED);
    else if (node_is(node, "MatMul") && weights && weights->rank == 2)
        clues->width = weights->dims[0];
    else if (node_is(node, "Conv") && weights)
        clues->convolution = node;
    else if (IS_ONE_OF(node, "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"))
        note_mark(&clues->marks, use);
    clues->turns |= IS_ONE_OF(node, "RotaryEmbedding") && use->index > 0;
    clues->is_summed |= IS_ONE_OF(node, "CumSum", "ReduceSum");
    clues->chooses_branch |= node_is(node, "If");
}

static void note_output(Search *search, const Use *use, Stage stage)
{
    const Graph *graph = use->node->graph;
    if (graph != search->graph && node_is(graph->owner, "If"))
        follow(search, node_output(graph->owner, use->index), stage);
    else if (graph == search->graph && stage == STAGE_EXTENDED && search->clues.present < 0)
        search->clues.present = use->index;
}

static void note_count(Search *search, const Use *use, Stage stage)
{
    const Node *node = use->node;
    search->clues.gives_lengths |= node_purpose(node, use->index) == FOR_LENGTHS && node_input_for(node, FOR_PAST_KEYS);
    if (stage == STAGE_SAME || use_keeps_values(use) || node_has_trait(node, OP_ELEMENTWISE))
        follow(search, node_output(node, 0), STAGE_COUNTED);
}

static void note_use(Search *search, const Use *use, Stage stage)
{
    const Node *node = use->node;
    if (use_is_graph_output(use)) {
        note_output(search, use, stage);
        return;
    }
    if (stage == STAGE_COUNTED || (stage == STAGE_SAME && IS_ONE_OF(node, "ReduceSum")))
        note_count(search, use, stage);
    if (stage == STAGE_COUNTED)
        return;
    /* An offset leaves positions what they are; keys and values may be stacked into one output. */
    bool passes = use_keeps_values(use) || (stage != STAGE_SAME && node_is(node, "Concat")) ||
                  (stage == STAGE_SAME && node_is(node, "Add") && stored_tensor(node_input(node, 1)));
    for (int i = 0; passes && i < node->output_count; i++)
        follow(search, node->outputs[i], stage);
    if (stage == STAGE_SAME)
        note_plain_use(search, use);
    if (stage != STAGE_EXTENDED && IS_ONE_OF(node, "Mul", "Div", "MatMul", "Einsum"))
        follow(search, node_output(node, 0), STAGE_SCALED);
    search->clues.turns |= stage == STAGE_SCALED && IS_ONE_OF(node, "Sin", "Cos");
}

Clues find_clues(Arena *arena, const Graph *graph, const Value *input)
{
    Search search = {graph, {.arena = arena_create_child(arena)}, .clues = {.present = -1}};
    follow(&search, input, STAGE_SAME);
    for (size_t i = 0; i < search.pending.count; i++) {
        Visit visit = search.pending.items[i];
        for (const Use *use = visit.value->uses; use; use = use->next)
            note_use(&search, use, (Stage)visit.stage);
    }
    arena_destroy(search.seen.arena);
    return search.clues;
}
