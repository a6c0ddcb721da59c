/* Tensors, and the fields that pass through, which may hold tensors too. */

#include "proto/encoder.h"

#include "proto/load_tensor.h"

#include <inttypes.h>
#include <stdio.h>

static void encode_number_entry(Encoder *encoder, const char *key, uint64_t number)
{
    char text[sizeof "18446744073709551615"];
    snprintf(text, sizeof text, "%" PRIu64, number);
    encode_entry(encoder, TENSOR_EXTERNAL_DATA, key, text);
}

static void encode_elements(Encoder *encoder, const Tensor *tensor)
{
    if (!encoder->data_location || tensor_bytes(tensor) <= SMALL_TENSOR_BYTES) {
        encode_raw_data(encoder, tensor);
        return;
    }
    encode_entry(encoder, TENSOR_EXTERNAL_DATA, "location", encoder->data_location);
    encode_number_entry(encoder, "offset", encode_external_data(encoder, tensor));
    encode_number_entry(encoder, "length", tensor_bytes(tensor));
    Onnx__TensorProto flag = ONNX__TENSOR_PROTO__INIT;
    flag.has_data_location = true;
    flag.data_location = ONNX__TENSOR_PROTO__DATA_LOCATION__EXTERNAL;
    encode_fields(encoder, &flag.base);
}

static void encode_attribute_strings(Encoder *encoder, const Extras *attribute, uint32_t number)
{
    Wire *wire = &attribute->source->wire;
    if (number == ATTR_STRINGS) {
        FOR_EACH_NUMBERED (text, wire, attribute->message, number)
            encode_bytes(encoder, TENSOR_STRING_DATA, text.payload.bytes, text.payload.size);
        return;
    }
    /* A single field is empty if it is absent, and the last counts if it is repeated. */
    Field text;
    wire_count(wire, attribute->message, number, &text);
    encode_bytes(encoder, TENSOR_STRING_DATA, text.payload.bytes, text.payload.size);
}

void encode_tensor_fields(Encoder *encoder, const char *name, const Tensor *tensor)
{
    Onnx__TensorProto header = ONNX__TENSOR_PROTO__INIT;
    header.n_dims = (size_t)tensor->rank;
    header.dims = (int64_t *)tensor->dims;
    header.has_data_type = true;
    header.data_type = (int32_t)tensor->dtype;
    header.name = (char *)name;
    encode_fields(encoder, &header.base);

    const TensorExtras *kept = tensor->extras;
    if (dtype_bits(tensor->dtype))
        encode_elements(encoder, tensor);
    else if (kept && kept->bytes)
        encode_elements(encoder, kept->bytes);
    if (kept && kept->strings_field)
        encode_attribute_strings(encoder, &kept->extras, kept->strings_field);
    else if (kept)
        encode_extras(encoder, &kept->extras);
}

void encode_tensor(Encoder *encoder, uint32_t number, const char *name, const Tensor *tensor)
{
    Nest nest = encode_open(encoder, number);
    encode_tensor_fields(encoder, name, tensor);
    encode_close(encoder, nest);
}

static bool may_hold_tensors(const ProtobufCMessageDescriptor *descriptor)
{
    return descriptor == &onnx__sparse_tensor_proto__descriptor ||
           descriptor == &onnx__training_info_proto__descriptor || descriptor == &onnx__graph_proto__descriptor ||
           descriptor == &onnx__node_proto__descriptor || descriptor == &onnx__attribute_proto__descriptor;
}

static void move_tensor(Encoder *encoder, Source *source, const Field *field)
{
    const char *name = "";
    const Tensor *tensor = NULL;
    if (encoder->status == OK)
        encoder->status = load_tensor(source, field->payload, &name, &tensor, encoder->err);
    if (encoder->status == OK)
        encode_tensor(encoder, field->number, name[0] ? name : NULL, tensor);
}

void encode_extras_with_tensors(Encoder *encoder, const Extras *extras, const ProtobufCMessageDescriptor *descriptor)
{
    if (!extras)
        return;
    Wire *wire = &extras->source->wire;
    FOR_EACH_FIELD (field, wire, extras->message) {
        if (field_is_in(&field, extras->taken))
            continue;
        const ProtobufCFieldDescriptor *declared =
            descriptor ? protobuf_c_message_descriptor_get_field(descriptor, field.number) : NULL;
        const void *inner = declared ? declared->descriptor : NULL;
        if (inner == &onnx__tensor_proto__descriptor && wire_count(wire, field.payload, TENSOR_EXTERNAL_DATA, NULL)) {
            move_tensor(encoder, extras->source, &field);
        } else if (may_hold_tensors(inner)) {
            Nest nest = encode_open(encoder, field.number);
            encode_extras_with_tensors(encoder, &(Extras){extras->source, field.payload}, inner);
            encode_close(encoder, nest);
        } else {
            encode_copy(encoder, wire, field.whole);
        }
    }
}

void encode_extras(Encoder *encoder, const Extras *extras)
{
    encode_extras_with_tensors(encoder, extras, NULL);
}
