#include "tests/gpu/attention/buffers.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { HALF_BITS = 16, FLOAT16_DIGITS = 11, BFLOAT16_DIGITS = 8 };
enum { FLOAT16_SIGN = 0x8000, FLOAT16_INFINITY = 0x7c00, FLOAT16_NAN = 0x7e00, FLOAT16_SMALLEST_NORMAL = 0x400 };
/* A float16's bits, moved to a float's places, give its value over 2^112. */
enum { FLOAT16_SHIFT = FLT_MANT_DIG - FLOAT16_DIGITS };
#define FLOAT16_SCALE 0x1p112
#define FLOAT16_STEP 0x1p-24

/* Knuth's linear congruential generator, of which only the upper half is good. */
static uint32_t random_bits(Random *random)
{
    random->state = random->state * 6364136223846793005u + 1442695040888963407u;
    return random->state >> 32;
}

int random_between(Random *random, int low, int high)
{
    return low + (int)(random_bits(random) % (uint32_t)(high - low + 1));
}

bool random_chance(Random *random, int odds)
{
    return random_between(random, 1, odds) == 1;
}

double random_signed(Random *random)
{
    return random_bits(random) * (2.0 / UINT32_MAX) - 1;
}

int random_pick(Random *random, const int *choices, int count)
{
    return choices[random_between(random, 0, count - 1)];
}

size_t type_bytes(AttentionType type)
{
    return type == ATTENTION_FLOAT32 ? sizeof(float) : sizeof(uint16_t);
}

double type_epsilon(AttentionType type)
{
    if (type == ATTENTION_FLOAT32)
        return FLT_EPSILON;
    return ldexp(1, 1 - (type == ATTENTION_FLOAT16 ? FLOAT16_DIGITS : BFLOAT16_DIGITS));
}

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

static uint32_t shift_to_nearest_even(uint32_t bits, int shift)
{
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static uint16_t encode(AttentionType type, double value)
{
    if (type == ATTENTION_BFLOAT16)
        return shift_to_nearest_even((FloatBits){.value = (float)value}.bits, HALF_BITS);
    const uint16_t sign = value < 0 ? FLOAT16_SIGN : 0;
    if (!isfinite(value))
        return isnan(value) ? FLOAT16_NAN : sign | FLOAT16_INFINITY;
    if (fabs(value) < FLOAT16_SMALLEST_NORMAL * FLOAT16_STEP)
        return sign | (uint16_t)lrint(fabs(value) / FLOAT16_STEP);
    return sign | shift_to_nearest_even((FloatBits){.value = (float)(fabs(value) / FLOAT16_SCALE)}.bits, FLOAT16_SHIFT);
}

static double decode(AttentionType type, uint16_t bits)
{
    if (type == ATTENTION_BFLOAT16)
        return (FloatBits){.bits = (uint32_t)bits << HALF_BITS}.value;
    const uint32_t magnitude = bits & ~FLOAT16_SIGN;
    double value = (FloatBits){.bits = magnitude << FLOAT16_SHIFT}.value * FLOAT16_SCALE;
    if (magnitude >= FLOAT16_INFINITY)
        value = magnitude == FLOAT16_INFINITY ? INFINITY : NAN;
    return bits & FLOAT16_SIGN ? -value : value;
}

double round_to_type(AttentionType type, double value)
{
    return type == ATTENTION_FLOAT32 ? (float)value : decode(type, encode(type, value));
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    ck_assert_ptr_nonnull(memory);
    return memory;
}

Buffer buffer_create(AttentionType type, size_t count)
{
    Buffer buffer = {type, count, allocate(count, sizeof(double)), NULL};
    CHECK_CUDA(cudaMalloc(&buffer.device, count > 0 ? count * type_bytes(type) : 1));
    buffer_poison(&buffer);
    return buffer;
}

void buffer_free(Buffer *buffer)
{
    free(buffer->values);
    CHECK_CUDA(cudaFree(buffer->device));
}

void buffer_poison(Buffer *buffer)
{
    for (size_t i = 0; i < buffer->count; i++)
        buffer->values[i] = NAN;
}

void buffer_upload(Buffer *buffer)
{
    const AttentionType type = buffer->type;
    void *raw = allocate(buffer->count, type_bytes(type));
    for (size_t i = 0; i < buffer->count; i++) {
        if (type == ATTENTION_FLOAT32)
            buffer->values[i] = ((float *)raw)[i] = (float)buffer->values[i];
        else
            buffer->values[i] = decode(type, ((uint16_t *)raw)[i] = encode(type, buffer->values[i]));
    }
    CHECK_CUDA(cudaMemcpy(buffer->device, raw, buffer->count * type_bytes(type), cudaMemcpyHostToDevice));
    free(raw);
}

double *buffer_download(const Buffer *buffer)
{
    const AttentionType type = buffer->type;
    void *raw = allocate(buffer->count, type_bytes(type));
    double *values = allocate(buffer->count, sizeof(double));
    CHECK_CUDA(cudaMemcpy(raw, buffer->device, buffer->count * type_bytes(type), cudaMemcpyDeviceToHost));
    for (size_t i = 0; i < buffer->count; i++)
        values[i] = type == ATTENTION_FLOAT32 ? ((float *)raw)[i] : decode(type, ((uint16_t *)raw)[i]);
    free(raw);
    return values;
}

void *buffer_device_address(const Buffer *buffer, const double *value)
{
    return value ? (char *)buffer->device + (value - buffer->values) * type_bytes(buffer->type) : NULL;
}
