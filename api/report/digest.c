#include "api/report/digest.h"

#include "api/report/text.h"
#include "graph/table.h"

#include <ctype.h>
#include <stdint.h>
#include <string.h>

enum { MAX_RUNS_SHOWN = 4, SHORTEST_PROGRESSION = 4 };
static const size_t NO_BLOCK = SIZE_MAX;

typedef struct {
    Table by_key;
    Groups groups;
} Grouping;

static void add_to_group(Grouping *grouping, const char *key, const json_t *member, size_t block)
{
    Arena *arena = grouping->by_key.arena;
    void **slot = table_slot_text(&grouping->by_key, key);
    if (!*slot) {
        *slot = arena_copy(arena, &(Group){.first = member}, sizeof(Group));
        VECTOR_PUSH(arena, grouping->groups, *slot);
    }
    Group *group = *slot;
    group->count++;
    bool listed = group->blocks.count && group->blocks.items[group->blocks.count - 1] == block;
    if (block != NO_BLOCK && !listed)
        VECTOR_PUSH(arena, group->blocks, block);
}

/* Reasons quote names that differ from layer to layer in their numbers alone, so numbers inside words are left out. */
static const char *declined_key(Arena *arena, const json_t *declined)
{
    Text key = {.arena = arena};
    text_printf(&key, "%s|%s|", field_text(declined, "fusion"), field_text(declined, "operator"));
    bool in_name = false;
    for (const char *c = field_text(declined, "reason"); *c; c++) {
        bool digit = isdigit((unsigned char)*c);
        in_name = *c != ' ' && (in_name || !digit);
        if (!digit || !in_name)
            VECTOR_PUSH(arena, key.bytes, *c);
    }
    return text_finish(&key);
}

Groups group_blocks(Arena *arena, const json_t *document, Likeness likeness)
{
    Grouping grouping = {.by_key.arena = arena};
    FOR_EACH_ITEM (block, json_object_get(document, "blocks")) {
        Text key = {.arena = arena};
        text_printf(&key, "%s|%s|%s", describe_became(block), describe_heads(arena, block),
                    describe_features(arena, block));
        for (Pass pass = 0; pass < PASS_COUNT; pass++)
            text_append_item(&key, "|", block_outcome(block, pass));
        if (likeness == ALIKE_IN_DRAWING) {
            text_printf(&key, "|%lld", field_integer(block, "drawing"));
            FOR_EACH_ITEM (declined, json_object_get(block, "declined"))
                text_append_item(&key, "|", declined_key(arena, declined));
        }
        add_to_group(&grouping, text_finish(&key), block, block_index);
    }
    return grouping.groups;
}

Groups group_declined(Arena *arena, const json_t *document)
{
    Grouping grouping = {.by_key.arena = arena};
    FOR_EACH_ITEM (block, json_object_get(document, "blocks"))
        FOR_EACH_ITEM (declined, json_object_get(block, "declined"))
            add_to_group(&grouping, declined_key(arena, declined), declined, block_index);
    FOR_EACH_ITEM (declined, json_object_get(document, "declined"))
        add_to_group(&grouping, declined_key(arena, declined), declined, NO_BLOCK);
    return grouping.groups;
}

static bool skips_evenly(const size_t *blocks, size_t count)
{
    if (count < SHORTEST_PROGRESSION || blocks[1] - blocks[0] == 1)
        return false;
    for (size_t i = 2; i < count; i++)
        if (blocks[i] - blocks[i - 1] != blocks[1] - blocks[0])
            return false;
    return true;
}

const char *describe_members(Arena *arena, const Group *group)
{
    const size_t *blocks = group->blocks.items;
    size_t count = group->blocks.count;
    if (skips_evenly(blocks, count))
        return arena_printf(arena, "%zu,%zu,...,%zu", blocks[0], blocks[1], blocks[count - 1]);
    Text text = {.arena = arena};
    for (size_t first = 0, runs = 0; first < count; runs++) {
        if (runs == MAX_RUNS_SHOWN) {
            text_printf(&text, " +%zu more", count - first);
            break;
        }
        size_t last = first;
        while (last + 1 < count && blocks[last + 1] == blocks[last] + 1)
            last++;
        text_printf(&text, "%s%zu", first ? "," : "", blocks[first]);
        if (last > first)
            text_printf(&text, "-%zu", blocks[last]);
        first = last + 1;
    }
    return text_finish(&text);
}

const char *describe_result(Arena *arena, const json_t *document)
{
    const json_t *summary = json_object_get(document, "summary");
    long long found = field_integer(summary, "blocks"), fused = field_integer(summary, "fused_blocks");
    const char *blocks = counted(arena, found, "attention block");
    bool changed = field_is_set(document, "changed");
    if (!found)
        return changed ? "Found no attention" : "Found no attention; the model is unchanged";
    if (changed)
        return arena_printf(arena, "Fused %lld of %s", fused, blocks);
    return arena_printf(arena, "Found %s, %lld fused already; the model is unchanged", blocks, fused);
}

