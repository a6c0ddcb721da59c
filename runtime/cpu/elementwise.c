/* Arithmetic and activations on floats, with broadcasting. */

#include "ops/microsoft/defaults.h"
#include "runtime/cpu/floats.h"
#include "runtime/program.h"

#include <string.h>

enum { RUN = 1024, TASK_RUNS = 8, MOST_OPERANDS = 3 };

/* First the operands are combined into one, if there are several. Then `unary` is applied. */
typedef struct {
    int operands;
    Binary binary; /* of two; three are a condition and two choices */
    Unary unary;
    float alpha;
} Elementwise;

static bool is_constant_two(const Value *value)
{
    const Tensor *tensor = value_constant(value);
    return tensor && tensor_count(tensor) == 1 && dtype_is_number(tensor->dtype) && tensor_double(tensor, 0) == 2;
}

static bool read_elementwise(const Node *node, Elementwise *formula)
{
    static const struct {
        const char *domain, *name;
        Elementwise formula;
    } table[] = {
        {DOMAIN_ONNX, "Add", {2, BINARY_ADD}},
        {DOMAIN_ONNX, "Sub", {2, BINARY_SUBTRACT}},
        {DOMAIN_ONNX, "Mul", {2, BINARY_MULTIPLY}},
        {DOMAIN_ONNX, "Div", {2, BINARY_DIVIDE}},
        {DOMAIN_ONNX, "Where", {3}},
        {DOMAIN_ONNX, "Cast", {1}},
        {DOMAIN_ONNX, "Neg", {1, .unary = UNARY_SCALE, -1}},
        {DOMAIN_ONNX, "Pow", {1, .unary = UNARY_SQUARE}},
        {DOMAIN_ONNX, "Relu", {1, .unary = UNARY_RELU}},
        {DOMAIN_ONNX, "Sigmoid", {1, .unary = UNARY_SIGMOID}},
        {DOMAIN_ONNX, "Tanh", {1, .unary = UNARY_TANH}},
        {DOMAIN_ONNX, "Erf", {1, .unary = UNARY_ERF}},
        {DOMAIN_ONNX, "Gelu", {1, .unary = UNARY_GELU}},
        {DOMAIN_ONNX, "Swish", {1, .unary = UNARY_SWISH, 1}},
        {DOMAIN_MICROSOFT, "Gelu", {1, .unary = UNARY_GELU}},
        {DOMAIN_MICROSOFT, "BiasGelu", {2, BINARY_ADD, UNARY_GELU}},
        {DOMAIN_MICROSOFT, "FastGelu", {2, BINARY_ADD, UNARY_TANH_GELU}},
        {DOMAIN_MICROSOFT, "QuickGelu", {1, .unary = UNARY_SWISH, QUICK_GELU_ALPHA}},
    };
    for (size_t i = 0; i < COUNT_OF(table); i++) {
        if (strcmp(table[i].name, node->op_type) != 0 || strcmp(table[i].domain, node->domain) != 0)
            continue;
        *formula = table[i].formula;
        if (formula->operands == 2 && !node_input(node, 1))
            formula->operands = 1;
        if (formula->unary == UNARY_SWISH)
            formula->alpha = node_float(node, "alpha", formula->alpha);
        if (node_is(node, "Gelu") && strcmp(node_string(node, "approximate", ""), "tanh") == 0)
            formula->unary = UNARY_TANH_GELU;
        return formula->unary != UNARY_SQUARE || is_constant_two(node_input(node, 1));
    }
    return false;
}

typedef struct {
    const Simd *simd;
    Elementwise formula;
    FloatReader operands[MOST_OPERANDS];
    const View *output;
    int64_t count;
} Job;

static void compute_run(const Job *job, int64_t first, int64_t count)
{
    const Elementwise *formula = &job->formula;
    float buffers[MOST_OPERANDS][RUN];
    const float *x = reader_run(&job->operands[0], first, count, buffers[0]);
    float *result = writer_begin(job->output, first, buffers[0]);
    if (formula->operands > 1) {
        const float *y = reader_run(&job->operands[1], first, count, buffers[1]);
        if (formula->operands == 2)
            job->simd->binary(formula->binary, x, y, result, count);
        else
            job->simd->select(x, y, reader_run(&job->operands[2], first, count, buffers[2]), result, count);
        x = result;
    }
    if (formula->unary != UNARY_IDENTITY) {
        job->simd->unary(formula->unary, formula->alpha, x, result, count);
        x = result;
    }
    writer_end(job->simd, job->output, first, count, x);
}

static void compute_part(const void *context, int64_t index, int worker)
{
    const Job *job = context;
    for (int64_t run = index * TASK_RUNS; run < (index + 1) * TASK_RUNS && run * RUN < job->count; run++)
        compute_run(job, run * RUN, part_at(run * RUN, job->count, RUN));
    (void)worker;
}

static Status run_elementwise(const Call *call)
{
    const Cpu *cpu = call->backend;
    if (!*call->prepared) {
        *call->prepared = NEW(call->lasting, Elementwise);
        read_elementwise(call->node, *call->prepared);
    }
    Job job = {cpu->simd, *(Elementwise *)*call->prepared, .output = call->out[0], view_count(call->out[0])};
    for (int i = 0; i < job.formula.operands; i++)
        job.operands[i] = float_reader(cpu->simd, call->in[i], job.output);
    thread_pool_run(cpu->threads, parts_of(job.count, RUN * TASK_RUNS), (double)job.count, compute_part, &job);
    return OK;
}

static bool accepts_choices(const Call *call)
{
    return computes_as_float(call->out[0]->dtype);
}

const Kernel *find_elementwise_kernel(const Node *node)
{
    static const Kernel arithmetic = {"elementwise", ALL_INPUTS, .accepts = accepts_floats, .run = run_elementwise};
    static const Kernel choice = {"elementwise", ALL_INPUTS, .accepts = accepts_choices, .run = run_elementwise};
    Elementwise formula;
    if (!read_elementwise(node, &formula))
        return NULL;
    return formula.operands == MOST_OPERANDS ? &choice : &arithmetic;
}
