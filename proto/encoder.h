#ifndef PROTO_ENCODER_H
#define PROTO_ENCODER_H

/*
 * Writes a message of any size piece by piece. A length comes before its content, so the same calls run twice: once
 * to measure, and once to write. After a failure the calls do nothing, and `status` tells of it.
 */

#include "graph/tensor.h"
#include "proto/model_file.h"
#include "proto/output_file.h"
#include "proto/source.h"

typedef struct {
    OutputFile *file; /* NULL while measuring */
    uint64_t size;
} Stream;

typedef struct {
    Arena *arena;
    Stream message, data;
    const char *data_location;  /* NULL if all tensors stay in the message */
    const SaveOptions *options; /* may be NULL */
    uint64_t measured_size;     /* of both streams */
    VECTOR(uint32_t) lengths;   /* of the nested messages, in the order in which they open */
    size_t next_length;
    Status status;
    Error *err;
} Encoder;

typedef struct {
    size_t index;
    uint64_t start;
} Nest;

void encoder_start_measuring(Encoder *encoder, const char *data_location);
/* Without a `data` file, that one is taken to be written already. */
void encoder_start_writing(Encoder *encoder, OutputFile *message, OutputFile *data);

/* The calls between these two make up a message in the field `number`. */
Nest encode_open(Encoder *encoder, uint32_t number);
void encode_close(Encoder *encoder, Nest nest);

/* Adds a message's fields to the open one. */
void encode_fields(Encoder *encoder, const ProtobufCMessage *message);
void encode_message(Encoder *encoder, uint32_t number, const ProtobufCMessage *message);
void encode_bytes(Encoder *encoder, uint32_t number, const void *bytes, size_t size);
void encode_text(Encoder *encoder, uint32_t number, const char *text);
void encode_entry(Encoder *encoder, uint32_t number, const char *key, const char *value);
/* Copies whole fields from a source. */
void encode_copy(Encoder *encoder, Wire *wire, Span fields);
void encode_raw_data(Encoder *encoder, const Tensor *tensor);
/* Appends a tensor to the data file, and returns where. */
uint64_t encode_external_data(Encoder *encoder, const Tensor *tensor);

/* The rest are in save_tensor.c. */

/* The fields of a TensorProto. `name` may be NULL. */
void encode_tensor_fields(Encoder *encoder, const char *name, const Tensor *tensor);
void encode_tensor(Encoder *encoder, uint32_t number, const char *name, const Tensor *tensor);
/* Passes through the fields that were not taken. Takes NULL. */
void encode_extras(Encoder *encoder, const Extras *extras);
/* The same for a message that may have tensors in such fields, whose external data has to come along. */
void encode_extras_with_tensors(Encoder *encoder, const Extras *extras, const ProtobufCMessageDescriptor *descriptor);

#endif
