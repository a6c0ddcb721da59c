#ifndef PROTO_WRITER_H
#define PROTO_WRITER_H

#include "proto/encoder.h"
#include "proto/names.h"
#include "proto/size_names.h"

typedef struct {
    Encoder encoder;
    const Model *model;
    Arena *scratch; /* reset for each declaration */
    Names names;
    SizeNames sizes;
    int64_t ir_version;
} Writer;

void writer_start(Writer *writer, Arena *arena, const Model *model, Error *err);
/* One pass of the encoder over the whole model. */
Status write_model(Writer *writer);

#endif
