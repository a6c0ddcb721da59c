#include "ops/equation.h"

#include <string.h>

/* A symbol is a letter, or below 'A' the place of an axis under an ellipsis, counted from its end. */
enum { SYMBOLS = 'z' + 1, NO_ELLIPSIS = -1, ELLIPSIS_LENGTH = 3 };

typedef struct {
    const Infer *infer;
    const char *next;
    Equation *equation;
    int ellipsis_rank;
    int uses[SYMBOLS], labels[SYMBOLS];
} Parser;

/* A term as it is written. */
typedef struct {
    int count, ellipsis_at;
    int letters[MAX_RANK];
} Spelling;

static Status read_spelling(Parser *parser, Spelling *spelling)
{
    *spelling = (Spelling){.ellipsis_at = NO_ELLIPSIS};
    for (char c; (c = *parser->next) && c != ',' && c != '-'; parser->next++) {
        bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
        if (is_letter && spelling->count == MAX_RANK)
            return unsupported(parser->infer, "a term of the equation has more than %d letters", MAX_RANK);
        if (is_letter) {
            spelling->letters[spelling->count++] = (unsigned char)c;
        } else if (spelling->ellipsis_at == NO_ELLIPSIS && strncmp(parser->next, "...", ELLIPSIS_LENGTH) == 0) {
            spelling->ellipsis_at = spelling->count;
            parser->next += ELLIPSIS_LENGTH - 1;
        } else if (c != ' ') {
            return reject(parser->infer, "the equation is malformed at '%s'", parser->next);
        }
    }
    return OK;
}

static int symbol_at(const Spelling *spelling, int rank, int axis)
{
    int hidden = rank - spelling->count, at = spelling->ellipsis_at;
    if (at == NO_ELLIPSIS || axis < at)
        return spelling->letters[axis];
    return axis < at + hidden ? at + hidden - 1 - axis : spelling->letters[axis - hidden];
}

/* A label's sizes broadcast between inputs, but not along a diagonal. */
static Status add_axis(Parser *parser, int input, int symbol)
{
    const Infer *infer = parser->infer;
    Equation *equation = parser->equation;
    Subscripts *term = &equation->inputs[input];
    const Dim *sizes = infer->in[input]->dims;
    if (parser->uses[symbol]++ == 0) {
        if (equation->label_count == MAX_LABELS)
            return unsupported(infer, "the equation has more than %d labels", MAX_LABELS);
        equation->sizes[equation->label_count] = dim_of(1);
        parser->labels[symbol] = equation->label_count++;
    }
    int label = parser->labels[symbol], axis = term->rank++;
    term->labels[axis] = label;
    for (int earlier = 0; earlier < axis; earlier++)
        if (term->labels[earlier] == label)
            TRY(require_equal(infer, sizes[earlier], sizes[axis], "the sizes along a diagonal"));
    Type joint = {.rank = 1, .dims = {equation->sizes[label]}};
    TRY(broadcast_into(infer, &joint, 1, &sizes[axis]));
    equation->sizes[label] = joint.dims[0];
    return OK;
}

static Status read_input_term(Parser *parser, int input)
{
    Spelling spelling;
    TRY(read_spelling(parser, &spelling));
    int rank = parser->infer->in[input]->rank, hidden = rank - spelling.count;
    if (hidden < 0 || (hidden > 0 && spelling.ellipsis_at == NO_ELLIPSIS))
        return reject(parser->infer, "the equation names %d axes of input %d, which has %d", spelling.count, input,
                      rank);
    parser->ellipsis_rank = hidden > parser->ellipsis_rank ? hidden : parser->ellipsis_rank;
    for (int axis = 0; axis < rank; axis++)
        TRY(add_axis(parser, input, symbol_at(&spelling, rank, axis)));
    return OK;
}

/* With no arrow: the ellipsis, then the letters that occur once, in order. */
static void imply_output(Parser *parser)
{
    Subscripts *output = &parser->equation->output;
    for (int symbol = parser->ellipsis_rank - 1; symbol >= 0; symbol--)
        output->labels[output->rank++] = parser->labels[symbol];
    for (int symbol = 'A'; symbol < SYMBOLS; symbol++)
        if (parser->uses[symbol] == 1)
            output->labels[output->rank++] = parser->labels[symbol];
}

static Status read_output_term(Parser *parser)
{
    Spelling spelling;
    TRY(read_spelling(parser, &spelling));
    if (*parser->next)
        return reject(parser->infer, "the equation is malformed at '%s'", parser->next);
    Subscripts *output = &parser->equation->output;
    output->rank = spelling.count + (spelling.ellipsis_at == NO_ELLIPSIS ? 0 : parser->ellipsis_rank);
    for (int axis = 0; axis < output->rank; axis++) {
        int symbol = symbol_at(&spelling, output->rank, axis);
        if (parser->uses[symbol] == 0)
            return reject(parser->infer, "the output's label '%c' comes twice, or in no input", symbol);
        parser->uses[symbol] = 0;
        output->labels[axis] = parser->labels[symbol];
    }
    return OK;
}

Status read_equation(const Infer *infer, Equation *equation)
{
    int inputs = infer->node->input_count;
    if (inputs > MAX_EINSUM_INPUTS)
        return unsupported(infer, "has more than %d inputs", MAX_EINSUM_INPUTS);
    *equation = (Equation){0};
    Parser parser = {infer, node_string(infer->node, "equation", ""), equation};
    for (int i = 0; i < inputs; i++) {
        if (i > 0 && *parser.next++ != ',')
            return reject(infer, "the equation has %d terms for %d inputs", i, inputs);
        TRY(read_input_term(&parser, i));
    }
    if (!*parser.next) {
        imply_output(&parser);
        return OK;
    }
    if (strncmp(parser.next, "->", 2) != 0)
        return reject(infer, "the equation goes on with '%s' after its %d inputs", parser.next, inputs);
    parser.next += 2;
    return read_output_term(&parser);
}