const char *describe_format(Arena *arena, const json_t *document)
{
    const json_t *options = json_object_get(document, "options"), *summary = json_object_get(document, "summary");
    long long before = field_integer(summary, "opset_before"), after = field_integer(summary, "opset_after");
    const char *dtype = field_text(options, "dtype"), *oldest = field_text(summary, "oldest_onnxruntime");
    Text text = {.arena = arena};
    text_printf(&text, "target %s", field_text(options, "target"));
    if (*dtype)
        text_append_item(&text, ", ", dtype);
    text_printf(&text, ", opset %lld", after);
    if (before != after)
        text_printf(&text, " (was %lld)", before);
    if (*oldest)
        text_printf(&text, ", ONNX Runtime %s or later", oldest);
    return text_finish(&text);
}

const char *describe_other_fusions(Arena *arena, const json_t *document)
{
    static const struct {
        const char *key, *noun;
    } kinds[] = {
        {"norms", "norm"},
        {"residual_sums", "residual sum"},
        {"activations", "activation"},
        {"lone_rotaries", "stand-alone rotary embedding"},
    };
    Text text = {.arena = arena};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        long long count = field_integer(json_object_get(document, "summary"), kinds[i].key);
        if (count)
            text_append_item(&text, ", ", counted(arena, count, kinds[i].noun));
    }
    return text_finish(&text);
}

const char *describe_heads(Arena *arena, const json_t *block)
{
    long long heads = field_integer(block, "heads"), kv_heads = field_integer(block, "kv_heads");
    long long size = field_integer(block, "head_size"), value_size = field_integer(block, "value_head_size");
    if (!heads)
        return "unknown";
    Text text = {.arena = arena};
    text_printf(&text, "%lld", heads);
    if (kv_heads && kv_heads != heads)
        text_printf(&text, "/%lld", kv_heads);
    if (size)
        text_printf(&text, " x %lld", size);
    if (value_size && value_size != size)
        text_printf(&text, "/%lld", value_size);
    return text_finish(&text);
}

const char *describe_features(Arena *arena, const json_t *block)
{
    const json_t *mask = json_object_get(block, "mask"), *rotary = json_object_get(block, "rotary");
    long long window = field_integer(block, "window"), channels = field_integer(rotary, "channels");
    double softcap = field_number(block, "softcap");
    const struct {
        bool present;
        const char *words;
    } features[] = {
        {field_is_set(mask, "causal"), "causal"},
        {field_is_set(mask, "key_padding"), "padding mask"},
        {field_is_set(mask, "bias"), "bias"},
        {window != 0, arena_printf(arena, "window %lld", window)},
        {field_is_set(block, "sink"), "sink"},
        {field_is_set(block, "cache"), "cache"},
        {channels != 0,
         arena_printf(arena, "%srotary %lld", field_is_set(rotary, "interleaved") ? "interleaved " : "", channels)},
        {softcap != 0, arena_printf(arena, "softcap %g", softcap)},
    };
    Text text = {.arena = arena};
    for (size_t i = 0; i < COUNT_OF(features); i++)
        if (features[i].present)
            text_append_item(&text, ", ", features[i].words);
    return text_finish(&text);
}

const char *describe_became(const json_t *block)
{
    const char *became = field_text(block, "became");
    return *became ? became : "left alone";
}

const char *describe_declined_place(Arena *arena, const Group *group)
{
    const char *fusion = field_text(group->first, "fusion");
    if (!group->blocks.count)
        return group->count == 1 ? fusion : arena_printf(arena, "%s in %zu places", fusion, group->count);
    return arena_printf(arena, "%s in block%s %s", fusion, group->blocks.count == 1 ? "" : "s",
                        describe_members(arena, group));
}

const char *describe_error(Arena *arena, const json_t *error)
{
    return json_is_number(error) ? arena_printf(arena, "%.1e", json_number_value(error)) : "NaN";
}

const char *describe_verification(Arena *arena, const json_t *verification)
{
    const char *sets = counted(arena, field_integer(verification, "input_sets"), "set");
    long long stopped = field_integer(verification, "stopped_at_guard");
    if (!field_is_set(verification, "passed"))
        return arena_printf(arena, "Verification FAILED on %s", field_text(verification, "failed_inputs"));
    if (stopped)
        return arena_printf(arena, "Verified on %s of inputs; a guard stopped %lld more", sets, stopped);
    return arena_printf(arena, "Verified on %s of inputs", sets);
}

const char *block_outcome(const json_t *block, Pass pass)
{
    static const char *const known[] = {"done", "declined", "skipped"};
    const char *outcome = field_text(json_object_get(block, "fusions"), pass_name(pass));
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(outcome, known[i]) == 0)
            return known[i];
    return "absent";
}

bool pass_concerns_a_block(const json_t *document, Pass pass)
{
    FOR_EACH_ITEM (block, json_object_get(document, "blocks"))
        if (strcmp(block_outcome(block, pass), "absent") != 0)
            return true;
    return false;
}
