/* The report as one screen of text. */

#include "api/report/digest.h"
#include "api/report/render.h"
#include "api/report/text.h"

#include <string.h>

enum { LINE_WIDTH = 118, MAX_ROWS = 16, MAX_DECLINED = 12, MAX_OUTPUTS = 8 };
enum { COLUMN_BLOCKS, COLUMN_BECAME, COLUMN_HEADS, COLUMN_PASSES, MAX_COLUMNS = COLUMN_PASSES + PASS_COUNT + 1 };

/* The numbers are those of the terminal's escape codes. */
typedef enum { PLAIN = 0, BOLD = 1, DIM = 2, RED = 31, GREEN = 32, YELLOW = 33 } Style;

typedef struct {
    const char *text;
    Style style;
} Cell;

typedef struct {
    Cell cells[MAX_COLUMNS];
    size_t count;
} Row;

typedef VECTOR(Row) Rows;

typedef struct {
    Arena *arena;
    Text out;
    bool coloured;
} Screen;

static void put(Screen *screen, Style style, const char *text)
{
    text = printable(screen->arena, text);
    if (screen->coloured && style != PLAIN)
        text_printf(&screen->out, "\033[%dm%s\033[0m", style, text);
    else
        text_append(&screen->out, text);
}

static void put_line(Screen *screen, Style style, const char *text)
{
    put(screen, style, text);
    text_append(&screen->out, "\n");
}

static void put_heading(Screen *screen, const char *heading)
{
    text_append(&screen->out, "\n");
    put_line(screen, BOLD, heading);
}

/* Breaks the text between words, and indents later lines as far as `lead` reaches. */
static void put_paragraph(Screen *screen, const char *lead, const char *text)
{
    size_t indent = strlen(lead), column = indent;
    text_append(&screen->out, lead);
    char *words = arena_strdup(screen->arena, text), *rest;
    for (char *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        size_t width = character_count(word);
        if (column > indent && column + 1 + width > LINE_WIDTH) {
            text_printf(&screen->out, "\n%*s", (int)indent, "");
            column = indent;
        } else if (column > indent) {
            text_append(&screen->out, " ");
            column++;
        }
        put(screen, PLAIN, word);
        column += width;
    }
    text_append(&screen->out, "\n");
}

static void add_cell(Row *row, Style style, const char *text)
{
    row->cells[row->count++] = (Cell){text, style};
}

static void put_table(Screen *screen, const Rows *rows)
{
    size_t widths[MAX_COLUMNS] = {0};
    for (const Row *row = rows->items; row < rows->items + rows->count; row++)
        for (size_t i = 0; i < row->count; i++)
            if (character_count(row->cells[i].text) > widths[i])
                widths[i] = character_count(row->cells[i].text);
    for (const Row *row = rows->items; row < rows->items + rows->count; row++) {
        size_t gap = 0;
        for (size_t i = 0; i < row->count; i++) {
            text_printf(&screen->out, "  %*s", (int)gap, "");
            put(screen, row->cells[i].style, row->cells[i].text);
            gap = widths[i] - character_count(row->cells[i].text);
        }
        text_append(&screen->out, "\n");
    }
}

static void put_rest(Screen *screen, size_t count, size_t shown)
{
    if (count > shown)
        put_line(screen, DIM, arena_printf(screen->arena, "  and %zu more; --report FILE.json has all", count - shown));
}

static void put_summary(Screen *screen, const json_t *document)
{
    Arena *arena = screen->arena;
    const json_t *summary = json_object_get(document, "summary");
    const char *others = describe_other_fusions(arena, document);
    put_line(screen, BOLD, describe_result(arena, document));
    if (*others)
        put_paragraph(screen, "  also fused  ", others);
    put_paragraph(screen, "  nodes       ",
                  arena_printf(arena, "%lld -> %lld", field_integer(summary, "nodes_before"),
                               field_integer(summary, "nodes_after")));
    put_paragraph(screen, "  format      ", describe_format(arena, document));
}

static void add_outcome(Row *row, const char *outcome)
{
    if (strcmp(outcome, "done") == 0)
        add_cell(row, GREEN, outcome);
    else if (strcmp(outcome, "declined") == 0)
        add_cell(row, YELLOW, outcome);
    else
        add_cell(row, DIM, strcmp(outcome, "skipped") == 0 ? outcome : "-");
}

static Row block_row(Arena *arena, const Group *group, const bool *shown)
{
    Row row = {0};
    add_cell(&row, PLAIN, describe_members(arena, group));
    add_cell(&row, *field_text(group->first, "became") ? PLAIN : YELLOW, describe_became(group->first));
    add_cell(&row, PLAIN, describe_heads(arena, group->first));
    for (Pass pass = 0; pass < PASS_COUNT; pass++)
        if (shown[pass])
            add_outcome(&row, block_outcome(group->first, pass));
    const char *features = describe_features(arena, group->first);
    add_cell(&row, PLAIN, *features ? features : "-");
    return row;
}

