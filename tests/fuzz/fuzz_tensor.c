/* Reads a tensor file. What was read must come back the same from either format. */

#include "tests/fuzz/harness.h"

#include "graph/recipe.h"
#include "proto/schema.h"
#include "proto/tensor_file.h"

const ProtobufCMessageDescriptor *const fuzzed_message = &onnx__tensor_proto__descriptor;

Status fuzz_file(Arena *arena, const char *path, uint64_t choices, Error *err)
{
    TensorFile first, second;
    TRY(tensor_file_read(arena, path, &first, err));
    TensorFormat format = choose(&choices, 2) ? TENSOR_FORMAT_NPY : TENSOR_FORMAT_PB;
    const char *copy = scratch_path(arena, "copy");
    TRY(tensor_file_write(arena, copy, format, first, err));
    if (tensor_file_read(arena, copy, &second, err) != OK)
        report_finding("our own file is refused", err->message);
    bool widened = format == TENSOR_FORMAT_NPY && first.tensor->dtype == DTYPE_BFLOAT16;
    if (!widened && !tensor_same(first.tensor, second.tensor))
        report_finding("a tensor came back changed", dtype_name(first.tensor->dtype));
    return OK;
}
