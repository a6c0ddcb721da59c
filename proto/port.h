#ifndef PROTO_PORT_H
#define PROTO_PORT_H

/* Ports and ValueInfoProto. */

#include "graph/graph.h"
#include "proto/encoder.h"

Status load_port(Source *source, Arena *scratch, Span message, Port *port, Error *err);
/* The element type and rank that a ValueInfoProto records, with every size -1. `ones` gets a bit for each 1. */
Type load_recorded_type(Source *source, Arena *scratch, Span message, uint8_t *ones);
/* Writes the declaration that was loaded, changed only where the port's type or shape now differs from it. */
void save_port(Encoder *encoder, Arena *scratch, uint32_t number, const char *name, const Port *port);
/* Writes what was inferred of a value, with the notes but not the type of its `record`, which may be NULL. */
void save_inferred(Encoder *encoder, Arena *scratch, uint32_t number, const char *name, const Port *port,
                   const Extras *record);

#endif
