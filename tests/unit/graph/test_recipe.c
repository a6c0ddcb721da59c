/* Random chains of steps, against the same steps done one element at a time. A failure names its seed as the loop
 * index. */

#include "graph/recipe.h"
#include "tests/unit/suite.h"

#include <stdlib.h>
#include <string.h>

const char suite_name[] = "recipe";

enum { CHAINS = 120, STEPS = 4, LONGEST_SIDE = 150, MOST_ELEMENTS = 200000, PARTIAL_READS = 20, DISTINCT_VALUES = 120 };

/* A recipe, and the elements that it should give. */
typedef struct {
    const Tensor *lazy;
    Tensor *plain;
} Pair;

static Arena *arena;
static unsigned seed;
static Error err;

static void set_up(void)
{
    arena = arena_create();
}

static void tear_down(void)
{
    arena_destroy(arena);
}

static int64_t below(int64_t count)
{
    return rand_r(&seed) % count;
}

static Tensor *blank_like(const Tensor *tensor)
{
    return tensor_create(arena, tensor->dtype, tensor->rank, tensor->dims, NULL);
}

static void copy_element(const Tensor *from, int64_t source, Tensor *to, int64_t target)
{
    store_double(to->dtype, to->data, target, tensor_double(from, source));
}

/* Resident, or at an odd address. */
static Pair stored(DType dtype, int rank, const int64_t *dims)
{
    Tensor *plain = tensor_create(arena, dtype, rank, dims, NULL);
    for (int64_t i = 0; i < tensor_count(plain); i++)
        store_integer(dtype, plain->data, i, below(DISTINCT_VALUES));
    char *odd = (char *)arena_alloc(arena, 1, tensor_bytes(plain) + 1) + 1;
    memcpy(odd, plain->data, tensor_bytes(plain));
    return (Pair){below(2) ? plain : tensor_mapped(arena, dtype, rank, dims, odd), plain};
}

static DType any_dtype(void)
{
    static const DType dtypes[] = {DTYPE_FLOAT32, DTYPE_FLOAT16, DTYPE_BFLOAT16, DTYPE_INT8, DTYPE_INT64};
    return dtypes[below(COUNT_OF(dtypes))];
}

static Pair converted(Pair source)
{
    const Tensor *lazy = tensor_converted(arena, source.lazy, any_dtype());
    Tensor *plain = blank_like(lazy);
    for (int64_t i = 0; i < tensor_count(plain); i++)
        copy_element(source.plain, i, plain, i);
    return (Pair){lazy, plain};
}

static Pair reshaped(Pair source, int rank)
{
    int64_t dims[] = {1, 1, 1}, rest = tensor_count(source.plain);
    for (int axis = 0; axis < rank - 1; axis++) {
        for (dims[axis] = 1 + below(LONGEST_SIDE); rest % dims[axis];)
            dims[axis]--;
        rest /= dims[axis];
    }
    dims[rank - 1] = rest;
    return (Pair){tensor_reshaped(arena, source.lazy, rank, dims),
                  tensor_create(arena, source.plain->dtype, rank, dims, source.plain->data)};
}

static Pair transposed(Pair source)
{
    if (source.plain->rank != 2)
        source = reshaped(source, 2);
    const Tensor *lazy = tensor_transposed(arena, source.lazy);
    Tensor *plain = blank_like(lazy);
    for (int64_t i = 0; i < tensor_count(plain); i++)
        copy_element(source.plain, i % plain->dims[1] * plain->dims[0] + i / plain->dims[1], plain, i);
    return (Pair){lazy, plain};
}

static void copy_slice(const Tensor *from, int64_t source, Tensor *to, int64_t target, int axis)
{
    int64_t inner = shape_count(to->rank - axis - 1, to->dims + axis + 1);
    for (int64_t outer = 0; outer < shape_count(axis, to->dims); outer++)
        for (int64_t i = 0; i < inner; i++)
            copy_element(from, (outer * from->dims[axis] + source) * inner + i, to,
                         (outer * to->dims[axis] + target) * inner + i);
}

