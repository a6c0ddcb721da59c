/* The inner loops of every instruction set that this processor has, against plain arithmetic. */

#include "runtime/cpu/simd.h"
#include "tests/unit/suite.h"

#include <math.h>
#include <string.h>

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

START_TEST(several_panels_at_once_give_the_bits_of_one_at_a_time)
{
    enum { PANELS = 7, COLUMNS = PANELS * WIDEST_PANEL };
    float left[FEW_ROWS * DEPTH], panels[DEPTH * COLUMNS], bias[COLUMNS];
    vary(left, FEW_ROWS * DEPTH, 1);
    vary(panels, DEPTH * COLUMNS, 2);
    vary(bias, COLUMNS, 3);
    for (size_t set = 0; simd_available(set); set++) {
        const Simd *simd = simd_available(set);
        const int64_t width = simd->panel_width;
        float together[FEW_ROWS * COLUMNS] = {0}, apart[FEW_ROWS * COLUMNS] = {0};
        simd->multiply(&(PanelProduct){_i, DEPTH, PANELS * width, {left, DEPTH, 1}, panels, together, COLUMNS, bias});
        for (int64_t at = 0; at < PANELS * width; at += width)
            simd->multiply(&(PanelProduct){
                _i, DEPTH, width, {left, DEPTH, 1}, panels + at * DEPTH, apart + at, COLUMNS, bias + at});
        ck_assert_mem_eq(together, apart, sizeof apart);
    }
}

