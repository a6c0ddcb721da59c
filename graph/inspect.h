#ifndef GRAPH_INSPECT_H
#define GRAPH_INSPECT_H

/* For finding the pass that broke a graph. */

#include "graph/graph.h"

#include <stdio.h>

/* Fails unless use lists and inputs agree, and every node comes after those that it reads. Skips subgraphs. */
Status graph_check(const Graph *graph, Error *err);

/* A line for each node, with its outputs' types and symbolic shapes. Skips subgraphs. */
void graph_list(const Graph *graph, FILE *file);

#endif
