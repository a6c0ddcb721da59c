#include "proto/tensor_file.h"

#include "graph/recipe.h"
#include "proto/encoder.h"
#include "proto/limits.h"
#include "proto/load_tensor.h"
#include "proto/npy.h"

#include <string.h>

static Status append_to_memory(void *context, const void *bytes, size_t size, Error *err)
{
    (void)err;
    char **end = context;
    *end = mempcpy(*end, bytes, size);
    return OK;
}

static Status read_source(Arena *arena, Source *source, TensorFile *file, Error *err)
{
    file->name = "";
    if (npy_recognise(source->wire.file))
        return npy_read(arena, source->wire.file, &file->tensor, err);

    const char *name;
    const Tensor *stored;
    TRY(source_check(source, &onnx__tensor_proto__descriptor, err));
    TRY(load_tensor(source, wire_whole_file(&source->wire), &name, &stored, err));
    if (!dtype_bits(stored->dtype))
        return fail(err, UNSUPPORTED, "holds a tensor of %s type, which is not supported", dtype_name(stored->dtype));
    Tensor *tensor = arena_copy(arena, stored, sizeof *stored);
    tensor->extras = NULL;
    TRY(tensor_allocate(arena, tensor, err));
    char *end = tensor->data;
    *file = (TensorFile){arena_strdup(arena, name), tensor};
    return tensor_stream(source->arena, stored, append_to_memory, &end, err);
}

Status tensor_file_read(Arena *arena, const char *path, TensorFile *file, Error *err)
{
    Arena *scratch = arena_create_child(arena);
    Source *source;
    Status status = source_open(scratch, path, &source, err);
    if (status == OK)
        status = read_source(arena, source, file, err);
    arena_destroy(scratch);
    if (status == BAD_MODEL)
        err->status = BAD_INPUT;
    return status == OK ? OK : add_context(err, "%s", path);
}

static Status write_npy(Arena *arena, const char *path, const Tensor *tensor, Error *err)
{
    if (tensor->dtype == DTYPE_BFLOAT16)
        tensor = tensor_converted(arena, tensor, DTYPE_FLOAT32);
    const char *header;
    size_t header_size;
    if (npy_header(arena, tensor, &header, &header_size, err) != OK)
        return add_context(err, "%s", path);
    OutputFile *output;
    TRY(output_open(arena, path, header_size + tensor_bytes(tensor), &output, err));
    TRY(output_write(output, header, header_size, err));
    TRY(tensor_stream(arena, tensor, output_write, output, err));
    return output_commit(output, err);
}

static Status write_pb(Arena *arena, const char *path, TensorFile file, Error *err)
{
    Encoder encoder = {arena, .err = err};
    encode_tensor_fields(&encoder, file.name, file.tensor);
    if (encoder.message.size > MAX_WRITTEN_BYTES)
        return fail(err, UNSUPPORTED, "%s: the tensor passes protobuf's limit of 2 GB; use .npy files", path);
    OutputFile *output;
    TRY(output_open(arena, path, encoder.message.size, &output, err));
    encoder_start_writing(&encoder, output, NULL);
    encode_tensor_fields(&encoder, file.name, file.tensor);
    TRY(encoder.status);
    return output_commit(output, err);
}

Status tensor_file_write(Arena *arena, const char *path, TensorFormat format, TensorFile file, Error *err)
{
    Arena *scratch = arena_create_child(arena);
    Status status =
        format == TENSOR_FORMAT_NPY ? write_npy(scratch, path, file.tensor, err) : write_pb(scratch, path, file, err);
    arena_destroy(scratch);
    return status;
}
