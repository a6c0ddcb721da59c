#include "tests/unit/runtime/judge.h"

#include <math.h>

enum { ALLOWED_MULTIPLE = 4 };

static RunResult run_on_cpu(Script script)
{
    Error err;
    Session *session;
    RunResult result;
    Run run = script_run(&script);
    ASSERT_RUNS(session_open(script.model, &(SessionOptions){DEVICE_CPU, .threads = 1}, &session, &err), &err);
    ASSERT_RUNS(session_run(session, &run, &result, &err), &err);
    return result;
}

/* A value that is an output is rounded to its type, whatever the CPU would fuse. */
static Script with_every_rounding(Script script)
{
    Graph *graph = script.model->graph;
    FOR_EACH_NODE (node, graph)
        if (node->next && node_output(node, 0))
            graph_add_output(graph, (Port){node->outputs[0]->name, .rank = RANK_UNKNOWN}, node->outputs[0]);
    return script;
}

Judge judge_open(Arena *arena, const char *script, DType floats)
{
    RunResult exact = run_on_cpu(script_build_widened(arena, script, floats));
    if (floats == DTYPE_FLOAT32)
        return (Judge){exact, exact};
    RunResult plain = run_on_cpu(with_every_rounding(script_build(arena, script, floats)));
    plain.output_count = exact.output_count;
    return (Judge){exact, plain};
}

typedef struct {
    double largest, total;
} Sizes;

static void add_size(Sizes *sizes, double size)
{
    sizes->largest = fmax(sizes->largest, size);
    sizes->total += size;
}

static double distance(double actual, double exact)
{
    if (actual == exact || (isnan(actual) && isnan(exact)))
        return 0;
    return isfinite(actual - exact) ? fabs(actual - exact) : INFINITY;
}

/* The least error that a plain run is credited with. In float32 it is the measure itself, and so shows none. */
static double roundoff_of(DType dtype)
{
    return dtype == DTYPE_FLOAT16 ? 0x1p-12 : dtype == DTYPE_BFLOAT16 ? 0x1p-9 : dtype == DTYPE_FLOAT32 ? 0x1p-20 : 0;
}

static double share(double error, double plain_error, double least_error)
{
    return error == 0 ? 0 : error / (ALLOWED_MULTIPLE * fmax(plain_error, least_error));
}

double judge_output(const Judge *judge, size_t index, const Tensor *actual)
{
    const Tensor *exact = &judge->exact.outputs[index].tensor, *plain = &judge->plain.outputs[index].tensor;
    if (actual->dtype != plain->dtype || !tensor_same_shape(actual, exact))
        return INFINITY;
    Sizes values = {0}, errors = {0}, plain_errors = {0};
    for (int64_t i = 0, count = tensor_count(exact); i < count; i++) {
        double value = tensor_double(exact, i);
        add_size(&values, isfinite(value) ? fabs(value) : 0);
        add_size(&errors, distance(tensor_double(actual, i), value));
        add_size(&plain_errors, distance(tensor_double(plain, i), value));
    }
    double roundoff = roundoff_of(actual->dtype);
    return fmax(share(errors.largest, plain_errors.largest, roundoff * values.largest),
                share(errors.total, plain_errors.total, roundoff * values.total));
}
