#include "proto/size_names.h"

typedef struct {
    Dim size;
    bool is_ambiguous;
} Meaning;

static void note_meanings(SizeNames *names, const Port *port)
{
    for (int axis = 0; axis < port->rank; axis++) {
        if (!port->size_names[axis])
            continue;
        void **slot = table_slot_text(&names->declared, port->size_names[axis]);
        bool is_known = port->value && port->value->type.rank == port->rank;
        Meaning meaning = {is_known ? value_dim(port->value, axis) : dim_of(0), !is_known};
        Meaning *earlier = *slot;
        if (!earlier)
            *slot = arena_copy(names->declared.arena, &meaning, sizeof meaning);
        else if (port->value && !(is_known && dim_equal(earlier->size, meaning.size)))
            earlier->is_ambiguous = true;
    }
}

static void adopt_names(SizeNames *names, const Port *input)
{
    for (int axis = 0; axis < input->rank; axis++) {
        const char *name = input->size_names[axis];
        const Meaning *meaning = name ? table_get_text(&names->declared, name) : NULL;
        if (!meaning || meaning->is_ambiguous)
            continue;
        void **slot = table_slot(&names->by_size, &meaning->size, sizeof meaning->size);
        if (!*slot)
            *slot = (void *)name;
    }
}

void size_names_start(Arena *arena, const Graph *graph, SizeNames *names)
{
    *names = (SizeNames){{arena}, {arena}};
    for (size_t i = 0; i < graph->inputs.count; i++)
        note_meanings(names, &graph->inputs.items[i]);
    for (size_t i = 0; i < graph->outputs.count; i++)
        note_meanings(names, &graph->outputs.items[i]);
    for (size_t i = 0; i < graph->inputs.count; i++)
        adopt_names(names, &graph->inputs.items[i]);
}

static const char *name_of(SizeNames *names, Dim size)
{
    void **slot = table_slot(&names->by_size, &size, sizeof size);
    while (!*slot) {
        char *name = arena_printf(names->by_size.arena, "size_%zu", names->made_up++);
        *slot = table_get_text(&names->declared, name) ? NULL : name;
    }
    return *slot;
}

Port size_names_describe(SizeNames *names, const Value *value)
{
    Port port = {value->name, value->type.dtype, value->type.rank};
    for (int axis = 0; axis < port.rank; axis++) {
        Dim size = value_dim(value, axis);
        port.sizes[axis] = dim_is_constant(size) ? size.constant : -1;
        port.size_names[axis] = dim_is_constant(size) ? NULL : name_of(names, size);
    }
    return port;
}
