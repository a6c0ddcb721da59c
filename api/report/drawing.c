#include "api/report/drawing.h"

#include "api/report/layout.h"

#include <string.h>

enum { BOX_HEIGHT = 22, ROW_HEIGHT = 36, CORNER = 6, MARGIN = 4, CHARACTER_WIDTH = 7, LABEL_PADDING = 16 };
enum { MAX_LABEL = 40 };

static int box_width(const json_t *node)
{
    size_t characters = character_count(field_text(node, "operator"));
    return (int)(characters < MAX_LABEL ? characters : MAX_LABEL) * CHARACTER_WIDTH + LABEL_PADDING;
}

/* The class that colours a box. */
static const char *kind_of(const char *op_type)
{
    static const struct {
        const char *part_of_name, *kind;
    } kinds[] = {
        {"Attention", "attention"}, {"Softmax", "attention"}, {"Rotary", "attention"},
        {"MatMul", "product"},      {"Gemm", "product"},      {"Einsum", "product"},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (strstr(op_type, kinds[i].part_of_name))
            return kinds[i].kind;
    return "other";
}

/* NULL if nothing was declined at this node. */
static const json_t *declined_at(const json_t *block, const char *name)
{
    FOR_EACH_ITEM (declined, json_object_get(block, "declined"))
        if (*name && strcmp(field_text(declined, "node"), name) == 0)
            return declined;
    return NULL;
}

static void draw_edges(Text *page, const Layout *layout)
{
    text_append(page, "<path class=\"edges\" d=\"");
    for (size_t i = 0; i < layout->vertices.count; i++) {
        const Vertex *upper = layout->vertices.items[i];
        int x = (int)upper->x, top = upper->row * ROW_HEIGHT, start = top + BOX_HEIGHT, end = top + ROW_HEIGHT;
        if (!upper->is_node)
            text_printf(page, "M%d %dV%d", x, top, start);
        for (size_t j = 0; j < upper->down.count; j++) {
            int to = (int)upper->down.items[j]->x;
            text_printf(page, "M%d %dC%d %d %d %d %d %d", x, start, x, end, to, start, to, end);
        }
    }
    text_append(page, "\"/>\n");
}

static void draw_box(Text *page, const Vertex *box, const char *op_type, const char *name, const json_t *declined)
{
    Arena *arena = page->arena;
    text_printf(page, "<g class=\"node %s%s\" transform=\"translate(%d %d)\"><title>%s", kind_of(op_type),
                declined ? " declined" : "", (int)box->x, box->row * ROW_HEIGHT, html_escaped(arena, name));
    if (declined)
        text_printf(page, "\nDeclined: %s", html_escaped(arena, field_text(declined, "reason")));
    text_printf(page, "</title><rect x=\"%d\" width=\"%d\" height=\"%d\" rx=\"%d\"/><text y=\"%d\">%s</text></g>\n",
                -box->width / 2, box->width, BOX_HEIGHT, CORNER, BOX_HEIGHT / 2, html_escaped(arena, op_type));
}

void draw_nodes(Text *page, const json_t *nodes, const json_t *names, const json_t *block)
{
    Layout layout;
    if (!lay_out(page->arena, nodes, box_width, &layout)) {
        text_append(page, "<p class=\"quiet\">Too large to draw.</p>\n");
        return;
    }
    int width = layout.width + 2 * MARGIN, height = (layout.rows - 1) * ROW_HEIGHT + BOX_HEIGHT + 2 * MARGIN;
    text_printf(page, "<svg role=\"img\" aria-label=\"A graph of %s\" width=\"%d\" viewBox=\"%d %d %d %d\">\n",
                counted(page->arena, (long long)json_array_size(nodes), "node"), width, -MARGIN, -MARGIN, width,
                height);
    draw_edges(page, &layout);
    FOR_EACH_ITEM (node, nodes) {
        const char *name = text_of(json_array_get(names, node_index));
        draw_box(page, layout.vertices.items[node_index], field_text(node, "operator"), name, declined_at(block, name));
    }
    text_append(page, "</svg>\n");
}
