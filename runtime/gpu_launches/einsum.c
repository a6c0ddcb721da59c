/* Einsum, as a chain of batched products between views. */

#include "ops/equation.h"
#include "runtime/gpu_launches/lower.h"

enum { STACK_RANK = 3 };

/* The view has an axis for each label of the equation, of size 1 for those that the operand lacks. */
typedef struct {
    View view;
    unsigned labels;
} Operand;

static Operand operand_of(const Equation *equation, const Subscripts *term, const View *view)
{
    Operand operand = {{view->dtype, equation->label_count, .offset = view->offset, .buffer = view->buffer}};
    for (int label = 0; label < equation->label_count; label++)
        operand.view.dims[label] = 1;
    for (int axis = 0; axis < term->rank; axis++) {
        int label = term->labels[axis];
        operand.labels |= 1U << label;
        operand.view.dims[label] = equation->sizes[label].constant;
        /* The strides of a diagonal add up. */
        operand.view.strides[label] += view->dims[axis] == 1 ? 0 : view->strides[axis];
    }
    return operand;
}

static unsigned labels_of(const Subscripts *term)
{
    unsigned labels = 0;
    for (int axis = 0; axis < term->rank; axis++)
        labels |= 1U << term->labels[axis];
    return labels;
}

static Status sum_unneeded(const Call *call, Operand *operand, unsigned needed)
{
    unsigned summed = operand->labels & ~needed;
    if (!summed)
        return OK;
    View source = operand->view;
    for (int label = 0; label < source.rank; label++)
        operand->view.dims[label] = summed >> label & 1 ? 1 : source.dims[label];
    operand->labels &= needed;
    TRY(gpu_temporary(call->backend, source.dtype, source.rank, operand->view.dims, &operand->view, call->err));
    return gpu_reduce(call->backend, (Reduction){COMBINE_SUM}, &source, summed, &operand->view, call->err);
}

/* The operand's axes, set after set, and the size of each set. Within a set they keep the order of their labels. */
static View arrange(const Operand *operand, const unsigned *sets, Subscripts *term, int64_t *sizes)
{
    View view = operand->view;
    view.rank = 0;
    for (int set = 0; set < STACK_RANK; set++) {
        sizes[set] = 1;
        for (int label = 0; label < operand->view.rank; label++) {
            if (!(sets[set] >> label & 1))
                continue;
            term->labels[view.rank] = label;
            sizes[set] *= view.dims[view.rank] = operand->view.dims[label];
            view.strides[view.rank++] = operand->view.strides[label];
        }
    }
    term->rank = view.rank;
    return view;
}

static Status stack_matrices(const Call *call, const Operand *operand, const unsigned *sets, View *stack)
{
    int64_t sizes[STACK_RANK];
    View view = arrange(operand, sets, &(Subscripts){0}, sizes);
    if (view_reshape(&view, STACK_RANK, sizes, stack))
        return OK;
    TRY(gpu_clone(call->backend, &view, view.dtype, &view, call->err));
    view_reshape(&view, STACK_RANK, sizes, stack);
    return OK;
}

/* Multiplies `total` by `next`, and keeps only the labels that are needed later. */
static Status contract(const Call *call, const Equation *equation, Operand *total, Operand next, unsigned needed)
{
    TRY(sum_unneeded(call, total, needed | next.labels));
    TRY(sum_unneeded(call, &next, needed | total->labels));
    unsigned shared = total->labels & next.labels, batch = shared & needed, inner = shared & ~needed;
    unsigned rows = total->labels & ~shared, columns = next.labels & ~shared;
    View left, right, product;
    TRY(stack_matrices(call, total, (unsigned[]){batch, rows, inner}, &left));
    TRY(stack_matrices(call, &next, (unsigned[]){batch, inner, columns}, &right));

    Operand shape = *total;
    for (int label = 0; label < equation->label_count; label++)
        shape.view.dims[label] = equation->sizes[label].constant;
    Subscripts term;
    product = arrange(&shape, (unsigned[]){batch, rows, columns}, &term, (int64_t[STACK_RANK]){0});
    TRY(gpu_temporary(call->backend, product.dtype, product.rank, product.dims, &product, call->err));
    *total = operand_of(equation, &term, &product);
    return gpu_product(call, &left, &right, (Epilogue){1}, &product);
}

static bool accepts_einsum(const Call *call)
{
    Infer infer = call_infer(call);
    Equation equation;
    return has_one_float_type(call) && read_equation(&infer, &equation) == OK && equation.label_count <= MAX_RANK;
}

static Status run_einsum(const Call *call)
{
    Infer infer = call_infer(call);
    Equation equation;
    TRY(read_equation(&infer, &equation));
    int count = call->node->input_count;
    Operand total = operand_of(&equation, equation.inputs, call->in[0]);
    Operand result = operand_of(&equation, &equation.output, call->out[0]);
    for (int i = 1; i < count; i++) {
        unsigned needed = result.labels;
        for (int later = i + 1; later < count; later++)
            needed |= labels_of(&equation.inputs[later]);
        TRY(contract(call, &equation, &total, operand_of(&equation, &equation.inputs[i], call->in[i]), needed));
    }
    TRY(sum_unneeded(call, &total, result.labels));
    /* In the output's order, so that it is written in whole vectors. */
    View source = *call->out[0];
    source.buffer = total.view.buffer;
    source.offset = total.view.offset;
    for (int axis = 0; axis < source.rank; axis++)
        source.strides[axis] = total.view.strides[equation.output.labels[axis]];
    return gpu_copy(call->backend, &source, call->out[0], call->err);
}

const KernelEntry einsum_kernels[] = {
    {DOMAIN_ONNX, "Einsum", {"product", ALL_INPUTS, .accepts = accepts_einsum, .run = run_einsum}},
    {0},
};
