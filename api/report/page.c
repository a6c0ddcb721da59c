/* The report as one HTML page. Only the padding slider needs a script; the rest is plain markup. */

#include "api/report/digest.h"
#include "api/report/drawing.h"
#include "api/report/render.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCKS_PER_BAND = 40, MAX_DRAWINGS = 24, PERCENT = 100, PER_MILLE = 1000, FIRST_PADDING_PERCENT = 50 };

static const unsigned char style[] = {
#include "api/report/page.css.inc"
};
static const unsigned char script[] = {
#include "api/report/page.js.inc"
};

static const char *escaped(const Text *page, const char *text)
{
    return html_escaped(page->arena, text);
}

static const char *escaped_field(const Text *page, const json_t *object, const char *key)
{
    return escaped(page, field_text(object, key));
}

/* Whole numbers only, since a program's locale may print a decimal comma. */
static int share_of(double part, double whole, int scale)
{
    return whole > 0 ? (int)lround(scale * fmin(fmax(part / whole, 0), 1)) : 0;
}

static void open_section(Text *page, const char *id, const char *heading)
{
    text_printf(page, "<section id=\"%s\">\n<h2>%s</h2>\n", id, escaped(page, heading));
}

static void add_figure(Text *page, const char *mood, const char *figure, const char *caption)
{
    text_printf(page, "<div class=\"figure %s\"><b>%s</b><span>%s</span></div>\n", mood, escaped(page, figure),
                escaped(page, caption));
}

static void add_summary(Text *page, const json_t *document, const Groups *declined)
{
    Arena *arena = page->arena;
    const json_t *summary = json_object_get(document, "summary");
    const json_t *verification = json_object_get(document, "verification");
    const char *others = describe_other_fusions(arena, document);
    long long blocks = field_integer(summary, "blocks"), fused = field_integer(summary, "fused_blocks");
    size_t declined_count = 0;
    for (size_t i = 0; i < declined->count; i++)
        declined_count += declined->items[i]->count;

    text_printf(page, "<header id=\"summary\">\n<p class=\"brand\">%s</p>\n<h1>%s</h1>\n",
                escaped_field(page, document, "producer"), escaped(page, describe_result(arena, document)));
    text_printf(page, "<p class=\"quiet\">%s%s%s</p>\n<div class=\"figures\">\n",
                escaped(page, describe_format(arena, document)), *others ? "; also fused " : "", others);
    add_figure(page, fused < blocks ? "warn" : "", arena_printf(arena, "%lld / %lld", fused, blocks), "blocks fused");
    add_figure(page, "",
               arena_printf(arena, "%lld \u2192 %lld", field_integer(summary, "nodes_before"),
                            field_integer(summary, "nodes_after")),
               "nodes");
    add_figure(page, declined_count ? "warn" : "", arena_printf(arena, "%zu", declined_count), "fusions declined");
    if (!json_is_object(verification))
        add_figure(page, "unknown", "not run", "verification (--verify)");
    else if (field_is_set(verification, "passed"))
        add_figure(page, "good", "passed", "verification");
    else
        add_figure(page, "bad", "failed", "verification");
    text_append(page, "</div>\n</header>\n");
}

static void add_band(Text *page, const json_t *blocks, const bool *shown, size_t first, size_t end)
{
    text_append(page, "<table class=\"grid\">\n<tr><th scope=\"row\">block</th>");
    for (size_t i = first; i < end; i++)
        text_printf(page, "<th scope=\"col\">%zu</th>", i);
    for (Pass pass = 0; pass < PASS_COUNT; pass++) {
        if (!shown[pass])
            continue;
        text_printf(page, "</tr>\n<tr><th scope=\"row\">%s</th>", pass_name(pass));
        for (size_t i = first; i < end; i++) {
            const char *outcome = block_outcome(json_array_get(blocks, i), pass);
            text_printf(page, "<td class=\"cell %s\" title=\"Block %zu, %s: %s\"></td>", outcome, i, pass_name(pass),
                        outcome);
        }
    }
    text_append(page, "</tr>\n</table>\n");
}

static void add_grid(Text *page, const json_t *document)
{
    const json_t *blocks = json_object_get(document, "blocks");
    size_t count = json_array_size(blocks);
    if (!count)
        return;
    bool shown[PASS_COUNT];
    for (Pass pass = 0; pass < PASS_COUNT; pass++)
        shown[pass] = pass_concerns_a_block(document, pass);
    open_section(page, "grid", "Layers by fusions");
    text_append(page, "<div class=\"scroll\">\n");
    for (size_t first = 0; first < count; first += BLOCKS_PER_BAND)
        add_band(page, blocks, shown, first, first + BLOCKS_PER_BAND < count ? first + BLOCKS_PER_BAND : count);
    text_append(page,
                "</div>\n<p class=\"legend\"><i class=\"cell done\"></i>done <i class=\"cell declined\"></i>declined "
                "<i class=\"cell skipped\"></i>skipped <i class=\"cell absent\"></i>does not apply</p>\n"
                "</section>\n");
}

