#ifndef PROTO_METADATA_H
#define PROTO_METADATA_H

/*
 * An entry of a model's or node's metadata_props becomes a Property, unless it stays in the source and passes through:
 * C strings cannot hold a NUL, and PyTorch's notes on where each node came from would fill more memory than the graph.
 */

#include "graph/graph.h"
#include "proto/encoder.h"

void load_metadata(Source *source, Span message, uint32_t number, Properties *properties);
/* `extras` may be NULL. */
void save_metadata(Encoder *encoder, uint32_t number, const Properties *properties, const Extras *extras);

#endif
