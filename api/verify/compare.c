#include "api/verify/compare.h"

#include <math.h>
#include <string.h>

/* Magnitudes are counted in bins of a quarter octave. */
enum { BINS_PER_OCTAVE = 4, LOWEST_OCTAVE = -160, BINS = 2 * -LOWEST_OCTAVE * BINS_PER_OCTAVE };
/* A number of 512 or more that lies 32 times above all smaller ones is a marker, such as a banned token's logit. */
enum { LEAST_MARKER_BIN = (9 - LOWEST_OCTAVE) * BINS_PER_OCTAVE, MARKER_GAP = 5 * BINS_PER_OCTAVE };

static int bin_of(double magnitude)
{
    return (int)fmin(fmax((log2(magnitude) - LOWEST_OCTAVE) * BINS_PER_OCTAVE, 0), BINS - 1);
}

/* The upper quartile, which neither a few huge channels nor any number of markers can raise. */
static double typical_magnitude(const int64_t *counts)
{
    int64_t ordinary = 0;
    for (int bin = 0, last = 0; bin < BINS; bin++) {
        if (!counts[bin])
            continue;
        if (ordinary && bin >= LEAST_MARKER_BIN && bin - last > MARKER_GAP)
            break;
        ordinary += counts[bin];
        last = bin;
    }
    int bin = 0;
    for (int64_t below = counts[0]; 4 * below < 3 * ordinary;)
        below += counts[++bin];
    return ordinary ? exp2((double)(bin + 1) / BINS_PER_OCTAVE + LOWEST_OCTAVE) : 1;
}

static bool is_specified(const Expected *expected, int64_t index)
{
    return !expected->is_unspecified || !expected->is_unspecified[index];
}

Expected expect_tensor(const Tensor *tensor, const bool *is_unspecified, double least_typical)
{
    Expected expected = {tensor, is_unspecified};
    int64_t counts[BINS] = {0};
    for (int64_t i = 0, end = dtype_is_number(tensor->dtype) ? tensor_count(tensor) : 0; i < end; i++) {
        double value = load_double(tensor->dtype, tensor->data, i);
        if (!is_specified(&expected, i))
            continue;
        expected.finite += isfinite(value) != 0;
        expected.infinite += isinf(value) != 0;
        expected.not_numbers += isnan(value) != 0;
        if (isfinite(value) && value != 0)
            counts[bin_of(fabs(value))]++;
    }
    expected.typical = fmax(typical_magnitude(counts), least_typical);
    return expected;
}

/* NaN if just one of them is finite. */
static double element_error(const Expected *expected, double wanted, double found)
{
    if (wanted == found || isnan(wanted))
        return 0;
    if (!isfinite(wanted) || !isfinite(found))
        return NAN;
    /* Ids and counts are right or wrong. Bytes are quantised numbers. */
    DType dtype = expected->tensor->dtype;
    if (!dtype_is_float(dtype) && dtype != DTYPE_INT8 && dtype != DTYPE_UINT8)
        return 1;
    return fabs(found - wanted) / fmax(fabs(wanted), expected->typical);
}

typedef struct {
    Difference of_numbers;
    bool lost_a_number;
} Measured;

static Measured measure(const Expected *expected, const Tensor *found, bool is_packed)
{
    const Tensor *original = expected->tensor;
    Measured measured = {0};
    double squares = 0;
    for (int64_t i = 0, next = 0, end = tensor_count(original); i < end; i++) {
        bool counts = is_specified(expected, i);
        if (is_packed && !counts)
            continue;
        double wanted = load_double(original->dtype, original->data, i);
        double got = load_double(found->dtype, found->data, next++);
        double error = counts ? element_error(expected, wanted, got) : 0;
        if (isnan(error) || (isfinite(wanted) && !isfinite(got))) {
            measured.lost_a_number = true;
            continue;
        }
        squares += error * error;
        measured.of_numbers.largest = fmax(measured.of_numbers.largest, error);
    }
    measured.of_numbers.rms = expected->finite ? sqrt(squares / (double)expected->finite) : 0;
    return measured;
}

static Difference difference_of(Measured measured)
{
    return measured.lost_a_number ? (Difference){NAN, NAN} : measured.of_numbers;
}

static bool are_numbers(const Tensor *a, const Tensor *b)
{
    return dtype_is_number(a->dtype) && dtype_is_number(b->dtype);
}

Difference compare_tensor(const Expected *expected, const Tensor *found)
{
    const Tensor *original = expected->tensor;
    if (!tensor_same_shape(original, found))
        return (Difference){INFINITY, INFINITY};
    if (are_numbers(original, found))
        return difference_of(measure(expected, found, false));
    bool differs = original->dtype != found->dtype || memcmp(original->data, found->data, tensor_bytes(found)) != 0;
    return (Difference){differs, differs};
}

Difference compare_inner_value(const Expected *expected, const Tensor *found)
{
    int64_t all = tensor_count(expected->tensor), specified = 0;
    for (int64_t i = 0; i < all; i++)
        specified += is_specified(expected, i);
    if (!are_numbers(expected->tensor, found) || (tensor_count(found) != all && tensor_count(found) != specified))
        return (Difference){0};
    return difference_of(measure(expected, found, tensor_count(found) != all));
}

void add_noise_sample(Expected *expected, const Tensor *disturbed)
{
    if (!are_numbers(expected->tensor, disturbed) || !tensor_same_shape(expected->tensor, disturbed))
        return;
    Difference sample = measure(expected, disturbed, false).of_numbers;
    expected->noise =
        (Difference){fmax(expected->noise.largest, sample.largest), fmax(expected->noise.rms, sample.rms)};
}
