/* Turns the optimizer's report into a document. It holds no path and no time, since the fused model carries it. */

#include "api/options.h"
#include "api/report/document.h"
#include "api/report/text.h"
#include "graph/table.h"
#include "onnxfuse.h"

typedef struct {
    Arena *arena;
    json_t *drawings;
    Table drawing_numbers; /* from a drawing's JSON to its index */
} Builder;

static json_t *text_or_null(Arena *arena, const char *text)
{
    return text && *text ? json_text(arena, text) : json_null();
}

static json_t *size_or_null(int64_t size)
{
    return size > 0 ? json_integer(size) : json_null();
}

static json_t *build_options(const FuseOptions *options)
{
    json_t *skip = json_array();
    for (Pass pass = 0; pass < PASS_COUNT; pass++)
        if (options->skip[pass])
            skip = json_appended(skip, json_string(pass_name(pass)));
    return json_pack("{s:s, s:s?, s:I, s:o}", "target", target_name(options->target), "dtype",
                     precision_name(options->dtype), "max_positions", (json_int_t)options->max_positions, "skip", skip);
}

static json_t *build_summary(Arena *arena, const Report *report)
{
    json_int_t fused = 0;
    for (size_t i = 0; i < report->blocks.count; i++)
        fused += *report->blocks.items[i]->became != '\0';
    // clang-format off
    return json_pack("{s:I, s:I, s:I, s:I, s:I, s:I, s:o, s:I, s:I, s:I, s:I}",
                     "blocks", (json_int_t)report->blocks.count,
                     "fused_blocks", fused,
                     "nodes_before", (json_int_t)report->nodes_before,
                     "nodes_after", (json_int_t)report->nodes_after,
                     "opset_before", (json_int_t)report->opset_before,
                     "opset_after", (json_int_t)report->opset_after,
                     "oldest_onnxruntime", text_or_null(arena, report->oldest_onnxruntime),
                     "norms", (json_int_t)report->norms,
                     "activations", (json_int_t)report->activations,
                     "residual_sums", (json_int_t)report->residual_sums,
                     "lone_rotaries", (json_int_t)report->lone_rotaries);
    // clang-format on
}

static json_t *build_declined(Arena *arena, const DeclinedList *list)
{
    json_t *array = json_array();
    for (size_t i = 0; i < list->count; i++) {
        const Declined *declined = &list->items[i];
        // clang-format off
        array = json_appended(array, json_pack("{s:s, s:o, s:o, s:o, s:o}",
                                               "fusion", pass_name(declined->pass),
                                               "node", json_text(arena, declined->node),
                                               "operator", json_text(arena, declined->op_type),
                                               "reason", json_text(arena, declined->reason),
                                               "advice", json_text(arena, declined->advice)));
        // clang-format on
    }
    return array;
}

static json_t *build_sentences(Arena *arena, const Sentences *sentences)
{
    json_t *array = json_array();
    for (size_t i = 0; i < sentences->count; i++)
        array = json_appended(array, json_text(arena, sentences->items[i]));
    return array;
}

static json_t *build_node_names(Arena *arena, const Sketch *sketch)
{
    json_t *names = json_array();
    for (size_t i = 0; i < sketch->count; i++)
        names = json_appended(names, json_text(arena, sketch->items[i].name));
    return names;
}

static json_t *build_wiring(Arena *arena, const Sketch *sketch)
{
    json_t *nodes = json_array();
    for (size_t i = 0; i < sketch->count; i++) {
        const SketchNode *node = &sketch->items[i];
        json_t *inputs = json_array();
        for (size_t j = 0; j < node->inputs.count; j++)
            inputs = json_appended(inputs, json_integer(node->inputs.items[j]));
        nodes = json_appended(nodes,
                              json_pack("{s:o, s:o}", "operator", json_text(arena, node->op_type), "inputs", inputs));
    }
    return nodes;
}

static void describe_wiring(Text *key, const Sketch *sketch)
{
    for (size_t i = 0; i < sketch->count; i++) {
        text_printf(key, "\n%s", sketch->items[i].op_type);
        for (size_t j = 0; j < sketch->items[i].inputs.count; j++)
            text_printf(key, " %d", sketch->items[i].inputs.items[j]);
    }
    text_append(key, "\n");
}

/* Blocks that differ only in their nodes' names share one drawing. */
static json_t *drawing_number(Builder *builder, const BlockReport *block)
{
    Text key = {.arena = arena_create_child(builder->arena)};
    describe_wiring(&key, &block->before);
    describe_wiring(&key, &block->after);
    void **number = table_slot_text(&builder->drawing_numbers, text_finish(&key));
    arena_destroy(key.arena);
    if (!*number) {
        size_t next = json_array_size(builder->drawings);
        *number = arena_copy(builder->arena, &next, sizeof next);
        builder->drawings = json_appended(
            builder->drawings, json_pack("{s:o, s:o}", "before", build_wiring(builder->arena, &block->before), "after",
                                         build_wiring(builder->arena, &block->after)));
    }
    return json_integer(*(const size_t *)*number);
}

static json_t *build_outcomes(const BlockReport *block)
{
    static const char *const names[] = {
        [OUTCOME_ABSENT] = "absent",
        [OUTCOME_DONE] = "done",
        [OUTCOME_DECLINED] = "declined",
        [OUTCOME_SKIPPED] = "skipped",
    };
    json_t *outcomes = json_object();
    for (Pass pass = 0; pass < PASS_COUNT; pass++) {
        if (json_object_set_new(outcomes, pass_name(pass), json_string(names[block->outcomes[pass]])) != 0) {
            json_decref(outcomes);
            return NULL;
        }
    }
    return outcomes;
}

