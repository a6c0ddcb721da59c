#include "proto/encoder.h"

#include "graph/recipe.h"

#include <string.h>

/* Runtimes map external data, and Windows maps only at multiples of 64 KiB. That much is spent on large tensors. */
enum { PAGE_BYTES = 4096, WINDOWS_MAPPING_BYTES = 64 << 10, LARGE_TENSOR_BYTES = 1 << 20 };
enum { COPIED_AT_ONCE = 1 << 20 };

void encoder_start_measuring(Encoder *encoder, const char *data_location)
{
    encoder->message = encoder->data = (Stream){0};
    encoder->data_location = data_location;
    encoder->lengths.count = 0;
}

void encoder_start_writing(Encoder *encoder, OutputFile *message, OutputFile *data)
{
    encoder->measured_size = encoder->message.size + encoder->data.size;
    encoder->message = (Stream){message};
    encoder->data = (Stream){data};
    encoder->next_length = 0;
}

static void put_at(Encoder *encoder, Stream *stream, uint64_t offset, const void *bytes, size_t size)
{
    stream->size += size;
    if (stream->file && encoder->status == OK)
        encoder->status = output_write_at(stream->file, offset, bytes, size, encoder->err);
}

static void put(Encoder *encoder, Stream *stream, const void *bytes, size_t size)
{
    put_at(encoder, stream, stream->size, bytes, size);
}

static void put_varint(Encoder *encoder, uint64_t value)
{
    uint8_t bytes[MAX_VARINT_BYTES];
    put(encoder, &encoder->message, bytes, wire_put_varint(bytes, value));
}

static void put_tag(Encoder *encoder, uint32_t number)
{
    put_varint(encoder, (uint64_t)number << WIRE_TYPE_BITS | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
}

Nest encode_open(Encoder *encoder, uint32_t number)
{
    put_tag(encoder, number);
    if (!encoder->message.file) {
        VECTOR_PUSH(encoder->arena, encoder->lengths, 0);
        return (Nest){encoder->lengths.count - 1, encoder->message.size};
    }
    if (encoder->status == OK && encoder->next_length == encoder->lengths.count)
        encoder->status = fail(encoder->err, IO_ERROR, "the input changed while it was being read");
    if (encoder->status == OK)
        put_varint(encoder, encoder->lengths.items[encoder->next_length]);
    return (Nest){encoder->next_length++, encoder->message.size};
}

void encode_close(Encoder *encoder, Nest nest)
{
    uint64_t length = encoder->message.size - nest.start;
    if (!encoder->message.file) {
        /* A message that does not fit is never written. */
        encoder->lengths.items[nest.index] = (uint32_t)length;
        put_varint(encoder, length);
    } else if (encoder->status == OK && encoder->lengths.items[nest.index] != length) {
        encoder->status = fail(encoder->err, IO_ERROR, "the input changed while it was being read");
    }
}

typedef struct {
    ProtobufCBuffer base;
    Encoder *encoder;
} Appender;

static void append(ProtobufCBuffer *buffer, size_t size, const uint8_t *bytes)
{
    Encoder *encoder = ((Appender *)buffer)->encoder;
    put(encoder, &encoder->message, bytes, size);
}

void encode_fields(Encoder *encoder, const ProtobufCMessage *message)
{
    Appender appender = {{append}, encoder};
    if (encoder->message.file)
        protobuf_c_message_pack_to_buffer(message, &appender.base);
    else
        encoder->message.size += protobuf_c_message_get_packed_size(message);
}

void encode_message(Encoder *encoder, uint32_t number, const ProtobufCMessage *message)
{
    put_tag(encoder, number);
    put_varint(encoder, protobuf_c_message_get_packed_size(message));
    encode_fields(encoder, message);
}

void encode_bytes(Encoder *encoder, uint32_t number, const void *bytes, size_t size)
{
    put_tag(encoder, number);
    put_varint(encoder, size);
    put(encoder, &encoder->message, bytes, size);
}

void encode_text(Encoder *encoder, uint32_t number, const char *text)
{
    encode_bytes(encoder, number, text, strlen(text));
}

void encode_entry(Encoder *encoder, uint32_t number, const char *key, const char *value)
{
    Onnx__StringStringEntryProto entry = ONNX__STRING_STRING_ENTRY_PROTO__INIT;
    entry.key = (char *)key;
    entry.value = (char *)value;
    encode_message(encoder, number, &entry.base);
}

void encode_copy(Encoder *encoder, Wire *wire, Span fields)
{
    for (size_t done = 0; done < fields.size; done += COPIED_AT_ONCE) {
        Span part = {fields.bytes + done, fields.size - done < COPIED_AT_ONCE ? fields.size - done : COPIED_AT_ONCE};
        wire_touch(wire, part);
        put(encoder, &encoder->message, part.bytes, part.size);
    }
}

typedef struct {
    Encoder *encoder;
    Stream *stream;
    uint64_t start;
} Outlet;

static Status put_chunk(void *context, size_t offset, const void *bytes, size_t size, Error *err)
{
    (void)err;
    const Outlet *outlet = context;
    Encoder *encoder = outlet->encoder;
    put_at(encoder, outlet->stream, outlet->start + offset, bytes, size);
    uint64_t done = encoder->message.size + encoder->data.size;
    if (encoder->options && encoder->options->progress && done < encoder->measured_size)
        encoder->options->progress(encoder->options->progress_context, done, encoder->measured_size);
    return encoder->status;
}

static void put_elements(Encoder *encoder, Stream *stream, const Tensor *tensor)
{
    if (!stream->file)
        stream->size += tensor_bytes(tensor);
    else if (encoder->status == OK)
        encoder->status = tensor_stream_placed(encoder->arena, tensor, put_chunk,
                                               &(Outlet){encoder, stream, stream->size}, encoder->err);
}

void encode_raw_data(Encoder *encoder, const Tensor *tensor)
{
    put_tag(encoder, TENSOR_RAW_DATA);
    put_varint(encoder, tensor_bytes(tensor));
    put_elements(encoder, &encoder->message, tensor);
}

uint64_t encode_external_data(Encoder *encoder, const Tensor *tensor)
{
    static const char zeros[PAGE_BYTES];
    size_t alignment = tensor_bytes(tensor) < LARGE_TENSOR_BYTES ? PAGE_BYTES : WINDOWS_MAPPING_BYTES;
    while (encoder->data.size % alignment)
        put(encoder, &encoder->data, zeros, PAGE_BYTES - encoder->data.size % PAGE_BYTES);
    uint64_t offset = encoder->data.size;
    put_elements(encoder, &encoder->data, tensor);
    return offset;
}