static void add_declined(Text *page, const Groups *groups)
{
    if (!groups->count)
        return;
    open_section(page, "declined", "Left alone");
    for (size_t i = 0; i < groups->count; i++) {
        const Group *group = groups->items[i];
        text_printf(page, "<div class=\"refusal\"><p><b>%s</b>, %s %s <code>%s</code></p><p>%s</p>",
                    escaped(page, describe_declined_place(page->arena, group)), group->count > 1 ? "first at" : "at",
                    escaped_field(page, group->first, "operator"), escaped_field(page, group->first, "node"),
                    escaped_field(page, group->first, "reason"));
        if (*field_text(group->first, "advice"))
            text_printf(page, "<p class=\"quiet\">What you can do: %s</p>",
                        escaped_field(page, group->first, "advice"));
        text_append(page, "</div>\n");
    }
    text_append(page, "</section>\n");
}

static void add_side(Text *page, const char *caption, const json_t *nodes, const json_t *names, const json_t *block)
{
    if (!json_array_size(nodes))
        return;
    text_printf(page, "<figure><figcaption>%s: %s</figcaption>\n", caption,
                counted(page->arena, (long long)json_array_size(nodes), "node"));
    draw_nodes(page, nodes, names, block);
    text_append(page, "</figure>\n");
}

static void add_block(Text *page, const json_t *drawings, const Group *group, bool open)
{
    Arena *arena = page->arena;
    const json_t *block = group->first, *drawing = json_array_get(drawings, (size_t)field_integer(block, "drawing"));
    const char *features = describe_features(arena, block);
    text_printf(page,
                "<details class=\"block\"%s><summary><b>Block%s %s: %s</b> <span class=\"quiet\">heads %s%s%s</span>",
                open ? " open" : "", group->count == 1 ? "" : "s", describe_members(arena, group),
                escaped(page, describe_became(block)), describe_heads(arena, block), *features ? ", " : "", features);
    text_append(page, "</summary>\n<div class=\"sides\">\n");
    add_side(page, "Before", json_object_get(drawing, "before"), json_object_get(block, "nodes"), block);
    add_side(page, "After", json_object_get(drawing, "after"), json_object_get(block, "fused_nodes"), block);
    text_append(page, "</div>\n</details>\n");
}

static void add_blocks(Text *page, const json_t *document)
{
    Groups groups = group_blocks(page->arena, document, ALIKE_IN_DRAWING);
    if (!groups.count)
        return;
    open_section(page, "blocks", "Each distinct block, before and after");
    text_append(page,
                "<p class=\"quiet\">Point at a node for its name. A dashed one is where a fusion was declined.</p>\n");
    for (size_t i = 0; i < groups.count && i < MAX_DRAWINGS; i++) {
        bool has_declined = json_array_size(json_object_get(groups.items[i]->first, "declined"));
        add_block(page, json_object_get(document, "drawings"), groups.items[i], i == 0 || has_declined);
    }
    if (groups.count > MAX_DRAWINGS)
        text_printf(page, "<p class=\"quiet\">The JSON report has %zu more.</p>\n", groups.count - MAX_DRAWINGS);
    text_append(page, "</section>\n");
}

static double larger_count(const json_t *counts)
{
    return fmax(field_number(counts, "before"), field_number(counts, "after"));
}

static int commonest_first(const void *left, const void *right)
{
    const json_t *a = *(const json_t *const *)left, *b = *(const json_t *const *)right;
    if (larger_count(a) != larger_count(b))
        return larger_count(a) > larger_count(b) ? -1 : 1;
    return strcmp(field_text(a, "operator"), field_text(b, "operator"));
}

static void add_bar(Text *page, const json_t *counts, const char *side, double most)
{
    text_printf(page, "<span class=\"bar %s\"><i style=\"--share:%d\"></i>%lld</span>", side,
                share_of(field_number(counts, side), most, PER_MILLE), field_integer(counts, side));
}

static void add_operators(Text *page, const json_t *operators)
{
    VECTOR(const json_t *) sorted = {0};
    FOR_EACH_ITEM (counts, operators)
        VECTOR_PUSH(page->arena, sorted, counts);
    if (!sorted.count)
        return;
    qsort(sorted.items, sorted.count, sizeof *sorted.items, commonest_first);
    open_section(page, "operators", "Operator counts");
    text_append(page, "<p class=\"legend\"><i class=\"key before\"></i>before <i class=\"key after\"></i>after</p>\n"
                      "<div class=\"chart\">\n");
    for (size_t i = 0; i < sorted.count; i++) {
        text_printf(page, "<div><span class=\"label\" title=\"%s\">%s</span>",
                    escaped_field(page, sorted.items[i], "domain"), escaped_field(page, sorted.items[i], "operator"));
        add_bar(page, sorted.items[i], "before", larger_count(sorted.items[0]));
        add_bar(page, sorted.items[i], "after", larger_count(sorted.items[0]));
        text_append(page, "</div>\n");
    }
    text_append(page, "</div>\n</section>\n");
}

