/* The inner loops that copy and convert elements. */

#include "ops/eval.h"

#include <string.h>

enum { CHUNK = 256 };

#define CAST_LOOP(from_dtype, From, to_dtype, To, expression)                                                          \
    if (from == (from_dtype) && to == (to_dtype)) {                                                                    \
        for (int64_t i = 0; i < count; i++) {                                                                          \
            From x = ((const From *)source)[i];                                                                        \
            ((To *)target)[i] = (To)(expression);                                                                      \
        }                                                                                                              \
        return;                                                                                                        \
    }

void cast_elements(DType from, const void *source, DType to, void *target, int64_t count)
{
    CAST_LOOP(DTYPE_FLOAT32, float, DTYPE_FLOAT64, double, x)
    CAST_LOOP(DTYPE_FLOAT64, double, DTYPE_FLOAT32, float, x)
    CAST_LOOP(DTYPE_FLOAT32, float, DTYPE_BOOL, uint8_t, x != 0)
    CAST_LOOP(DTYPE_INT64, int64_t, DTYPE_BOOL, uint8_t, x != 0)
    CAST_LOOP(DTYPE_INT64, int64_t, DTYPE_INT32, int32_t, x)
    CAST_LOOP(DTYPE_INT64, int64_t, DTYPE_FLOAT32, float, x)
    CAST_LOOP(DTYPE_INT32, int32_t, DTYPE_INT64, int64_t, x)
    CAST_LOOP(DTYPE_INT32, int32_t, DTYPE_FLOAT32, float, x)
    CAST_LOOP(DTYPE_BOOL, uint8_t, DTYPE_INT64, int64_t, x != 0)
    CAST_LOOP(DTYPE_BOOL, uint8_t, DTYPE_FLOAT32, float, x != 0)
    convert_elements(from, source, to, target, count);
}

/* Inlined with a constant size, the memcpy is one move. */
static inline void copy_strided(size_t size, const char *source, int64_t source_step, char *target, int64_t target_step,
                                int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(target + i * target_step * (int64_t)size, source + i * source_step * (int64_t)size, size);
}

void copy_elements(size_t size, const void *source, int64_t source_step, void *target, int64_t target_step,
                   int64_t count)
{
    if (count <= 0)
        return;
    if (source_step == 1 && target_step == 1)
        memmove(target, source, (size_t)count * size);
    else if (size == sizeof(uint8_t))
        copy_strided(sizeof(uint8_t), source, source_step, target, target_step, count);
    else if (size == sizeof(uint16_t))
        copy_strided(sizeof(uint16_t), source, source_step, target, target_step, count);
    else if (size == sizeof(uint32_t))
        copy_strided(sizeof(uint32_t), source, source_step, target, target_step, count);
    else if (size == sizeof(uint64_t))
        copy_strided(sizeof(uint64_t), source, source_step, target, target_step, count);
    else
        copy_strided(size, source, source_step, target, target_step, count);
}

void read_elements(const Tensor *tensor, int64_t first, int64_t step, int64_t count, DType dtype, void *buffer)
{
    if (count <= 0)
        return;
    if (step == 1) {
        cast_elements(tensor->dtype, element_at(tensor, first), dtype, buffer, count);
        return;
    }
    if (dtype == tensor->dtype) {
        copy_elements(dtype_size(dtype), element_at(tensor, first), step, buffer, 1, count);
        return;
    }
    _Alignas(double) char dense[CHUNK * sizeof(double)];
    for (int64_t done = 0; done < count; done += CHUNK) {
        int64_t part = count - done < CHUNK ? count - done : CHUNK;
        copy_elements(dtype_size(tensor->dtype), element_at(tensor, first + done * step), step, dense, 1, part);
        cast_elements(tensor->dtype, dense, dtype, (char *)buffer + done * dtype_size(dtype), part);
    }
}

void write_elements(Tensor *tensor, int64_t first, int64_t step, int64_t count, DType dtype, const void *buffer)
{
    if (step == 1 && count > 0) {
        cast_elements(dtype, buffer, tensor->dtype, element_at(tensor, first), count);
        return;
    }
    _Alignas(double) char dense[CHUNK * sizeof(double)];
    for (int64_t done = 0; done < count; done += CHUNK) {
        int64_t part = count - done < CHUNK ? count - done : CHUNK;
        cast_elements(dtype, (const char *)buffer + done * dtype_size(dtype), tensor->dtype, dense, part);
        copy_elements(dtype_size(tensor->dtype), dense, 1, element_at(tensor, first + done * step), step, part);
    }
}
