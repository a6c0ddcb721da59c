#include "api/report/layout.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_NODES = 400, MAX_VERTICES = 5000, GAP = 22, SWEEPS = 6 };
/* Added for each later input of a node, so that its inputs keep their order where nothing else decides. */
static const double INPUT_STEP = 0.01;

typedef enum { FOLLOW_ABOVE = 1, FOLLOW_BELOW = 2, FOLLOW_BOTH = FOLLOW_ABOVE | FOLLOW_BELOW } Follow;

static Vertex *add_vertex(Arena *arena, Layout *layout, Vertex vertex)
{
    vertex.serial = layout->vertices.count;
    Vertex *added = arena_copy(arena, &vertex, sizeof vertex);
    VECTOR_PUSH(arena, layout->vertices, added);
    return added;
}

/* NULL unless the input is an earlier node, which also rules out cycles in a stored report. */
static Vertex *source_of(const Layout *layout, const json_t *input, size_t reader)
{
    json_int_t index = json_is_integer(input) ? json_integer_value(input) : -1;
    return index >= 0 && (size_t)index < reader ? layout->vertices.items[index] : NULL;
}

/* Each node goes just above its first reader, which keeps side branches short. */
static void assign_rows(Layout *layout, const json_t *nodes)
{
    int top = 0;
    for (size_t i = layout->vertices.count; i-- > 0;) {
        int row = layout->vertices.items[i]->row;
        top = row < top ? row : top;
        FOR_EACH_ITEM (input, json_object_get(json_array_get(nodes, i), "inputs")) {
            Vertex *source = source_of(layout, input, i);
            if (source && source->row >= row)
                source->row = row - 1;
        }
    }
    for (size_t i = 0; i < layout->vertices.count; i++)
        layout->vertices.items[i]->row -= top;
    layout->rows = 1 - top;
}

static void join(Arena *arena, Vertex *upper, Vertex *lower)
{
    for (size_t i = 0; i < lower->up.count; i++)
        if (lower->up.items[i] == upper)
            return;
    VECTOR_PUSH(arena, upper->down, lower);
    VECTOR_PUSH(arena, lower->up, upper);
}

/* The long edges from one node share their points. */
static Vertex *point_below(Arena *arena, Layout *layout, Vertex *upper)
{
    for (size_t i = 0; i < upper->down.count; i++)
        if (!upper->down.items[i]->is_node)
            return upper->down.items[i];
    Vertex *point = add_vertex(arena, layout, (Vertex){.row = upper->row + 1});
    join(arena, upper, point);
    return point;
}

static bool add_edges(Arena *arena, Layout *layout, const json_t *nodes)
{
    FOR_EACH_ITEM (node, nodes) {
        Vertex *reader = layout->vertices.items[node_index];
        FOR_EACH_ITEM (input, json_object_get(node, "inputs")) {
            Vertex *upper = source_of(layout, input, node_index);
            while (upper && upper->row + 1 < reader->row)
                upper = point_below(arena, layout, upper);
            if (upper)
                join(arena, upper, reader);
            if (layout->vertices.count > MAX_VERTICES)
                return false;
        }
    }
    return true;
}

static double input_offset(const Vertex *upper, const Vertex *lower)
{
    size_t position = 0;
    while (lower->up.items[position] != upper)
        position++;
    return (double)position * INPUT_STEP;
}

static double mean_of_neighbours(const Vertex *vertex, Follow follow)
{
    double sum = 0, count = 0;
    for (size_t i = 0; (follow & FOLLOW_ABOVE) && i < vertex->up.count; i++, count++)
        sum += vertex->up.items[i]->x;
    for (size_t i = 0; (follow & FOLLOW_BELOW) && i < vertex->down.count; i++, count++)
        sum += vertex->down.items[i]->x + input_offset(vertex, vertex->down.items[i]);
    return count ? sum / count : vertex->x;
}

static int leftmost_first(const void *left, const void *right)
{
    const Vertex *a = *(Vertex *const *)left, *b = *(Vertex *const *)right;
    if (a->wanted_x != b->wanted_x)
        return a->wanted_x < b->wanted_x ? -1 : 1;
    if (a->x != b->x)
        return a->x < b->x ? -1 : 1;
    return a->serial < b->serial ? -1 : 1;
}

static double distance(const Vertex *a, const Vertex *b)
{
    return (a->width + b->width) / 2.0 + GAP;
}

/* Overlaps are resolved twice, to the right and to the left. The mean of both has none either, and favours no side. */
static void place_row(Vertices *row, Follow follow)
{
    Vertex **items = row->items;
    if (!row->count)
        return;
    for (size_t i = 0; i < row->count; i++)
        items[i]->wanted_x = mean_of_neighbours(items[i], follow);
    qsort(items, row->count, sizeof *items, leftmost_first);
    for (size_t i = 0; i < row->count; i++)
        items[i]->x = fmax(items[i]->wanted_x, i ? items[i - 1]->x + distance(items[i - 1], items[i]) : -INFINITY);
    double limit = INFINITY;
    for (size_t i = row->count; i-- > 0;) {
        double leftwards = fmin(items[i]->wanted_x, limit);
        limit = i ? leftwards - distance(items[i - 1], items[i]) : limit;
        items[i]->x = (items[i]->x + leftwards) / 2;
    }
}

static void place(Arena *arena, const Layout *layout)
{
    Vertices *rows = NEW_ARRAY(arena, Vertices, layout->rows);
    for (size_t i = 0; i < layout->vertices.count; i++)
        VECTOR_PUSH(arena, rows[layout->vertices.items[i]->row], layout->vertices.items[i]);
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
        for (int row = layout->rows; row-- > 0;)
            place_row(&rows[row], sweep < SWEEPS / 2 ? FOLLOW_BELOW : FOLLOW_BOTH);
        for (int row = 0; row < layout->rows; row++)
            place_row(&rows[row], sweep < SWEEPS / 2 ? FOLLOW_ABOVE : FOLLOW_BOTH);
    }
    /* This last sweep stands each chain straight above its reader. */
    for (int row = layout->rows; row-- > 0;)
        place_row(&rows[row], FOLLOW_BELOW);
}

static void move_to_origin(Layout *layout)
{
    double left = INFINITY, right = -INFINITY;
    for (size_t i = 0; i < layout->vertices.count; i++) {
        const Vertex *vertex = layout->vertices.items[i];
        left = fmin(left, vertex->x - vertex->width / 2.0);
        right = fmax(right, vertex->x + vertex->width / 2.0);
    }
    for (size_t i = 0; i < layout->vertices.count; i++)
        layout->vertices.items[i]->x -= left;
    layout->width = layout->vertices.count ? (int)ceil(right - left) : 0;
}

bool lay_out(Arena *arena, const json_t *nodes, int (*width_of)(const json_t *node), Layout *layout)
{
    *layout = (Layout){0};
    if (json_array_size(nodes) > MAX_NODES)
        return false;
    FOR_EACH_ITEM (node, nodes)
        add_vertex(arena, layout, (Vertex){.is_node = true, .width = width_of(node)});
    assign_rows(layout, nodes);
    if (!add_edges(arena, layout, nodes))
        return false;
    place(arena, layout);
    move_to_origin(layout);
    return true;
}
