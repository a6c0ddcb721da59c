#ifndef PLUGIN_BORDER_H
#define PLUGIN_BORDER_H

/*
 * The optimizer sees one part of the host's graph. A node of an unknown operator stands for the rest at each shared
 * port, so that what the host computes from a result reads its padding, and what comes from the host declares none.
 */

#include "graph/graph.h"
#include "graph/table.h"

/* `shared` has the names of those ports. */
void close_border(Graph *graph, const Table *shared);
/* Removes those nodes again, and gives the ports the types that `before`, a copy of the graph, has. */
void open_border(Graph *graph, const Graph *before);

#endif
