/* LSTM, as in the codecs and predictors around speech transformers. */

#include "ops/eval.h"
#include "ops/families.h"
#include "ops/gate_functions.h"

#include <math.h>

enum { SEQUENCE, WEIGHTS, RECURRENCE, BIASES, LENGTHS, FIRST_HIDDEN, FIRST_CELL, PEEPHOLES, LSTM_INPUTS };
enum { ALL_HIDDEN, LAST_HIDDEN, LAST_CELL, LSTM_OUTPUTS };
enum { INPUT_GATE, OUTPUT_GATE, FORGET_GATE, CELL_GATE, GATES, PEEPHOLE_GATES = CELL_GATE };
enum { OF_GATES, OF_CANDIDATE, OF_CELL, FUNCTIONS, MOST_FUNCTIONS = 2 * FUNCTIONS };
enum { FORWARD, REVERSE, BIDIRECTIONAL };

static const char *const directions[] = {"forward", "reverse", "bidirectional", NULL};

#define SHAPE(...) ((Type){.rank = COUNT_OF(((Dim[]){__VA_ARGS__})), .dims = {__VA_ARGS__}})

static Status require_shape(const Infer *infer, int input, Type shape)
{
    TRY(require_rank(infer, input, shape.rank, shape.rank));
    for (int axis = 0; infer_input(infer, input) && axis < shape.rank; axis++)
        TRY(require_equal(infer, infer->in[input]->dims[axis], shape.dims[axis], "the sizes of the inputs"));
    return OK;
}

static Status read_functions(const Infer *infer, int ways, GateFunction *functions)
{
    static const char *const usual[MOST_FUNCTIONS] = {"Sigmoid", "Tanh", "Tanh", "Sigmoid", "Tanh", "Tanh"};
    return read_gate_functions(infer, ways * FUNCTIONS, usual, functions);
}

static Status lstm_infer(Infer *infer)
{
    const Node *node = infer->node;
    int direction;
    TRY(infer_choice(infer, "direction", directions, &direction));
    TRY(require_rank(infer, SEQUENCE, 3, 3));
    TRY(require_rank(infer, RECURRENCE, 3, 3));
    GateFunction functions[MOST_FUNCTIONS];
    if (is_to_run(infer))
        TRY(read_functions(infer, direction == BIDIRECTIONAL ? 2 : 1, functions));

    bool batch_first = node_int(node, "layout", 0);
    const Dim *sizes = infer->in[SEQUENCE]->dims;
    Dim steps = sizes[batch_first], batch = sizes[!batch_first], ways = dim_of(direction == BIDIRECTIONAL ? 2 : 1);
    Dim width = infer->in[RECURRENCE]->dims[2], gates = dim_mul(width, dim_of(GATES));
    Type state = batch_first ? SHAPE(batch, ways, width) : SHAPE(ways, batch, width);
    TRY(require_shape(infer, WEIGHTS, SHAPE(ways, gates, sizes[2])));
    TRY(require_shape(infer, RECURRENCE, SHAPE(ways, gates, width)));
    TRY(require_shape(infer, BIASES, SHAPE(ways, dim_add(gates, gates))));
    TRY(require_shape(infer, LENGTHS, SHAPE(batch)));
    TRY(require_shape(infer, FIRST_HIDDEN, state));
    TRY(require_shape(infer, FIRST_CELL, state));
    TRY(require_shape(infer, PEEPHOLES, SHAPE(ways, dim_mul(width, dim_of(PEEPHOLE_GATES)))));
    Type all = batch_first ? SHAPE(batch, steps, ways, width) : SHAPE(steps, ways, batch, width);
    for (int i = 0; i < node->output_count; i++)
        copy_shape(&infer->out[i], i == ALL_HIDDEN ? &all : &state);
    return OK;
}

typedef struct {
    Eval *eval;
    const double *in[LSTM_INPUTS];
    int64_t steps, batch, features, width, ways;
    bool batch_first, couples_gates;
    GateFunction functions[MOST_FUNCTIONS];
    double limit;
    double *hidden, *cell, *gates; /* of one row in one direction */
} Lstm;

