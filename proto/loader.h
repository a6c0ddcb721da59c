#ifndef PROTO_LOADER_H
#define PROTO_LOADER_H

/* What the load_*.c files share. */

#include "graph/graph.h"
#include "proto/load_tensor.h"

typedef struct {
    Source *source;
    Wire *wire;
    Model *model;
    Arena *scratch;   /* for unpacked messages: reset at any node or attribute, so also by loading a subgraph */
    Table *spellings; /* operator and attribute names, each stored once */
    bool uses_default_domain;
    bool node_named; /* in the error on its way out */
} Loader;

/* The names that a graph defines. */
typedef struct Scope {
    const struct Scope *outer;
    Graph *graph;
    Table values;
} Scope;

/* Both fill an empty graph. */
Status load_graph(Loader *loader, Span message, const Scope *outer, Graph *graph, Error *err);
Status load_function_body(Loader *loader, Span message, Graph *body, Error *err);

/* Loads the attributes in the field `number` of a node or a function. */
Status load_attributes(Loader *loader, Span message, uint32_t number, const Scope *scope, Attributes *attributes,
                       Error *err);
/* The value of a Constant node. NULL if a function's caller gives it. */
Status load_constant(Loader *loader, Span node, const Tensor **tensor, Error *err);

/* Both take NULL. The second gives DOMAIN_ONNX for either name of the default domain. */
const char *load_spelling(Loader *loader, const char *text);
const char *load_domain(Loader *loader, const char *text);

#endif
