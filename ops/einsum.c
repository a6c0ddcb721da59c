/* Einsum, as a chain of batched matrix products. */

#include "ops/equation.h"
#include "ops/families.h"
#include "ops/matmul.h"

static Status einsum_infer(Infer *infer)
{
    Equation equation;
    TRY(read_equation(infer, &equation));
    TRY(infer_rank(infer, equation.output.rank));
    for (int axis = 0; axis < equation.output.rank; axis++)
        infer->out->dims[axis] = equation.sizes[equation.output.labels[axis]];
    return OK;
}

/* Dense elements in float64 or int64. A size is its label's, or 1. */
typedef struct {
    Subscripts term;
    int64_t dims[MAX_LABELS];
    void *data;
} Operand;

typedef struct {
    Eval *eval;
    Equation equation;
    DType wide;
} Einsum;

typedef uint32_t LabelSet;

static LabelSet labels_of(const Subscripts *term)
{
    LabelSet set = 0;
    for (int axis = 0; axis < term->rank; axis++)
        set |= 1U << term->labels[axis];
    return set;
}

/* Returns how many elements the new axes span. */
static int64_t append_axes(const Einsum *einsum, Operand *operand, LabelSet set)
{
    int first = operand->term.rank;
    for (int label = 0; label < einsum->equation.label_count; label++) {
        if (set >> label & 1) {
            operand->dims[operand->term.rank] = einsum->equation.sizes[label].constant;
            operand->term.labels[operand->term.rank++] = label;
        }
    }
    return shape_count(operand->term.rank - first, operand->dims + first);
}

/* With one axis for each label. The strides of a diagonal add up. */
static Layout layout_by_label(const Operand *operand)
{
    Layout own = broadcast_layout(operand->term.rank, operand->dims, operand->term.rank), layout = {0};
    for (int axis = 0; axis < operand->term.rank; axis++)
        layout.strides[operand->term.labels[axis]] += own.strides[axis];
    return layout;
}

/* Fills `target`, whose labels and sizes are set, and sums over the labels that it lacks. */
static Status project(const Einsum *einsum, const Operand *source, Operand *target)
{
    Tensor flat = {einsum->wide, 1, {shape_count(target->term.rank, target->dims)}};
    TRY(tensor_allocate(einsum->eval->arena, &flat, einsum->eval->err));
    fill_tensor(&flat, NULL);
    target->data = flat.data;

    int64_t dims[MAX_LABELS];
    for (int label = 0; label < einsum->equation.label_count; label++)
        dims[label] = labels_of(&source->term) >> label & 1 ? einsum->equation.sizes[label].constant : 1;
    Walk walk;
    walk_start(&walk, einsum->equation.label_count, dims, 2,
               (Layout[]){layout_by_label(source), layout_by_label(target)});
    while (walk_next(&walk)) {
        for (int64_t i = 0; i < walk.length; i++) {
            int64_t from = walk.at[0] + i * walk.step[0], to = walk.at[1] + i * walk.step[1];
            if (einsum->wide == DTYPE_FLOAT64)
                ((double *)target->data)[to] += ((const double *)source->data)[from];
            else
                ((uint64_t *)target->data)[to] += ((const uint64_t *)source->data)[from];
        }
    }
    return OK;
}

/* Rearranges an operand into a stack of matrices, whose three axes each hold one set of labels. */
static Status stack_matrices(const Einsum *einsum, const Operand *source, const LabelSet *sets, Tensor *stack)
{
    Operand arranged = {0};
    *stack = (Tensor){einsum->wide, 3};
    for (int axis = 0; axis < stack->rank; axis++)
        stack->dims[axis] = append_axes(einsum, &arranged, sets[axis]);
    TRY(project(einsum, source, &arranged));
    stack->data = arranged.data;
    return OK;
}

