#include "proto/port.h"

#include <string.h>

typedef Onnx__TensorShapeProto__Dimension Dimension;

static const FieldSet declaring_fields = FIELD(VALUE_INFO_NAME) | FIELD(VALUE_INFO_TYPE);

static Onnx__TypeProto__Tensor *tensor_type_of(const Onnx__ValueInfoProto *info)
{
    return info->type && info->type->value_case == ONNX__TYPE_PROTO__VALUE_TENSOR_TYPE ? info->type->tensor_type : NULL;
}

/* Its strings point into `info`. */
static Port port_of(const Onnx__ValueInfoProto *info)
{
    const Onnx__TypeProto__Tensor *type = tensor_type_of(info);
    Port port = {or_empty(info->name), type && type->elem_type > 0 ? (DType)type->elem_type : DTYPE_UNKNOWN,
                 RANK_UNKNOWN};
    if (!type || !type->shape || type->shape->n_dim > MAX_RANK)
        return port;
    port.rank = (int)type->shape->n_dim;
    for (int i = 0; i < port.rank; i++) {
        const Dimension *dim = type->shape->dim[i];
        bool is_fixed = dim->value_case == ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_VALUE && dim->dim_value >= 0;
        bool is_named = dim->value_case == ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_PARAM && dim->dim_param[0];
        port.sizes[i] = is_fixed ? dim->dim_value : -1;
        port.size_names[i] = is_named ? dim->dim_param : NULL;
    }
    return port;
}

Status load_port(Source *source, Arena *scratch, Span message, Port *port, Error *err)
{
    Onnx__ValueInfoProto info;
    TRY(wire_unpack(scratch, &source->wire, message, &onnx__value_info_proto__descriptor, declaring_fields, &info,
                    err));
    *port = port_of(&info);
    if (!port->name[0])
        return fail(err, BAD_MODEL, "an input or output of a graph has no name");
    port->name = arena_strdup(source->arena, port->name);
    for (int i = 0; i < port->rank; i++)
        if (port->size_names[i])
            port->size_names[i] = arena_strdup(source->arena, port->size_names[i]);
    port->extras = extras_create(source, message, declaring_fields);
    return OK;
}

Type load_recorded_type(Source *source, Arena *scratch, Span message, uint8_t *ones)
{
    Onnx__ValueInfoProto info;
    Error ignored;
    if (wire_unpack(scratch, &source->wire, message, &onnx__value_info_proto__descriptor, FIELD(VALUE_INFO_TYPE), &info,
                    &ignored) != OK)
        return type_unknown();
    Port port = port_of(&info);
    Type type = {port.dtype, port.rank};
    for (int i = 0; i < type.rank; i++) {
        type.dims[i] = dim_of(-1);
        *ones |= (uint8_t)((port.sizes[i] == 1) << i);
    }
    return type;
}

static bool same_shape(const Port *a, const Port *b)
{
    if (a->rank != b->rank)
        return false;
    for (int i = 0; i < a->rank; i++)
        if (a->sizes[i] != b->sizes[i] || strcmp(or_empty(a->size_names[i]), or_empty(b->size_names[i])) != 0)
            return false;
    return true;
}

static Onnx__TensorShapeProto *shape_of(Arena *arena, const Port *port)
{
    if (port->rank == RANK_UNKNOWN)
        return NULL;
    Onnx__TensorShapeProto *shape = NEW(arena, Onnx__TensorShapeProto);
    onnx__tensor_shape_proto__init(shape);
    shape->n_dim = (size_t)port->rank;
    shape->dim = NEW_ARRAY(arena, Dimension *, shape->n_dim);
    for (int i = 0; i < port->rank; i++) {
        Dimension *dim = shape->dim[i] = NEW(arena, Dimension);
        onnx__tensor_shape_proto__dimension__init(dim);
        if (port->sizes[i] >= 0) {
            dim->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_VALUE;
            dim->dim_value = port->sizes[i];
        } else if (port->size_names[i]) {
            dim->value_case = ONNX__TENSOR_SHAPE_PROTO__DIMENSION__VALUE_DIM_PARAM;
            dim->dim_param = (char *)port->size_names[i];
        }
    }
    return shape;
}

static void update_type(Arena *arena, Onnx__ValueInfoProto *info, const Port *port)
{
    Port declared = port_of(info);
    if (!tensor_type_of(info)) {
        info->type = NEW(arena, Onnx__TypeProto);
        onnx__type_proto__init(info->type);
        info->type->value_case = ONNX__TYPE_PROTO__VALUE_TENSOR_TYPE;
        info->type->tensor_type = NEW(arena, Onnx__TypeProto__Tensor);
        onnx__type_proto__tensor__init(info->type->tensor_type);
    }
    Onnx__TypeProto__Tensor *type = info->type->tensor_type;
    type->has_elem_type = true;
    type->elem_type = (int32_t)port->dtype;
    if (!same_shape(&declared, port))
        type->shape = shape_of(arena, port);
}

static void save_declaration(Encoder *encoder, uint32_t number, const Onnx__ValueInfoProto *info, const Extras *extras)
{
    Nest nest = encode_open(encoder, number);
    encode_fields(encoder, &info->base);
    if (extras)
        encode_extras(encoder, &(Extras){extras->source, extras->message, declaring_fields});
    encode_close(encoder, nest);
}

void save_port(Encoder *encoder, Arena *scratch, uint32_t number, const char *name, const Port *port)
{
    const Extras *extras = port->extras;
    Onnx__ValueInfoProto info = ONNX__VALUE_INFO_PROTO__INIT;
    if (extras && encoder->status == OK)
        encoder->status = wire_unpack(scratch, &extras->source->wire, extras->message,
                                      &onnx__value_info_proto__descriptor, declaring_fields, &info, encoder->err);
    info.name = (char *)name;
    if (port->dtype != DTYPE_UNKNOWN)
        update_type(scratch, &info, port);
    save_declaration(encoder, number, &info, extras);
}

void save_inferred(Encoder *encoder, Arena *scratch, uint32_t number, const char *name, const Port *port,
                   const Extras *record)
{
    Onnx__ValueInfoProto info = ONNX__VALUE_INFO_PROTO__INIT;
    info.name = (char *)name;
    update_type(scratch, &info, port);
    save_declaration(encoder, number, &info, record);
}
