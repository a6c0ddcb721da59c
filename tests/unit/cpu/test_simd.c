/* The inner loops of every instruction set that this processor has, against plain arithmetic. */

#include "runtime/cpu/simd.h"
#include "tests/unit/suite.h"

#include <math.h>

const char suite_name[] = "cpu simd";

enum { ROWS = 23, DEPTH = 19, STRIDE = WIDEST_PANEL + 3, COUNT = 4001, UNTOUCHED = 77 };

static void vary(float *values, int count, int phase)
{
    for (int i = 0; i < count; i++)
        values[i] = sinf((float)(i * i % 1009 + phase));
}

static void check_product(const Simd *simd, int rows, int columns, bool accumulate)
{
    float left[ROWS * DEPTH], panel[DEPTH * WIDEST_PANEL], bias[WIDEST_PANEL], result[ROWS * STRIDE];
    vary(left, ROWS * DEPTH, 1);
    vary(panel, DEPTH * WIDEST_PANEL, 2);
    vary(bias, WIDEST_PANEL, 3);
    simd->fill(UNTOUCHED, result, ROWS * STRIDE);
    simd->multiply(&(PanelProduct){rows, DEPTH, columns, {left, 1, ROWS}, panel, result, STRIDE, bias, accumulate});
    double error = 0;
    for (int i = 0; i < ROWS; i++) {
        for (int j = 0; j < STRIDE; j++) {
            bool inside = i < rows && j < columns;
            double wanted = inside && !accumulate ? bias[j] : UNTOUCHED;
            for (int k = 0; inside && k < DEPTH; k++)
                wanted += left[k * ROWS + i] * panel[k * simd->panel_width + j];
            error += fabs(result[i * STRIDE + j] - wanted);
        }
    }
    ck_assert_msg(error < 1e-2, "%s: %d rows, %d columns", simd->name, rows, columns);
}

START_TEST(products_of_every_tile_shape_write_only_their_own_elements)
{
    for (size_t set = 0; simd_available(set); set++)
        for (int rows = 1; rows <= ROWS; rows++)
            for (int columns = 1; columns <= simd_available(set)->panel_width; columns++)
                check_product(simd_available(set), rows, columns, _i);
}

static double exact(Unary operation, double x)
{
    switch (operation) {
    case UNARY_SIGMOID:
        return 1 / (1 + exp(-x));
    case UNARY_TANH:
        return tanh(x);
    case UNARY_ERF:
        return erf(x);
    case UNARY_GELU:
        return x * erfc(-x * M_SQRT1_2) / 2;
    case UNARY_TANH_GELU:
        return x * (1 + tanh(sqrt(M_2_PI) * (x + 0.044715 * x * x * x))) / 2;
    default:
        return x / (1 + exp(-2 * x));
    }
}

START_TEST(activations_are_within_a_few_roundings)
{
    float x[COUNT], y[COUNT];
    for (int i = 0; i < COUNT; i++)
        x[i] = sinhf((float)(2 * i - COUNT) / 600) / 4;
    x[0] = NAN;
    for (size_t set = 0; simd_available(set); set++) {
        const Simd *simd = simd_available(set);
        simd->unary((Unary)_i, 2, x, y, COUNT);
        ck_assert(isnan(y[0]));
        for (int i = 1; i < COUNT; i++) {
            double wanted = exact((Unary)_i, x[i]);
            if (!(fabs(y[i] - wanted) <= 1e-6 * fmax(fabs(wanted), fmin(fabsf(x[i]), 1))))
                ck_abort_msg("%s: f(%g) is %.9g, not %.9g", simd->name, x[i], y[i], wanted);
        }
    }
}

START_TEST(saturating_functions_take_infinity)
{
    const float x[] = {-INFINITY, INFINITY};
    float y[2];
    for (size_t set = 0; simd_available(set); set++) {
        const Simd *simd = simd_available(set);
        simd->unary((Unary)_i, 0, x, y, 2);
        ck_assert_float_eq(y[0], _i == UNARY_SIGMOID ? 0 : -1);
        ck_assert_float_eq(y[1], 1);
    }
}

