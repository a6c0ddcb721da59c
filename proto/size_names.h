#ifndef PROTO_SIZE_NAMES_H
#define PROTO_SIZE_NAMES_H

/*
 * Names for symbolic sizes in value_info. ONNX Runtime shares buffers between values whose sizes have the same names,
 * so one name must never stand for two sizes, as an exporter's often does.
 */

#include "graph/graph.h"
#include "graph/table.h"

typedef struct {
    Table by_size;  /* Dim -> name */
    Table declared; /* a name in the graph's ports -> the Dim it stands for */
    size_t made_up;
} SizeNames;

void size_names_start(Arena *arena, const Graph *graph, SizeNames *names);
/* Declares what is known of a value, whose element type must be. */
Port size_names_describe(SizeNames *names, const Value *value);

#endif
