#ifndef PROTO_NAMES_H
#define PROTO_NAMES_H

/*
 * The names that a model is written with. No value shares one with another in its graph or a graph around it, and no
 * node with another in its graph. Ports come first; otherwise the one made first keeps a name, and the rest get "_N".
 */

#include "graph/graph.h"
#include "graph/table.h"

typedef struct {
    const char **values, **nodes; /* by id */
    Table outputs;                /* Graph -> the names of its outputs */
} Names;

void names_assign(Arena *arena, const Model *model, Names *names);
/* Where this is not the very name of the output's value, an Identity has to give it. */
const char *names_of_output(const Names *names, const Graph *graph, size_t index);

#endif