START_TEST(a_norm_keeps_its_accuracy_under_a_large_mean)
{
    enum { WIDTH = 38, MEAN = 1000 };
    float x[WIDTH], gamma[WIDTH], y[WIDTH];
    for (int i = 0; i < WIDTH; i++)
        x[i] = MEAN + (i % 2 ? 0.25F : -0.25F);
    vary(gamma, WIDTH, 0);
    for (size_t set = 0; simd_available(set); set++) {
        const Simd *simd = simd_available(set);
        simd->normalize(&(RowNorm){WIDTH, true, 0, gamma}, x, y);
        for (int i = 0; i < WIDTH; i++)
            ck_assert_float_eq_tol(y[i], i % 2 ? gamma[i] : -gamma[i], 1e-5);
    }
}

START_TEST(softmax_in_steps_equals_softmax_at_once)
{
    enum { KEYS = 10, SEEN_FROM = 6 };
    float row[KEYS], weights[KEYS];
    vary(row, KEYS, 0);
    for (size_t set = 0; simd_available(set); set++) {
        const Simd *simd = simd_available(set);
        /* The query sees nothing in the first step. */
        float maximum[WIDEST_PANEL] = {-INFINITY}, total[WIDEST_PANEL] = {0}, scores[KEYS * WIDEST_PANEL] = {0};
        int32_t begin[WIDEST_PANEL] = {SEEN_FROM}, end[WIDEST_PANEL] = {KEYS};
        for (int first = 0; first < KEYS; first += 2) {
            scores[0] = row[first];
            scores[simd->panel_width] = row[first + 1];
            simd->softmax_step(&(SoftmaxStep){scores, first, 2, 1, .begin = begin, end, maximum, total, scores});
        }
        simd->softmax(row + SEEN_FROM, weights, KEYS - SEEN_FROM);
        ck_assert_float_eq_tol(scores[0] / total[0], weights[KEYS - SEEN_FROM - 2], 1e-6);
        ck_assert_float_eq_tol(weights[0] / weights[1], expf(row[SEEN_FROM] - row[SEEN_FROM + 1]), 1e-5);
    }
}

START_TEST(conversions_match_the_scalar_ones)
{
    DType dtype = _i ? DTYPE_BFLOAT16 : DTYPE_FLOAT16;
    float x[COUNT], widened[COUNT];
    uint16_t wanted[COUNT], narrowed[COUNT];
    vary(x, COUNT, 0);
    convert_elements(DTYPE_FLOAT32, x, dtype, wanted, COUNT);
    for (size_t set = 0; simd_available(set); set++) {
        const Simd *simd = simd_available(set);
        simd->narrow(x, dtype, narrowed, COUNT);
        ck_assert_mem_eq(narrowed, wanted, sizeof wanted);
        simd->widen(dtype, wanted, widened, COUNT);
        for (int i = 0; i < COUNT; i++)
            ck_assert(widened[i] == load_double(dtype, wanted, i));
    }
}

START_TEST(codes_become_weights)
{
    uint8_t codes[2 * WIDEST_PANEL];
    float zeros[WIDEST_PANEL], scales[WIDEST_PANEL], weights[2 * WIDEST_PANEL];
    for (size_t i = 0; i < sizeof codes; i++)
        codes[i] = (uint8_t)(UINT8_MAX - 3 * i);
    vary(zeros, WIDEST_PANEL, 1);
    vary(scales, WIDEST_PANEL, 2);
    for (size_t set = 0; simd_available(set); set++) {
        const Simd *simd = simd_available(set);
        simd->dequantize(codes, zeros, scales, 2, weights);
        for (int i = 0, width = simd->panel_width; i < 2 * width; i++)
            ck_assert_float_eq(weights[i], (codes[i] - zeros[i % width]) * scales[i % width]);
    }
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, products_of_every_tile_shape_write_only_their_own_elements, false, true + 1);
    tcase_add_loop_test(tests, activations_are_within_a_few_roundings, UNARY_SIGMOID, UNARY_SWISH + 1);
    tcase_add_loop_test(tests, saturating_functions_take_infinity, UNARY_SIGMOID, UNARY_ERF + 1);
    tcase_add_test(tests, a_norm_keeps_its_accuracy_under_a_large_mean);
    tcase_add_test(tests, softmax_in_steps_equals_softmax_at_once);
    tcase_add_loop_test(tests, conversions_match_the_scalar_ones, 0, 2);
    tcase_add_test(tests, codes_become_weights);
}
