#include "runtime/cpu/floats.h"

#include "ops/eval.h"

enum { CONVERSION_PART = 1 << 14 };

bool computes_as_float(DType dtype)
{
    return dtype_is_float(dtype) && dtype != DTYPE_FLOAT64;
}

bool accepts_floats(const Call *call)
{
    return computes_as_float(call->in[0]->dtype) && computes_as_float(call->out[0]->dtype);
}

FloatReader float_reader(const Simd *simd, const View *view, const View *shape)
{
    View expanded = view_expanded(view, shape->rank, shape->dims);
    FloatReader reader = {simd, {.dtype = view->dtype, .data = view_data(view)}, 1, {1}, {1}};
    for (int axis = 0; axis < expanded.rank; axis++) {
        int64_t size = expanded.dims[axis], stride = expanded.strides[axis];
        int last = reader.rank - 1;
        if (size == 1)
            continue;
        if (reader.dims[last] != 1 && reader.strides[last] != size * stride)
            reader.dims[last = reader.rank++] = 1;
        reader.dims[last] *= size;
        reader.strides[last] = stride;
    }
    return reader;
}

static int64_t offset_of(const FloatReader *reader, int64_t index)
{
    int64_t offset = 0;
    for (int axis = reader->rank - 1; axis > 0; axis--) {
        offset += index % reader->dims[axis] * reader->strides[axis];
        index /= reader->dims[axis];
    }
    return offset + index * reader->strides[0];
}

static void read_piece(const FloatReader *reader, int64_t offset, int64_t step, int64_t count, float *target)
{
    if (step > 1) {
        read_elements(&reader->elements, offset, step, count, DTYPE_FLOAT32, target);
        return;
    }
    reader->simd->widen(reader->elements.dtype, element_at(&reader->elements, offset), target, step ? count : 1);
    if (!step)
        reader->simd->fill(target[0], target, count);
}

const float *reader_run(const FloatReader *reader, int64_t first, int64_t count, float *buffer)
{
    int64_t length = reader->dims[reader->rank - 1], step = reader->strides[reader->rank - 1];
    for (int64_t done = 0, piece; done < count; done += piece) {
        int64_t offset = offset_of(reader, first + done);
        piece = part_at((first + done) % length, length, count - done);
        if (piece == count && step == 1 && reader->elements.dtype == DTYPE_FLOAT32)
            return element_at(&reader->elements, offset);
        read_piece(reader, offset, step, piece, buffer + done);
    }
    return buffer;
}

float *writer_begin(const View *target, int64_t first, float *buffer)
{
    return target->dtype == DTYPE_FLOAT32 ? (float *)view_data(target) + first : buffer;
}

void writer_end(const Simd *simd, const View *target, int64_t first, int64_t count, const float *values)
{
    void *place = (char *)view_data(target) + first * (int64_t)dtype_size(target->dtype);
    if (place != values)
        simd->narrow(values, target->dtype, place, count);
}

typedef struct {
    FloatReader reader;
    const View *target;
    float *values;
    int64_t count;
} Conversion;

static void widen_part(const void *context, int64_t index, int worker)
{
    const Conversion *conversion = context;
    int64_t first = index * CONVERSION_PART, count = part_at(first, conversion->count, CONVERSION_PART);
    float *target = conversion->values + first;
    const float *run = reader_run(&conversion->reader, first, count, target);
    if (run != target)
        conversion->reader.simd->widen(DTYPE_FLOAT32, run, target, count);
    (void)worker;
}

static void narrow_part(const void *context, int64_t index, int worker)
{
    const Conversion *conversion = context;
    int64_t first = index * CONVERSION_PART, count = part_at(first, conversion->count, CONVERSION_PART);
    writer_end(conversion->reader.simd, conversion->target, first, count, conversion->values + first);
    (void)worker;
}

static void convert(const Cpu *cpu, const View *view, float *values, Task *task)
{
    Conversion conversion = {float_reader(cpu->simd, view, view), view, values, view_count(view)};
    thread_pool_run(cpu->threads, parts_of(conversion.count, CONVERSION_PART), (double)conversion.count, task,
                    &conversion);
}

const float *cpu_floats(const Call *call, const View *view)
{
    if (view->dtype == DTYPE_FLOAT32 && view_is_dense(view) && view_count(view) > 0)
        return view_data(view);
    float *values = cpu_take(call, view_count(view));
    if (values && view_count(view) > 0)
        convert(call->backend, view, values, widen_part);
    return values;
}

Status cpu_optional_floats(const Call *call, int index, const float **floats)
{
    const View *view = call_input(call, index);
    *floats = view ? cpu_floats(call, view) : NULL;
    return view && !*floats ? OUT_OF_MEMORY : OK;
}

float *cpu_staging(const Call *call, const View *target)
{
    return target->dtype == DTYPE_FLOAT32 ? view_data(target) : cpu_take(call, view_count(target));
}

void cpu_store(const Call *call, const float *values, const View *target)
{
    if (values != view_data(target))
        convert(call->backend, target, (float *)values, narrow_part);
}

ByteScale byte_scale_of(const View *bytes, const View *scale, const View *zero)
{
    return (ByteScale){scale ? (float)load_double(scale->dtype, view_data(scale), 0) : 1,
                       zero ? (int32_t)load_integer(zero->dtype, view_data(zero), 0) : 0, bytes->dtype == DTYPE_INT8};
}

const Tensor *const *input_tensors(const Call *call)
{
    size_t count = (size_t)call->node->input_count;
    Tensor *tensors = NEW_ARRAY(call->scratch, Tensor, count);
    const Tensor **in = NEW_ARRAY(call->scratch, const Tensor *, count);
    for (size_t i = 0; i < count; i++) {
        if (call->in[i]) {
            tensors[i] = view_tensor(call->in[i]);
            in[i] = &tensors[i];
        }
    }
    return in;
}
