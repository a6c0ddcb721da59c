#ifndef PROTO_SOURCE_H
#define PROTO_SOURCE_H

/* A file being read, with the data files that it names. It lives as long as what was loaded from it. */

#include "graph/table.h"
#include "graph/tensor.h"
#include "proto/wire.h"

typedef struct {
    Arena *arena;
    Wire wire;
    const char *entry, *resolved;  /* its own place, before and after following a link */
    Table data_files;              /* location -> Mapping */
    Table data_places;             /* every place of a data file, in both senses -> its location */
    VECTOR(const Mapping *) files; /* the model's own, and its data files */
    uint64_t densified_bytes;
    int64_t opset; /* of the default domain, as loaded */
} Source;

/* Behind every `extras`: a message in the source, whose fields pass through unless they were `taken`. */
typedef struct {
    Source *source;
    Span message;
    FieldSet taken;
} Extras;

/* Behind a Tensor's. */
typedef struct {
    Extras extras;
    const Tensor *bytes;    /* the raw data of an element type that we do not know, or NULL */
    uint32_t strings_field; /* if the message is a Constant's attribute, its field with the strings; otherwise 0 */
} TensorExtras;

Status source_open(Arena *arena, const char *path, Source **source, Error *err);
/* Checks the whole file as one message of this type, and says what it is if it is something else. */
Status source_check(Source *source, const ProtobufCMessageDescriptor *descriptor, Error *err);
/* Maps the data file at a location, which must stay inside the source's folder. */
Status source_map_data(Source *source, const char *location, const Mapping **file, Error *err);

const Extras *extras_create(Source *source, Span message, FieldSet taken);
/* False if every field is taken. */
bool extras_needed(Source *source, Span message, FieldSet taken);

#endif