/* Multiplies `total` by `next`, and keeps only the labels that are needed later. */
static Status contract(const Einsum *einsum, Operand *total, const Operand *next, LabelSet needed)
{
    LabelSet left = labels_of(&total->term), right = labels_of(&next->term);
    LabelSet batch = left & right & needed, inner = left & right & ~needed;
    LabelSet rows = left & ~right & needed, columns = right & ~left & needed;
    Tensor a, b;
    TRY(stack_matrices(einsum, total, (LabelSet[]){batch, rows, inner}, &a));
    TRY(stack_matrices(einsum, next, (LabelSet[]){batch, inner, columns}, &b));
    Tensor product = {einsum->wide, 3, {a.dims[0], a.dims[1], b.dims[2]}};
    TRY(tensor_allocate(einsum->eval->arena, &product, einsum->eval->err));
    *total = (Operand){.data = product.data};
    append_axes(einsum, total, batch);
    append_axes(einsum, total, rows);
    append_axes(einsum, total, columns);
    return multiply_tensors(einsum->eval, &a, &b, &product);
}

static Operand operand_of(const Subscripts *term, const Tensor *tensor)
{
    Operand operand = {*term, .data = tensor->data};
    for (int axis = 0; axis < tensor->rank; axis++)
        operand.dims[axis] = tensor->dims[axis];
    return operand;
}

static Status read_operand(const Einsum *einsum, int input, Operand *operand)
{
    Tensor wide;
    TRY(eval_converted(einsum->eval, einsum->eval->in[input], einsum->wide, &wide));
    *operand = operand_of(&einsum->equation.inputs[input], &wide);
    return OK;
}

static Status contract_inputs(const Einsum *einsum, Operand *total)
{
    int count = einsum->eval->node->input_count;
    TRY(read_operand(einsum, 0, total));
    for (int i = 1; i < count; i++) {
        Operand next;
        TRY(read_operand(einsum, i, &next));
        LabelSet needed = labels_of(&einsum->equation.output);
        for (int later = i + 1; later < count; later++)
            needed |= labels_of(&einsum->equation.inputs[later]);
        TRY(contract(einsum, total, &next, needed));
    }
    return OK;
}

static Status einsum_eval(Eval *eval)
{
    Einsum einsum = {eval, .wide = dtype_is_float(eval->out->dtype) ? DTYPE_FLOAT64 : DTYPE_INT64};
    Inspection inspection;
    TRY(read_equation(inspect_eval(&inspection, eval), &einsum.equation));
    Dim terms = dim_product(einsum.equation.label_count, einsum.equation.sizes);
    if (dim_is(terms, 0)) {
        fill_tensor(eval->out, NULL);
        return OK;
    }
    if (!shape_is_sane(1, &terms.constant))
        return reject(eval, "the sum has too many terms");

    Operand total, result = operand_of(&einsum.equation.output, eval->out);
    TRY(contract_inputs(&einsum, &total));
    TRY(project(&einsum, &total, &result));
    write_elements(eval->out, 0, 1, tensor_count(eval->out), einsum.wide, result.data);
    return OK;
}

static void einsum_depends(const Link *link, Dependence *on)
{
    Equation equation;
    if (read_equation(link->infer, &equation) != OK)
        return;
    const Subscripts *own = &equation.inputs[link->input];
    for (int axis = 0; axis < own->rank; axis++)
        for (int kept = 0; kept < equation.output.rank; kept++)
            if (own->labels[axis] == equation.output.labels[kept])
                follow_result_axis(link, axis, kept, on);
}

const OpDef einsum_ops[] = {
    ONNX_OP("Einsum", 12, {1, VARIADIC}, {1, 1}, {T_NUMBER, T_AS_0}, {T_AS_0}, .infer = einsum_infer,
            .eval = einsum_eval, .depends = einsum_depends, .kind = KIND_PRODUCT, .purposes = {[1] = FOR_WEIGHT},
            .halves = HALVES_FLOAT16),
    {0},
};
