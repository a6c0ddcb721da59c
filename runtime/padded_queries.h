#ifndef RUNTIME_PADDED_QUERIES_H
#define RUNTIME_PADDED_QUERIES_H

/* Which of a decoder's attention nodes have padded queries whose results nothing needs. */

#include "graph/graph.h"

/* Marks those that share their padding with the first such node, and returns that one, or NULL. */
Node *mark_padded_queries(Graph *graph);
/* Of a marked node: its bias is 0 for real keys and hides the others. Without a bias, its lengths end each row. */
bool spares_padded_queries(const Node *node);

/* A marked node whose queries, new keys, new values and results leave the padding out. */
void give_real_tokens(Node *node);
bool takes_real_tokens(const Node *node);

#endif