static void put_blocks(Screen *screen, const json_t *document)
{
    Groups groups = group_blocks(screen->arena, document, ALIKE_IN_RESULT);
    if (!groups.count)
        return;
    Row heading = {{{"blocks", DIM}, {"became", DIM}, {"heads", DIM}}, COLUMN_PASSES};
    bool shown[PASS_COUNT];
    for (Pass pass = 0; pass < PASS_COUNT; pass++) {
        shown[pass] = pass != PASS_ATTENTION && pass_concerns_a_block(document, pass);
        if (shown[pass])
            add_cell(&heading, DIM, pass_name(pass));
    }
    add_cell(&heading, DIM, "features");
    Rows rows = {0};
    VECTOR_PUSH(screen->arena, rows, heading);
    for (size_t i = 0; i < groups.count && i < MAX_ROWS; i++)
        VECTOR_PUSH(screen->arena, rows, block_row(screen->arena, groups.items[i], shown));
    text_append(&screen->out, "\n");
    put_table(screen, &rows);
    put_rest(screen, groups.count, MAX_ROWS);
}

static void put_declined(Screen *screen, const json_t *document)
{
    Arena *arena = screen->arena;
    Groups groups = group_declined(arena, document);
    if (groups.count)
        put_heading(screen, "Left alone");
    for (size_t i = 0; i < groups.count && i < MAX_DECLINED; i++) {
        const Group *group = groups.items[i];
        put(screen, YELLOW, arena_printf(arena, "  %s", describe_declined_place(arena, group)));
        put_line(screen, PLAIN,
                 arena_printf(arena, ", %s %s %s", group->count > 1 ? "first at" : "at",
                              field_text(group->first, "operator"), field_text(group->first, "node")));
        put_paragraph(screen, "    why: ", field_text(group->first, "reason"));
        if (*field_text(group->first, "advice"))
            put_paragraph(screen, "    try: ", field_text(group->first, "advice"));
    }
    put_rest(screen, groups.count, MAX_DECLINED);
}

static void put_sentences(Screen *screen, const char *heading, const json_t *sentences)
{
    if (json_array_size(sentences))
        put_heading(screen, heading);
    FOR_EACH_ITEM (sentence, sentences)
        put_paragraph(screen, "  - ", text_of(sentence));
}

static Row output_row(Arena *arena, const char *name, const json_t *output)
{
    Row row = {0};
    add_cell(&row, PLAIN, name);
    add_cell(&row, field_is_set(output, "passed") ? GREEN : RED,
             describe_error(arena, json_object_get(output, "error")));
    add_cell(&row, PLAIN, describe_error(arena, json_object_get(output, "tolerance")));
    if (json_object_get(output, "rms_tolerance")) {
        add_cell(&row, PLAIN, describe_error(arena, json_object_get(output, "rms_error")));
        add_cell(&row, PLAIN, describe_error(arena, json_object_get(output, "rms_tolerance")));
    }
    return row;
}

static bool is_worse(const json_t *output, const json_t *other)
{
    if (field_is_set(output, "passed") != field_is_set(other, "passed"))
        return field_is_set(other, "passed");
    return field_number(output, "error") > field_number(other, "error");
}

/* A deep decoder has two outputs for each layer, so the later outputs share a row. */
static void put_verification(Screen *screen, const json_t *verification)
{
    Arena *arena = screen->arena;
    const json_t *outputs = json_object_get(verification, "outputs"), *worst = NULL;
    size_t count = json_array_size(outputs), shown = count > MAX_OUTPUTS ? MAX_OUTPUTS - 1 : count;
    Rows rows = {0};
    Row heading = {{{"output", DIM}, {"largest error", DIM}, {"allowed", DIM}}, 3};
    if (json_object_get(json_array_get(outputs, 0), "rms_tolerance")) {
        add_cell(&heading, DIM, "rms");
        add_cell(&heading, DIM, "allowed");
    }
    VECTOR_PUSH(arena, rows, heading);
    FOR_EACH_ITEM (output, outputs) {
        if (output_index < shown)
            VECTOR_PUSH(arena, rows, output_row(arena, field_text(output, "name"), output));
        else if (!worst || is_worse(output, worst))
            worst = output;
    }
    if (worst) {
        const char *name = arena_printf(arena, "%s (worst of %zu more)", field_text(worst, "name"), count - shown);
        VECTOR_PUSH(arena, rows, output_row(arena, name, worst));
    }
    put_heading(screen, describe_verification(arena, verification));
    put_table(screen, &rows);
    if (*field_text(verification, "first_difference"))
        put_paragraph(screen, "  first block that differs: ", field_text(verification, "first_difference"));
    if (*field_text(verification, "overflowing_node"))
        put_paragraph(screen,
                      "  first node that overflows fp16 (use bf16): ", field_text(verification, "overflowing_node"));
    FOR_EACH_ITEM (note, json_object_get(verification, "notes"))
        put_paragraph(screen, "  ", text_of(note));
}

const char *render_terminal(Arena *arena, const json_t *document, bool coloured)
{
    Screen screen = {arena, {.arena = arena}, coloured};
    const json_t *verification = json_object_get(document, "verification");
    if (field_is_set(document, "comparison")) {
        put_verification(&screen, verification);
        const char *text = text_finish(&screen.out);
        return text + strspn(text, "\n");
    }
    put_summary(&screen, document);
    put_blocks(&screen, document);
    put_declined(&screen, document);
    put_sentences(&screen, "Assumptions", json_object_get(document, "assumptions"));
    put_sentences(&screen, "Notes", json_object_get(document, "notes"));
    if (json_is_object(verification))
        put_verification(&screen, verification);
    return text_finish(&screen.out);
}
