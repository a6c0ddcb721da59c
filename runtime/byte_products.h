#ifndef RUNTIME_BYTE_PRODUCTS_H
#define RUNTIME_BYTE_PRODUCTS_H

#include "graph/graph.h"

/* A MatMulInteger that has no weight, and whose sums are cast to float32, becomes a product of floats. */
Status spell_byte_products(Graph *graph, Error *err);

#endif
