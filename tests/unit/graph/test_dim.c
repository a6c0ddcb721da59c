#include "graph/dim.h"
#include "tests/unit/suite.h"

const char suite_name[] = "dim";

static const char origins[4];
static Arena *arena;
static DimPool *pool;
static Dim batch, length, past, total;

static void set_up(void)
{
    arena = arena_create();
    pool = dim_pool_create(arena);
    batch = dim_input_size(pool, &origins[0], 0, 1);
    length = dim_input_size(pool, &origins[0], 1, 1);
    total = dim_input_size(pool, &origins[1], 1, 1);
    past = dim_input_size(pool, &origins[2], 2, 0);
}

static void tear_down(void)
{
    arena_destroy(arena);
}

START_TEST(spellings_of_a_polynomial_are_equal)
{
    Dim expanded = dim_add(dim_mul(length, batch), dim_mul(batch, past)), quotient;
    ck_assert(dim_equal(dim_mul(batch, dim_add(past, length)), expanded));
    ck_assert(dim_divide_exactly(expanded, dim_add(length, past), &quotient) && dim_equal(quotient, batch));
    ck_assert(!dim_divide_exactly(expanded, length, &quotient));
    ck_assert(dim_equal(dim_min(length, total), dim_min(total, length)));
}
END_TEST

START_TEST(a_flat_index_comes_apart_again)
{
    Dim keys = dim_add(past, length), row = dim_index(pool, 0, batch);
    Dim slot = dim_add(past, dim_index(pool, 1, length)), flat = dim_add(dim_mul(row, keys), slot);
    ck_assert(dim_equal(dim_div(flat, keys), row));
    ck_assert(dim_equal(dim_mod(flat, keys), slot));

    Dim group = dim_div(dim_index(pool, 2, dim_of(4)), dim_of(2));
    ck_assert(dim_within(dim_add(dim_mul(group, dim_of(32)), dim_index(pool, 3, dim_of(32))), dim_of(64)));
}
END_TEST

START_TEST(the_total_length_is_solved_for_and_can_be_unbound)
{
    ck_assert(dim_unify(dim_add(past, length), total, EQUALITY_ASSUMED));
    ck_assert(dim_equal(dim_resolve(total), dim_add(past, length)));
    dim_unbind_to(pool, 0);
    ck_assert(dim_equal(dim_resolve(total), total));
}
END_TEST

START_TEST(a_broadcast_never_assumes_an_empty_cache)
{
    ck_assert(!dim_unify(dim_add(past, length), length, EQUALITY_ASSUMED));
    ck_assert(!dim_unify(length, dim_add(length, dim_of(1)), EQUALITY_FORCED));
    ck_assert(dim_unify(dim_min(length, dim_of(512)), length, EQUALITY_ASSUMED));
    ck_assert(dim_equal(dim_resolve(dim_min(dim_of(512), length)), length));
}
END_TEST

/* A random expression beside its value, worked out in plain integers. */
typedef struct {
    Dim dim;
    int64_t value;
} Sample;

enum { LEAF_COUNT = 6, ROUNDS = 4000, DEPTH = 3 };

static uint64_t random_state = 1;

static int64_t random_below(int64_t bound)
{
    random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (int64_t)(random_state >> 33) % bound;
}

static Sample random_sample(const Sample *leaves, int depth)
{
    if (!depth || !random_below(4)) {
        int64_t constant = random_below(12) - 3;
        return random_below(3) ? leaves[random_below(LEAF_COUNT)] : (Sample){dim_of(constant), constant};
    }
    Sample a = random_sample(leaves, depth - 1), b = random_sample(leaves, depth - 1);
    int64_t modulus = b.value ? ((a.value % b.value) + b.value) % b.value : 0;
    switch (random_below(b.value ? 7 : 5)) {
    case 0:
        return (Sample){dim_add(a.dim, b.dim), a.value + b.value};
    case 1:
        return (Sample){dim_sub(a.dim, b.dim), a.value - b.value};
    case 2:
        return (Sample){dim_mul(a.dim, b.dim), a.value * b.value};
    case 3:
        return (Sample){dim_min(a.dim, b.dim), a.value < b.value ? a.value : b.value};
    case 4:
        return (Sample){dim_max(a.dim, b.dim), a.value > b.value ? a.value : b.value};
    case 5:
        return (Sample){dim_mod(a.dim, b.dim), modulus};
    default:
        return (Sample){dim_div(a.dim, b.dim), b.value ? (a.value - modulus) / b.value : 0};
    }
}

static bool leaf_value(const Atom *atom, const void *context, int64_t *value)
{
    const Sample *leaves = context;
    for (int i = 0; i < LEAF_COUNT; i++) {
        *value = leaves[i].value;
        if (dim_atom(leaves[i].dim) == atom)
            return true;
    }
    return false;
}

START_TEST(simplification_and_proofs_agree_with_plain_arithmetic)
{
    int evaluated = 0;
    for (int round = 0; round < ROUNDS; round++) {
        Sample leaves[LEAF_COUNT] = {
            {batch, 1 + random_below(4)}, {length, 1 + random_below(9)}, {past, random_below(6)}};
        leaves[3] = (Sample){dim_index(pool, 0, length), random_below(leaves[1].value)};
        leaves[4] =
            (Sample){dim_index(pool, 1, dim_add(past, length)), random_below(leaves[1].value + leaves[2].value)};
        leaves[5] = (Sample){dim_index(pool, 2, dim_of(8)), random_below(8)};
        Sample a = random_sample(leaves, DEPTH), b = random_sample(leaves, DEPTH - 1);
        int64_t value;
        if (dim_evaluate(a.dim, leaf_value, leaves, &value)) {
            evaluated++;
            ck_assert_msg(value == a.value, "round %d: wrong value", round);
        }
        ck_assert_msg(!dim_at_least(a.dim, b.dim) || a.value >= b.value, "round %d: false proof", round);
    }
    ck_assert_int_gt(evaluated, ROUNDS * 9 / 10);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, spellings_of_a_polynomial_are_equal);
    tcase_add_test(tests, a_flat_index_comes_apart_again);
    tcase_add_test(tests, the_total_length_is_solved_for_and_can_be_unbound);
    tcase_add_test(tests, a_broadcast_never_assumes_an_empty_cache);
    tcase_add_test(tests, simplification_and_proofs_agree_with_plain_arithmetic);
}
