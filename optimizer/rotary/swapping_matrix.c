/* Exports for devices that slice badly swap a rotation's channels by a constant matrix. */

#include "optimizer/rotary/head_axes.h"
#include "optimizer/rotary/rotary.h"

#include <math.h>

/* False unless each column holds one 1 or -1, and zeros. */
static bool read_swaps(const Tensor *matrix, int64_t *sources, Tensor *signs)
{
    int64_t size = matrix->dims[0];
    for (int64_t column = 0; column < size; column++) {
        sources[column] = -1;
        for (int64_t row = 0; row < size; row++) {
            double entry = tensor_double(matrix, row * size + column);
            if (entry == 0)
                continue;
            if (fabs(entry) != 1 || sources[column] >= 0)
                return false;
            sources[column] = row;
            store_double(signs->dtype, signs->data, column, entry);
        }
        if (sources[column] < 0)
            return false;
    }
    return true;
}

static bool may_swap_channels(const Node *node)
{
    const Tensor *matrix = node->op && node_is(node, "MatMul") ? node->inputs[1]->type.constant : NULL;
    return matrix && matrix->rank == 2 && matrix->dims[0] == matrix->dims[1] && matrix->dims[0] >= 2 &&
           matrix->dims[0] <= MAX_HEAD_SIZE && dtype_is_float(matrix->dtype) && node->inputs[0]->type.rank >= 3 &&
           node_is(value_only_reader(node->outputs[0]), "Mul");
}

void respell_swapping_matrices(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        if (!may_swap_channels(node))
            continue;
        const Tensor *matrix = node->inputs[1]->type.constant;
        int64_t *sources = NEW_ARRAY(rw->scratch, int64_t, (size_t)matrix->dims[0]);
        Tensor *signs = tensor_create(rw->model->arena, matrix->dtype, 1, matrix->dims, NULL);
        if (!read_swaps(matrix, sources, signs))
            continue;
        rewrite_at(rw, node);
        Value *places = build_ints(rw->build, (int)matrix->dims[0], sources);
        Value *swapped =
            build_on_axis(rw->build, "Gather", node->inputs[0]->type.rank - 1, VALUES(node->inputs[0], places));
        value_replace(node->outputs[0], BUILD(rw->build, "Mul", swapped, build_constant(rw->build, signs)));
        node_remove(node);
    }
}