START_TEST(a_lone_query_gets_the_weighted_mean_of_its_values)
{
    enum { KEYS = 41, FIRST_STEP = 3, SIZE = 119 };
    float query[SIZE], keys[KEYS * SIZE], values[KEYS * SIZE], terms[KEYS], scores[KEYS + WIDEST_PANEL];
    vary(query, SIZE, 1);
    vary(keys, KEYS * SIZE, 2);
    vary(values, KEYS * SIZE, 3);
    double wanted[SIZE] = {0}, sum = 0;
    for (int key = 0; key < KEYS; key++) {
        double score = 0;
        terms[key] = key < FIRST_STEP || key % 5 == 0 ? -INFINITY : cosf((float)key);
        for (int i = 0; i < SIZE; i++)
            score += query[i] * keys[key * SIZE + i];
        double weight = exp(3 * tanh(score / 3) + terms[key]);
        sum += weight;
        for (int i = 0; i < SIZE; i++)
            wanted[i] += weight * values[key * SIZE + i];
    }
    for (size_t set = 0; simd_available(set); set++) {
        float maximum = -INFINITY, total = 0, output[SIZE] = {0};
        for (int64_t first = 0, count = FIRST_STEP; first < KEYS; first += count, count = (KEYS - FIRST_STEP) / 2) {
            Matrix key_rows = {keys + first * SIZE, SIZE, 1}, value_rows = {values + first * SIZE, SIZE, 1};
            simd_available(set)->lone_step(&(LoneStep){query, key_rows, value_rows, count, SIZE, SIZE, 3, terms + first,
                                                       scores, &maximum, &total, output});
        }
        for (int i = 0; i < SIZE; i++)
            ck_assert_double_eq_tol(output[i] / total, wanted[i] / sum, 1e-5);
    }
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

enum { BLOCK = SMALLEST_BYTE_BLOCK, CODED_DEPTH = 5 * BLOCK, WORD_BITS = 32 };

/* A panel, and the weights that it stands for. */
typedef struct {
    CodedPanel panel;
    uint32_t words[CODED_DEPTH * WIDEST_PANEL], totals[WIDEST_PANEL], bases[WIDEST_PANEL];
    float scales[CODED_DEPTH * WIDEST_PANEL], zeros[CODED_DEPTH * WIDEST_PANEL], weights[CODED_DEPTH * WIDEST_PANEL];
} Coded;

/* Codes lie between `least` and `most`. */
static void draw_codes(Coded *coded, int width, int bits, int block, uint32_t least, uint32_t most)
{
    *coded = (Coded){{coded->words, coded->scales, coded->zeros, coded->totals, coded->bases, 0, bits, block}};
    vary(coded->scales, CODED_DEPTH * WIDEST_PANEL, 2);
    for (int i = 0; i < CODED_DEPTH * width; i++) {
        const int k = i / width, column = i % width, at = k / block * width + column, in_word = WORD_BITS / bits;
        const uint32_t code = column == 0 ? most : least + (uint32_t)(i * i / 3) % (most - least + 1);
        coded->bases[column] = base_of_codes((int)least, (int)most);
        coded->zeros[at] = (float)(at * 5 & most);
        coded->words[k / in_word * width + column] |= code << code_shift(k % in_word, bits);
        coded->totals[column] += code - (uint32_t)coded->zeros[at];
        coded->weights[i] = ((float)code - coded->zeros[at]) * coded->scales[at];
    }
}

static void assert_product(const Simd *simd, const PanelProduct *product, const float *left, const Coded *coded)
{
    for (int i = 0; i < product->rows; i++) {
        for (int j = 0; j < simd->panel_width; j++) {
            double wanted = product->bias[j];
            for (int k = 0; k < CODED_DEPTH; k++)
                wanted += (double)left[i * CODED_DEPTH + k] * coded->weights[k * simd->panel_width + j];
            ck_assert_msg(fabs(product->result[i * STRIDE + j] - wanted) < 1e-2, "%s: row %d, column %d", simd->name, i,
                          j);
        }
    }
}

START_TEST(codes_become_weights_and_multiply_floats)
{
    float left[FEW_ROWS * CODED_DEPTH], bias[WIDEST_PANEL], result[FEW_ROWS * STRIDE],
        weights[CODED_DEPTH * WIDEST_PANEL];
    vary(left, FEW_ROWS * CODED_DEPTH, 1);
    vary(bias, WIDEST_PANEL, 3);
    for (size_t set = 0; simd_available(set); set++) {
        const Simd *simd = simd_available(set);
        Coded coded;
        draw_codes(&coded, simd->panel_width, 4 << _i, BLOCK, 0, _i ? UINT8_MAX : 15);
        simd->dequantize(&coded.panel, BLOCK / 2, 2 * BLOCK, weights);
        ck_assert_mem_eq(weights, coded.weights + BLOCK / 2 * simd->panel_width,
                         sizeof(float) * 2 * BLOCK * simd->panel_width);
        for (int rows = 1; rows <= FEW_ROWS; rows++) {
            const PanelProduct product = {rows,   CODED_DEPTH, simd->panel_width, {left, CODED_DEPTH, 1}, NULL, result,
                                          STRIDE, bias};
            simd->multiply_coded(&product, &coded.panel);
            assert_product(simd, &product, left, &coded);
        }
    }
}

/* Each block of the input holds the largest byte, so rounding changes nothing. Rows 0 and 1 would saturate sums of 16
 * bits. */
START_TEST(bytes_multiply_codes_without_saturating)
{
    static const struct {
        int bits, block;
        bool is_given;
        uint32_t least, most;
    } cases[] = {{4, BLOCK, false, 0, 15},       {4, CODED_DEPTH, false, 0, 15},  {8, BLOCK, false, 0, 255},
                 {8, CODED_DEPTH, true, 0, 255}, {8, CODED_DEPTH, true, 64, 192}, {8, CODED_DEPTH, true, 64, 193}};
    const bool is_given = cases[_i].is_given;
    const ByteScale by = {1.0F / 64, is_given ? -3 : 0, true};
    float left[ROWS * CODED_DEPTH], bias[WIDEST_PANEL], result[ROWS * STRIDE];
    int8_t bytes[ROWS * CODED_DEPTH], room[3 * ROWS * CODED_DEPTH];
    ByteBlock blocks[ROWS * CODED_DEPTH / BLOCK];
    for (int i = 0; i < ROWS * CODED_DEPTH; i++)
        bytes[i] = (int8_t)(i < CODED_DEPTH || i % BLOCK == 5 ? INT8_MAX : i * i % UINT8_MAX - INT8_MAX);
    memset(bytes + CODED_DEPTH, is_given ? INT8_MIN : -INT8_MAX, CODED_DEPTH);
    vary(bias, WIDEST_PANEL, 3);
    for (size_t set = 0; simd_available(set); set++) {
        const Simd *simd = simd_available(set);
        const ByteRows rows = {CODED_DEPTH, CODED_DEPTH / cases[_i].block, room, blocks, is_given, by.zero};
        Coded coded;
        draw_codes(&coded, simd->panel_width, cases[_i].bits, cases[_i].block, cases[_i].least, cases[_i].most);
        simd->from_bytes(bytes, by, left, ROWS * CODED_DEPTH);
        for (int row = 0; row < ROWS; row++) {
            if (is_given)
                simd->take_row(bytes + row * CODED_DEPTH, CODED_DEPTH, by, &rows, row);
            else
                simd->round_row(left + row * CODED_DEPTH, CODED_DEPTH, &rows, row);
        }
        const PanelProduct product = {ROWS, CODED_DEPTH, simd->panel_width, .result = result, STRIDE, bias};
        simd->multiply_bytes(&product, &rows, &coded.panel);
        assert_product(simd, &product, left, &coded);
    }
}

START_TEST(floats_round_to_the_even_byte_and_saturate)
{
    const float x[] = {0.25F, 0.75F, -0.25F, 1.25F, 500, -500, INFINITY, -INFINITY, 3,
                       NAN,   -7.1F, 0,      1,     2,   3,    4,        49.9F};
    const uint8_t wanted[] = {100, 102, 100, 102, 255, 0, 255, 0, 106, 0, 86, 100, 102, 104, 106, 108, 200, UNTOUCHED};
    for (size_t set = 0; simd_available(set); set++) {
        uint8_t bytes[sizeof wanted] = {[sizeof wanted - 1] = UNTOUCHED};
        float range[2] = {0};
        simd_available(set)->to_bytes(x, (ByteScale){0.5F, 100}, bytes, sizeof wanted - 1);
        ck_assert_mem_eq(bytes, wanted, sizeof wanted);
        simd_available(set)->widen_range(x + 8, sizeof wanted - 9, range);
        ck_assert(range[0] == -7.1F && range[1] == 49.9F);
    }
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, several_panels_at_once_give_the_bits_of_one_at_a_time, 1, FEW_ROWS + 1);
    tcase_add_test(tests, a_lone_query_gets_the_weighted_mean_of_its_values);
    tcase_add_loop_test(tests, products_of_every_tile_shape_write_only_their_own_elements, false, true + 1);
    tcase_add_loop_test(tests, activations_are_within_a_few_roundings, UNARY_SIGMOID, UNARY_SWISH + 1);
    tcase_add_loop_test(tests, saturating_functions_take_infinity, UNARY_SIGMOID, UNARY_ERF + 1);
    tcase_add_test(tests, a_norm_keeps_its_accuracy_under_a_large_mean);
    tcase_add_test(tests, softmax_in_steps_equals_softmax_at_once);
    tcase_add_loop_test(tests, conversions_match_the_scalar_ones, 0, 2);
    tcase_add_loop_test(tests, codes_become_weights_and_multiply_floats, 0, 2);
    tcase_add_loop_test(tests, bytes_multiply_codes_without_saturating, 0, 6);
    tcase_add_test(tests, floats_round_to_the_even_byte_and_saturate);
}
