#ifndef PLUGIN_IMPORT_H
#define PLUGIN_IMPORT_H

/* From the host's graph, which is an object to walk, to a model. */

#include "graph/graph.h"
#include "graph/mapping.h"
#include "graph/table.h"
#include "plugin/host.h"

typedef struct {
    Model *model;
    Table host_nodes; /* Node -> OrtNode */
    Table foreign;    /* the nodes that read or make what is no tensor of numbers */
    VECTOR(const Mapping *) files;
} Imported;

/*
 * With `fused`, the node that stands for the graph, the ports are in that node's order, and the model outlives the
 * host's graph. Without, it borrows the weights.
 */
Status import_graph(Arena *arena, const OrtGraph *graph, const OrtNode *fused, Imported *imported, Error *err);

/* import_attributes.c: all but subgraphs. */
Status import_attributes(const OrtNode *source, Node *node, Error *err);
/* Borrows the elements. */
Status describe_host_tensor(const OrtValue *value, Tensor *tensor, Error *err);

#endif