static void add_padding(Text *page, const json_t *work)
{
    int packed = share_of(field_number(work, "packed_per_token"), field_number(work, "per_token"), PERCENT);
    int saved = share_of(packed * FIRST_PADDING_PERCENT, PERCENT * PERCENT, PERCENT);
    if (!packed)
        return;
    open_section(page, "padding", "What padding removal saves");
    text_printf(page,
                "<p><label>If <b><output id=\"share\">%d</output>%%</b> of a batch is padding "
                "<input id=\"slider\" type=\"range\" max=\"95\" value=\"%d\" data-packed=\"%d\"></label> "
                "the model does <b><output id=\"saved\">%d</output>%%</b> less work.</p>\n",
                FIRST_PADDING_PERCENT, FIRST_PADDING_PERCENT, packed, saved);
    text_printf(
        page,
        "<div class=\"meter\"><i id=\"left\" style=\"width:%d%%\"></i></div>\n<p class=\"quiet\">Work is counted as "
        "multiply-adds with weights, of which %d%% now skip the padding. Attention itself saves more.</p>\n",
        PERCENT - saved, packed);
    text_printf(page, "<script>\n%s</script>\n</section>\n", (const char *)script);
}

static void add_verification(Text *page, const json_t *verification)
{
    if (!json_is_object(verification))
        return;
    open_section(page, "verification", describe_verification(page->arena, verification));
    if (*field_text(verification, "first_difference"))
        text_printf(page, "<p>First block that differs: <code>%s</code></p>\n",
                    escaped_field(page, verification, "first_difference"));
    if (*field_text(verification, "overflowing_node"))
        text_printf(page, "<p>First node that overflows fp16 (use bf16): <code>%s</code></p>\n",
                    escaped_field(page, verification, "overflowing_node"));
    FOR_EACH_ITEM (note, json_object_get(verification, "notes"))
        text_printf(page, "<p>%s</p>\n", escaped(page, text_of(note)));
    const json_t *outputs = json_object_get(verification, "outputs");
    bool has_rms = json_object_get(json_array_get(outputs, 0), "rms_tolerance");
    text_printf(page,
                "<div class=\"scroll short\"><table class=\"errors\">\n"
                "<tr><th>output</th><th>largest error</th><th>allowed</th>%s</tr>\n",
                has_rms ? "<th>rms</th><th>allowed</th>" : "");
    FOR_EACH_ITEM (output, outputs) {
        text_printf(page, "<tr><td><code>%s</code></td><td class=\"%s\">%s</td><td>%s</td>",
                    escaped_field(page, output, "name"), field_is_set(output, "passed") ? "good" : "bad",
                    describe_error(page->arena, json_object_get(output, "error")),
                    describe_error(page->arena, json_object_get(output, "tolerance")));
        if (has_rms)
            text_printf(page, "<td>%s</td><td>%s</td>",
                        describe_error(page->arena, json_object_get(output, "rms_error")),
                        describe_error(page->arena, json_object_get(output, "rms_tolerance")));
        text_append(page, "</tr>\n");
    }
    text_append(page, "</table></div>\n</section>\n");
}

static void add_sentences(Text *page, const json_t *document, const char *key, const char *heading)
{
    const json_t *sentences = json_object_get(document, key);
    if (!json_array_size(sentences))
        return;
    open_section(page, key, heading);
    text_append(page, "<ul>\n");
    FOR_EACH_ITEM (sentence, sentences)
        text_printf(page, "<li>%s</li>\n", escaped(page, text_of(sentence)));
    text_append(page, "</ul>\n</section>\n");
}

static void add_fusion(Text *page, const json_t *document)
{
    Groups declined = group_declined(page->arena, document);
    add_summary(page, document, &declined);
    add_grid(page, document);
    add_declined(page, &declined);
    add_blocks(page, document);
    add_operators(page, json_object_get(document, "operators"));
    add_padding(page, json_object_get(document, "work"));
    add_sentences(page, document, "assumptions", "Assumptions");
    add_sentences(page, document, "notes", "Notes");
}

const char *render_page(Arena *arena, const json_t *document)
{
    Text page = {.arena = arena};
    text_printf(&page,
                "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
                "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
                "<title>onnx-fuse report</title>\n<style>\n%s</style>\n</head>\n<body>\n",
                (const char *)style);
    if (!field_is_set(document, "comparison"))
        add_fusion(&page, document);
    add_verification(&page, json_object_get(document, "verification"));
    text_append(&page, "</body>\n</html>\n");
    return text_finish(&page);
}
