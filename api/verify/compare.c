#include "api/verify/compare.h"

#include "ops/walk.h"

#include <math.h>
#include <string.h>

RealTokens find_real_tokens(const Roles *roles, const Feed *feed)
{
    const Tensor *mask = feed_find(feed, roles_first(roles, ROLE_MASK));
    const Tensor *tokens = feed_find(feed, roles_first(roles, ROLE_TOKENS));
    if (!tokens)
        tokens = feed_find(feed, roles_first(roles, ROLE_DATA));
    if (!mask || mask->rank != 2 || !dtype_is_number(mask->dtype) || tensor_count(mask) == 0)
        return (RealTokens){0};
    bool fits = tokens && tokens->rank >= 2 && tokens->dims[1] > 0 && tokens->dims[1] <= mask->dims[1];
    return (RealTokens){mask, fits ? tokens->dims[1] : mask->dims[1], roles->length >= 0};
}

typedef struct {
    const RealTokens *real;
    const Tensor *tensor;
    bool is_masked; /* it has the mask's rows */
    bool is_token_axis[MAX_RANK];
    bool has_token_axis;
} Selection;

/* Such an axis is as long as the new tokens or as all slots, and is fixed only if those are. */
static Selection select_real(const RealTokens *real, const Port *port, const Tensor *tensor)
{
    Selection selection = {real, tensor, real->mask && tensor->rank > 0 && tensor->dims[0] == real->mask->dims[0]};
    int usual_axis = tensor->rank == 4 ? 2 : 1;
    for (int axis = 1; selection.is_masked && axis < tensor->rank; axis++) {
        bool is_declared = port && port->rank == tensor->rank && !real->length_is_fixed;
        bool may_be = is_declared ? port->sizes[axis] < 0 : axis == usual_axis || axis == 1;
        selection.is_token_axis[axis] =
            may_be && (tensor->dims[axis] == real->length || tensor->dims[axis] == real->mask->dims[1]);
        selection.has_token_axis |= selection.is_token_axis[axis];
    }
    return selection;
}

static bool is_real(const Selection *selection, const int64_t *index)
{
    if (!selection->is_masked)
        return true;
    const Tensor *mask = selection->real->mask;
    int64_t row_end = (index[0] + 1) * mask->dims[1];
    /* A result for the whole row may have been picked from its first slot. */
    if (!selection->has_token_axis)
        return tensor_double(mask, row_end - selection->real->length) != 0;
    for (int axis = 1; axis < selection->tensor->rank; axis++)
        if (selection->is_token_axis[axis] &&
            tensor_double(mask, row_end - selection->tensor->dims[axis] + index[axis]) == 0)
            return false;
    return true;
}

typedef struct {
    int64_t count;
    double typical; /* the root mean square of the finite ones */
} Summary;

static Summary summarize_real(const Selection *selection)
{
    const Tensor *tensor = selection->tensor;
    int64_t index[MAX_RANK] = {0}, count = 0;
    double squares = 0;
    for (int64_t i = 0, end = tensor_count(tensor); i < end; i++, next_index(tensor->rank, tensor->dims, index)) {
        if (!is_real(selection, index))
            continue;
        double value = load_double(tensor->dtype, tensor->data, i);
        squares += isfinite(value) ? value * value : 0;
        count++;
    }
    return (Summary){count, count ? sqrt(squares / (double)count) : 0};
}

static double element_error(double wanted, double found, double typical)
{
    if (wanted == found || (isnan(wanted) && isnan(found)))
        return 0;
    return fabs(found - wanted) / fmax(fabs(wanted), typical);
}

double compare_tensors(const RealTokens *real, const Port *port, const Tensor *original, const Tensor *fused)
{
    if (!dtype_is_number(original->dtype) || !dtype_is_number(fused->dtype)) {
        bool same = original->dtype == fused->dtype && tensor_same_shape(original, fused) &&
                    memcmp(original->data, fused->data, tensor_bytes(fused)) == 0;
        return same ? 0 : INFINITY;
    }
    Selection selection = select_real(real, port, original);
    Summary summary = summarize_real(&selection);
    bool is_packed = !port && tensor_count(fused) != tensor_count(original);
    if (port ? !tensor_same_shape(original, fused) : is_packed && tensor_count(fused) != summary.count)
        return INFINITY;

    int64_t index[MAX_RANK] = {0}, next_fused = 0;
    double largest = 0;
    for (int64_t i = 0, end = tensor_count(original); i < end; i++, next_index(original->rank, original->dims, index)) {
        bool counts = is_real(&selection, index);
        if (is_packed && !counts)
            continue;
        double wanted = load_double(original->dtype, original->data, i);
        double found = load_double(fused->dtype, fused->data, next_fused++);
        double error = counts ? element_error(wanted, found, summary.typical) : 0;
        /* Padding may hold anything finite. */
        if (isnan(error) || (isfinite(wanted) && !isfinite(found)))
            return NAN;
        largest = fmax(largest, error);
    }
    return largest;
}
