/* Checks that a weight fits the new type by streaming it, so that none is ever in memory whole. */

#include "graph/recipe.h"
#include "optimizer/precision/convert.h"

#include <string.h>

enum { CHUNK = 4096, FLOAT32_MAGNITUDE_BITS = 0x7fffffff, FLOAT32_INFINITY_BITS = 0x7f800000 };

#define SMALLEST_NORMAL_FLOAT16 0x1p-14

typedef struct {
    DType dtype;
    int32_t largest; /* the bits of the largest finite magnitude, which are ordered as the floats are */
} Scan;

static Status scan_bytes(void *context, const void *bytes, size_t size, Error *err)
{
    (void)err;
    Scan *scan = context;
    const size_t element_size = dtype_size(scan->dtype), count = size / element_size;
    int32_t largest = scan->largest;
    for (size_t done = 0; done < count; done += CHUNK) {
        /* A whole chunk each time, so that the compiler can vectorise the loop. */
        int32_t chunk[CHUNK];
        const size_t taken = count - done < CHUNK ? count - done : CHUNK;
        convert_elements(scan->dtype, (const char *)bytes + done * element_size, DTYPE_FLOAT32, chunk, (int64_t)taken);
        memset(chunk + taken, 0, (CHUNK - taken) * sizeof *chunk);
        for (size_t i = 0; i < CHUNK; i++) {
            const int32_t magnitude = chunk[i] & FLOAT32_MAGNITUDE_BITS;
            const int32_t finite = magnitude < FLOAT32_INFINITY_BITS ? magnitude : 0;
            largest = finite > largest ? finite : largest;
        }
    }
    scan->largest = largest;
    return OK;
}

Status largest_magnitude(Rewrite *rw, const Tensor *tensor, float *largest)
{
    Scan scan = {tensor->dtype};
    Arena *scratch = arena_create_child(rw->scratch);
    const Status status = tensor_stream(scratch, tensor, scan_bytes, &scan, rw->err);
    arena_destroy(scratch);
    memcpy(largest, &scan.largest, sizeof *largest);
    return status;
}

Status check_weight_fits(const Conversion *conversion, const Value *weight, float largest)
{
    const DType dtype = conversion->dtype;
    if (largest > dtype_max(dtype))
        return fail(conversion->rw->err, BAD_MODEL,
                    "weight \"%.200s\" does not fit %s: it holds a magnitude of %g, and the type ends at %g. %s",
                    weight->name, dtype_name(dtype), largest, dtype_max(dtype),
                    dtype == DTYPE_FLOAT16 ? "Use --dtype bf16, or leave --dtype out" : "Leave --dtype out");
    if (dtype == DTYPE_FLOAT16 && weight->type.rank >= 2 && largest > 0 && largest < SMALLEST_NORMAL_FLOAT16)
        report_note(conversion->rw,
                    "Weight \"%.200s\" is so small that float16 keeps few of its digits. --dtype bf16 keeps more.",
                    weight->name);
    return OK;
}