static double dot(const double *a, const double *b, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static double gate_input(const Lstm *lstm, int64_t way, int gate, int64_t unit)
{
    double value = lstm->gates[gate * lstm->width + unit];
    if (lstm->in[PEEPHOLES] && gate < PEEPHOLE_GATES)
        value += lstm->in[PEEPHOLES][(way * PEEPHOLE_GATES + gate) * lstm->width + unit] * lstm->cell[unit];
    return value > lstm->limit ? lstm->limit : value < -lstm->limit ? -lstm->limit : value;
}

static double opening(const Lstm *lstm, int64_t way, int gate, int64_t unit)
{
    const GateFunction *function = &lstm->functions[way * FUNCTIONS + (gate == CELL_GATE ? OF_CANDIDATE : OF_GATES)];
    return apply_gate_function(function, gate_input(lstm, way, gate, unit));
}

static void advance(const Lstm *lstm, int64_t way, const double *x)
{
    int64_t count = GATES * lstm->width;
    for (int64_t i = 0; i < count; i++) {
        lstm->gates[i] = dot(lstm->in[WEIGHTS] + (way * count + i) * lstm->features, x, lstm->features) +
                         dot(lstm->in[RECURRENCE] + (way * count + i) * lstm->width, lstm->hidden, lstm->width);
        if (lstm->in[BIASES])
            lstm->gates[i] += lstm->in[BIASES][2 * way * count + i] + lstm->in[BIASES][(2 * way + 1) * count + i];
    }
    for (int64_t unit = 0; unit < lstm->width; unit++) {
        double admitted = opening(lstm, way, INPUT_GATE, unit);
        double kept = lstm->couples_gates ? 1 - admitted : opening(lstm, way, FORGET_GATE, unit);
        lstm->cell[unit] = kept * lstm->cell[unit] + admitted * opening(lstm, way, CELL_GATE, unit);
        lstm->hidden[unit] = opening(lstm, way, OUTPUT_GATE, unit) *
                             apply_gate_function(&lstm->functions[way * FUNCTIONS + OF_CELL], lstm->cell[unit]);
    }
}

static void emit(const Lstm *lstm, int output, int64_t slot, const double *values)
{
    Tensor *tensor = eval_output(lstm->eval, output);
    if (tensor)
        write_elements(tensor, slot * lstm->width, 1, lstm->width, DTYPE_FLOAT64, values);
}

static void run_row(const Lstm *lstm, int64_t row, int64_t way, bool backwards, int64_t length)
{
    int64_t state = lstm->batch_first ? row * lstm->ways + way : way * lstm->batch + row;
    for (int64_t unit = 0; unit < lstm->width; unit++) {
        lstm->hidden[unit] = lstm->in[FIRST_HIDDEN] ? lstm->in[FIRST_HIDDEN][state * lstm->width + unit] : 0;
        lstm->cell[unit] = lstm->in[FIRST_CELL] ? lstm->in[FIRST_CELL][state * lstm->width + unit] : 0;
    }
    for (int64_t i = 0; i < length; i++) {
        int64_t step = backwards ? length - 1 - i : i;
        int64_t token = lstm->batch_first ? row * lstm->steps + step : step * lstm->batch + row;
        advance(lstm, way, lstm->in[SEQUENCE] + token * lstm->features);
        emit(lstm, ALL_HIDDEN, lstm->batch_first ? token * lstm->ways + way : step * lstm->ways * lstm->batch + state,
             lstm->hidden);
    }
    emit(lstm, LAST_HIDDEN, state, lstm->hidden);
    emit(lstm, LAST_CELL, state, lstm->cell);
}

static Status open_lstm(Eval *eval, Lstm *lstm)
{
    const int64_t *sizes = eval->in[SEQUENCE]->dims, *recurrence = eval->in[RECURRENCE]->dims;
    bool batch_first = node_int(eval->node, "layout", 0);
    *lstm = (Lstm){eval,
                   .steps = sizes[batch_first],
                   .batch = sizes[!batch_first],
                   .features = sizes[2],
                   .width = recurrence[2],
                   .ways = recurrence[0],
                   .batch_first = batch_first,
                   .couples_gates = node_int(eval->node, "input_forget", 0),
                   .limit = node_float(eval->node, "clip", INFINITY)};
    Inspection inspection;
    TRY(read_functions(inspect_eval(&inspection, eval), (int)lstm->ways, lstm->functions));
    for (int i = 0; i < LSTM_INPUTS; i++) {
        Tensor wide = {0};
        if (eval_input(eval, i))
            TRY(eval_converted(eval, eval->in[i], DTYPE_FLOAT64, &wide));
        lstm->in[i] = wide.data;
    }
    lstm->hidden = eval_scratch(eval, DTYPE_FLOAT64, lstm->width);
    lstm->cell = eval_scratch(eval, DTYPE_FLOAT64, lstm->width);
    lstm->gates = eval_scratch(eval, DTYPE_FLOAT64, GATES * lstm->width);
    return lstm->hidden && lstm->cell && lstm->gates ? OK : OUT_OF_MEMORY;
}

static Status lstm_eval(Eval *eval)
{
    Lstm lstm;
    TRY(open_lstm(eval, &lstm));
    if (eval_output(eval, ALL_HIDDEN))
        fill_tensor(&eval->out[ALL_HIDDEN], NULL);
    bool reversed = eval_choice(eval, "direction", directions) == REVERSE;
    for (int64_t row = 0; row < lstm.batch; row++) {
        int64_t length = eval_input(eval, LENGTHS) ? tensor_integer(eval->in[LENGTHS], row) : lstm.steps;
        if (length < 0 || length > lstm.steps)
            return fail(eval->err, BAD_INPUT, "the length %" PRId64 " is out of range", length);
        for (int64_t way = 0; way < lstm.ways; way++)
            run_row(&lstm, row, way, reversed || way > 0, length);
    }
    return OK;
}

const OpDef lstm_ops[] = {
    ONNX_OP("LSTM", 7, {3, LSTM_INPUTS}, {0, LSTM_OUTPUTS},
            {T_FLOAT, T_AS_0, T_AS_0, T_AS_0, T_INDEX, T_AS_0, T_AS_0, T_AS_0}, {T_AS_0, T_AS_0, T_AS_0},
            .infer = lstm_infer, .eval = lstm_eval, .flags = "input_forget"),
    {0},
};