static json_t *build_rotary(const BlockReport *block)
{
    if (!block->rotary_channels)
        return json_null();
    return json_pack("{s:I, s:b}", "channels", (json_int_t)block->rotary_channels, "interleaved",
                     block->rotary_interleaved);
}

static json_t *build_mask(const BlockReport *block)
{
    return json_pack("{s:b, s:b, s:b}", "causal", block->causal, "key_padding", block->key_padding, "bias",
                     block->bias);
}

static json_t *build_block(Builder *builder, const BlockReport *block)
{
    Arena *arena = builder->arena;
    // clang-format off
    return json_pack("{s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:b, s:o, s:o, s:b, s:o, s:o, s:o, s:o, s:o}",
                     "name", json_text(arena, block->name),
                     "became", text_or_null(arena, block->became),
                     "heads", size_or_null(block->heads),
                     "kv_heads", size_or_null(block->kv_heads),
                     "head_size", size_or_null(block->head_size),
                     "value_head_size", size_or_null(block->value_head_size),
                     "rotary", build_rotary(block),
                     "mask", build_mask(block),
                     "window", size_or_null(block->window),
                     "cache", block->cache,
                     "scale", block->scale != 0 ? json_finite(block->scale) : json_null(),
                     "softcap", block->softcap != 0 ? json_finite(block->softcap) : json_null(),
                     "sink", block->sink,
                     "fusions", build_outcomes(block),
                     "declined", build_declined(arena, &block->declined),
                     "nodes", build_node_names(arena, &block->before),
                     "fused_nodes", build_node_names(arena, &block->after),
                     "drawing", drawing_number(builder, block));
    // clang-format on
}

static json_t *build_operators(Arena *arena, const Report *report)
{
    json_t *array = json_array();
    for (size_t i = 0; i < report->operators.count; i++) {
        const OperatorCount *count = &report->operators.items[i];
        // clang-format off
        array = json_appended(array, json_pack("{s:o, s:o, s:I, s:I}",
                                               "domain", json_text(arena, count->domain),
                                               "operator", json_text(arena, count->op_type),
                                               "before", (json_int_t)count->before,
                                               "after", (json_int_t)count->after));
        // clang-format on
    }
    return array;
}

static json_t *build_work(const Report *report)
{
    return json_pack("{s:o, s:o}", "per_token", json_finite(report->work_per_token), "packed_per_token",
                     json_finite(report->packed_work_per_token));
}

Status document_build(Arena *arena, const Report *report, bool changed, json_t **document, Error *err)
{
    Builder builder = {arena, json_array(), {.arena = arena}};
    json_t *blocks = json_array();
    for (size_t i = 0; i < report->blocks.count; i++)
        blocks = json_appended(blocks, build_block(&builder, report->blocks.items[i]));
    // clang-format off
    *document = json_pack("{s:i, s:s, s:b, s:o, s:o, s:o, s:o, s:o, s:n, s:o, s:o, s:o, s:o}",
                          "version", REPORT_VERSION,
                          "producer", "onnx-fuse " ONNXFUSE_VERSION,
                          "changed", changed,
                          "options", build_options(&report->options),
                          "summary", build_summary(arena, report),
                          "declined", build_declined(arena, &report->declined),
                          "assumptions", build_sentences(arena, &report->assumptions),
                          "notes", build_sentences(arena, &report->notes),
                          "verification",
                          "work", build_work(report),
                          "operators", build_operators(arena, report),
                          "blocks", blocks,
                          "drawings", builder.drawings);
    // clang-format on
    if (!*document)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    document_hold(arena, *document);
    return OK;
}

Status document_build_comparison(Arena *arena, json_t **document, Error *err)
{
    *document = json_pack("{s:i, s:s, s:b}", "version", REPORT_VERSION, "producer", "onnx-fuse " ONNXFUSE_VERSION,
                          "comparison", true);
    if (!*document)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    document_hold(arena, *document);
    return OK;
}

static json_t *build_output_check(Arena *arena, const OutputCheck *check)
{
    // clang-format off
    return json_pack("{s:o, s:o, s:o, s:o, s:o, s:b}",
                     "name", json_text(arena, check->name),
                     "error", json_finite(check->error.largest),
                     "tolerance", json_finite(check->tolerance.largest),
                     "rms_error", json_finite(check->error.rms),
                     "rms_tolerance", json_finite(check->tolerance.rms),
                     "passed", check->passed);
    // clang-format on
}

Status document_add_verification(Arena *arena, json_t *document, const Verification *verification, Error *err)
{
    json_t *outputs = json_array();
    for (size_t i = 0; i < verification->outputs.count; i++)
        outputs = json_appended(outputs, build_output_check(arena, &verification->outputs.items[i]));
    // clang-format off
    json_t *part = json_pack("{s:b, s:I, s:I, s:o, s:o, s:o, s:o, s:o}",
                             "passed", verification->passed,
                             "input_sets", (json_int_t)verification->sets,
                             "stopped_at_guard", (json_int_t)verification->stopped,
                             "failed_inputs", text_or_null(arena, verification->failed_set),
                             "first_difference", text_or_null(arena, verification->failed_block),
                             "overflowing_node", text_or_null(arena, verification->overflowing_node),
                             "notes", build_sentences(arena, &verification->notes),
                             "outputs", outputs);
    // clang-format on
    return json_object_set_new(document, "verification", part) == 0 ? OK : fail(err, OUT_OF_MEMORY, "out of memory");
}