static Pair gathered(Pair source)
{
    int axis = (int)below(source.plain->rank);
    int64_t size = source.plain->dims[axis], count = 1 + below(size + 1), spread = 1 + below(size);
    int64_t *indices = NEW_ARRAY(arena, int64_t, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        indices[i] = (i + below(spread)) % size;
    const Tensor *lazy = tensor_gathered(arena, source.lazy, axis, indices, count);
    Tensor *plain = blank_like(lazy);
    for (int64_t i = 0; i < count; i++)
        copy_slice(source.plain, indices[i], plain, i, axis);
    return (Pair){lazy, plain};
}

static Pair concatenated(Pair source)
{
    int axis = (int)below(source.plain->rank);
    Tensor between = *source.plain;
    between.dims[axis] = below(3);
    const Pair parts[] = {source, stored(between.dtype, between.rank, between.dims), source};
    const Tensor *lazy = tensor_concatenated(arena, (const Tensor *[]){parts[0].lazy, parts[1].lazy, parts[2].lazy},
                                             COUNT_OF(parts), axis);
    Tensor *plain = blank_like(lazy);
    int64_t target = 0;
    for (size_t part = 0; part < COUNT_OF(parts); part++)
        for (int64_t i = 0; i < parts[part].plain->dims[axis]; i++)
            copy_slice(parts[part].plain, i, plain, target++, axis);
    return (Pair){lazy, plain};
}

static Pair cubed(Pair source)
{
    return reshaped(source, 3);
}

static Pair scattered(Pair source)
{
    int64_t count = tensor_count(source.plain), size = 2 * count, *places = NEW_ARRAY(arena, int64_t, (size_t)count);
    Tensor *plain = tensor_create(arena, source.plain->dtype, 1, &size, NULL);
    for (int64_t i = 0; i < count; i++) {
        places[i] = 2 * i + below(2);
        copy_element(source.plain, i, plain, places[i]);
    }
    return (Pair){tensor_scattered(arena, source.lazy, places, 1, &size), plain};
}

static Status compare_chunk(void *context, const void *bytes, size_t size, Error *unused)
{
    (void)unused;
    const char **expected = context;
    ck_assert(memcmp(*expected, bytes, size) == 0);
    *expected += size;
    return OK;
}

static void assert_gives(Pair pair)
{
    const char *expected = pair.plain->data, *end = expected;
    ck_assert_int_eq(tensor_stream(arena, pair.lazy, compare_chunk, &end, &err), OK);
    ck_assert_uint_eq(end - expected, tensor_bytes(pair.plain));

    const Tensor *resident;
    ck_assert_int_eq(tensor_make_resident(arena, pair.lazy, &resident, &err), OK);
    ck_assert(tensor_same(resident, pair.plain));
    size_t size = dtype_size(resident->dtype);
    ck_assert_uint_eq((uintptr_t)resident->data % size, 0);

    for (int i = 0; i < PARTIAL_READS; i++) {
        int64_t first = below(tensor_count(resident)), count = below(tensor_count(resident) - first + 1) >> below(12);
        void *part = arena_alloc(arena, (size_t)count, size);
        tensor_read(pair.lazy, first, count, part);
        ck_assert(memcmp(part, expected + (size_t)first * size, (size_t)count * size) == 0);
    }
}

START_TEST(any_chain_of_steps_gives_the_right_elements)
{
    static Pair (*const steps[])(Pair) = {converted, transposed, transposed, gathered, concatenated, cubed, scattered};
    seed = (unsigned)_i;
    Pair pair = stored(any_dtype(), 2, (int64_t[]){1 + below(LONGEST_SIDE), 1 + below(LONGEST_SIDE)});
    for (int i = 0; i < STEPS && tensor_count(pair.plain) < MOST_ELEMENTS; i++)
        pair = steps[below(COUNT_OF(steps))](pair);
    assert_gives(pair);
}
END_TEST

START_TEST(a_tensor_of_several_chunks_streams_in_order)
{
    assert_gives(concatenated(stored(DTYPE_INT64, 2, (int64_t[]){701, 503})));
}
END_TEST

START_TEST(a_very_long_chain_does_not_exhaust_the_stack)
{
    Pair pair = stored(DTYPE_FLOAT32, 2, (int64_t[]){2, 3});
    for (int i = 0; i < 20000; i++)
        pair = converted(transposed(pair));
    assert_gives(pair);
}
END_TEST

START_TEST(recipes_are_the_same_only_if_made_the_same_way)
{
    static const float bytes[6];
    const Tensor *matrix = tensor_mapped(arena, DTYPE_FLOAT32, 2, (int64_t[]){2, 3}, bytes);
    const Tensor *picked = tensor_gathered(arena, matrix, 1, (int64_t[]){1, 0}, 2);
    const Tensor *again = tensor_gathered(arena, matrix, 1, (int64_t[]){1, 0}, 2);
    ck_assert(tensor_same(picked, again));
    ck_assert_uint_eq(tensor_hash(picked), tensor_hash(again));
    ck_assert(!tensor_same(picked, tensor_gathered(arena, matrix, 1, (int64_t[]){1, 2}, 2)));
    ck_assert(!tensor_same(tensor_transposed(arena, matrix), tensor_reshaped(arena, matrix, 2, (int64_t[]){3, 2})));
    ck_assert_ptr_eq(tensor_transposed(arena, tensor_transposed(arena, matrix)), matrix);
    ck_assert_ptr_eq(tensor_gathered(arena, matrix, 0, (int64_t[]){0, 1}, 2), matrix);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, any_chain_of_steps_gives_the_right_elements, 0, CHAINS);
    tcase_add_test(tests, a_tensor_of_several_chunks_streams_in_order);
    tcase_add_test(tests, a_very_long_chain_does_not_exhaust_the_stack);
    tcase_add_test(tests, recipes_are_the_same_only_if_made_the_same_way);
}
