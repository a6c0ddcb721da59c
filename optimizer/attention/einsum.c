/* An Einsum of two operands is a MatMul between Transposes, or a Mul. */

#include "graph/recipe.h"
#include "optimizer/passes.h"

#include <ctype.h>
#include <string.h>

typedef struct {
    char letters[MAX_RANK + 1];
} Letters;

static bool has(const Letters *axes, char letter)
{
    return strchr(axes->letters, letter) != NULL;
}

static bool append(Letters *axes, char letter)
{
    size_t length = strlen(axes->letters);
    if (length == MAX_RANK || has(axes, letter))
        return false;
    axes->letters[length] = letter;
    return true;
}

/* An ellipsis becomes as many digits as the first operand has axes to spare. */
static bool parse(const Node *node, Letters sides[3])
{
    const char *equation = node_string(node, "equation", ""), *dots = strstr(equation, "...");
    int side = 0, spare = node->inputs[0]->type.rank;
    for (const char *c = equation; *c && *c != ','; c++)
        spare -= isalpha((unsigned char)*c) != 0;
    for (const char *c = equation; *c; c++) {
        if (isalpha((unsigned char)*c) && !append(&sides[side], *c))
            return false;
        for (int i = 0; c == dots && i < spare; i++)
            if (!append(&sides[side], (char)('0' + i)))
                return false;
        dots = c == dots ? strstr(c + strlen("..."), "...") : dots;
        if ((*c == ',' || *c == '>') && ++side > 2)
            return false;
    }
    return side == 2 && strlen(sides[0].letters) == (size_t)node->inputs[0]->type.rank &&
           strlen(sides[1].letters) == (size_t)node->inputs[1]->type.rank;
}

/* Puts the axes in the wanted order, with one of size 1 for each letter that the value lacks. */
static Value *build_arranged(Builder *build, Value *value, const Letters *axes, const Letters *wanted)
{
    int64_t permutation[MAX_RANK], missing[MAX_RANK];
    int rank = 0, missing_count = 0;
    for (int i = 0; wanted->letters[i]; i++) {
        if (has(axes, wanted->letters[i]))
            permutation[rank++] = strchr(axes->letters, wanted->letters[i]) - axes->letters;
        else
            missing[missing_count++] = i;
    }
    return build_unsqueeze(build, build_transpose(build, value, rank, permutation), missing_count, missing);
}

/* The last of the result's letters that only this operand has, or 0. */
static char own_letter(const Letters sides[3], int operand)
{
    char own = 0;
    for (const char *c = sides[2].letters; *c; c++)
        if (has(&sides[operand], *c) && !has(&sides[!operand], *c))
            own = *c;
    return own;
}

static Value *build_product(Builder *build, const Node *node, const Letters sides[3], char summed)
{
    char row = own_letter(sides, 0), column = own_letter(sides, 1);
    Letters left = {{0}};
    for (const char *c = sides[2].letters; *c; c++)
        if (*c != row && *c != column)
            append(&left, *c);
    Letters right = left, result = left;
    if (!row || !column || !append(&left, row) || !append(&left, summed))
        return NULL;
    append(&right, summed);
    append(&right, column);
    append(&result, row);
    append(&result, column);
    Value *first = build_arranged(build, node->inputs[0], &sides[0], &left);
    Value *product = BUILD(build, "MatMul", first, build_arranged(build, node->inputs[1], &sides[1], &right));
    return build_arranged(build, product, &result, &sides[2]);
}

static Dim size_along(const Value *value, const Letters *axes, char letter)
{
    return value_dim(value, (int)(strchr(axes->letters, letter) - axes->letters));
}

/* Layers that share a weight share its matrix. */
static Value *matrix_of(Rewrite *rw, const Value *weight, const int64_t sizes[2], bool is_transposed)
{
    const int64_t key[] = {(int64_t)(intptr_t)weight, sizes[0], is_transposed};
    void **known = table_slot(&rw->masks, key, sizeof key);
    if (!*known) {
        Arena *arena = rw->model->arena;
        const Tensor *stored =
            tensor_reshaped(arena, weight->type.constant, INTS(sizes[is_transposed], sizes[!is_transposed]));
        *known = graph_add_constant(rw->graph, weight->name, is_transposed ? tensor_transposed(arena, stored) : stored);
    }
    return *known;
}

/* A weight with axes for the heads is a matrix all the same, if the summed axes are its first or its last. */
static Value *build_projection(Rewrite *rw, const Node *node, const Letters sides[3], const Letters *summed)
{
    Builder *build = rw->build;
    Value *weight = node->inputs[1];
    Letters rows = {{0}}, inner = {{0}}, columns = {{0}};
    int64_t sizes[] = {1, 1};
    for (const char *c = sides[1].letters; *c; c++) {
        Dim size = size_along(weight, &sides[1], *c);
        if (has(&sides[0], *c) && (!has(summed, *c) || !dim_equal(size, size_along(node->inputs[0], &sides[0], *c))))
            return NULL;
        append(has(summed, *c) ? &inner : &columns, *c);
        sizes[!has(summed, *c)] *= size.constant;
    }
    bool is_transposed = !has(summed, sides[1].letters[0]);
    bool is_matrix = !is_transposed && weight->type.rank == 2 && columns.letters[0];
    /* The file would hold a tied embedding twice. */
    if (!(is_matrix || weight->type.rank > 2 || value_only_reader(weight)) ||
        !strstr(sides[1].letters, inner.letters) || !strstr(sides[1].letters, columns.letters))
        return NULL;
    Dim shape[MAX_RANK];
    int rank = 0;
    for (const char *c = sides[0].letters; *c; c++)
        if (!has(summed, *c) && append(&rows, *c))
            shape[rank++] = size_along(node->inputs[0], &sides[0], *c);
    Letters left = rows, result = rows;
    for (const char *c = inner.letters; *c; c++)
        append(&left, *c);
    shape[rank] = dim_of(sizes[0]);
    Value *tokens = build_reshape(build, build_arranged(build, node->inputs[0], &sides[0], &left), rank + 1, shape);

    Value *flat = is_matrix ? weight : matrix_of(rw, weight, sizes, is_transposed);
    for (const char *c = columns.letters; *c; c++)
        if (append(&result, *c))
            shape[rank++] = size_along(weight, &sides[1], *c);
    return build_arranged(build, build_reshape(build, BUILD(build, "MatMul", tokens, flat), rank, shape), &result,
                          &sides[2]);
}

static Value *build_spelled_out(Rewrite *rw, const Node *node)
{
    Builder *build = rw->build;
    Letters sides[3] = {{{0}}}, summed = {{0}};
    if (!parse(node, sides))
        return NULL;
    for (int operand = 0; operand < 2; operand++) {
        for (const char *c = sides[operand].letters; *c; c++) {
            if (!has(&sides[2], *c) && !has(&sides[!operand], *c))
                return NULL;
            if (!has(&sides[2], *c))
                append(&summed, *c);
        }
    }
    const Value *weight = node->inputs[1];
    Value *projected = summed.letters[0] && weight->type.constant ? build_projection(rw, node, sides, &summed) : NULL;
    /* Any other stack of weights is best left to Einsum. */
    if (projected || (summed.letters[0] && weight->type.constant && weight->type.rank > 2))
        return projected;
    if (summed.letters[0])
        return summed.letters[1] ? NULL : build_product(build, node, sides, summed.letters[0]);
    Value *first = build_arranged(build, node->inputs[0], &sides[0], &sides[2]);
    return BUILD(build, "Mul", first, build_arranged(build, node->inputs[1], &sides[1], &sides[2]));
}

Status respell_einsums(Rewrite *rw)
{
    FOR_EACH_NODE (node, rw->graph) {
        if (!node->op || !node_is(node, "Einsum") || node->input_count != 2 ||
            !dtype_is_float(node->outputs[0]->type.dtype) || node->outputs[0]->type.rank == RANK_UNKNOWN)
            continue;
        rewrite_at(rw, node);
        Value *result = build_spelled_out(rw, node);
        /* Unlike MatMul, Einsum may broadcast the summed axis. */
        if (rw->build->status == BAD_MODEL)
            rw->build->status = OK;
        else if (result)
            value_replace(node->outputs[0], result);
    }
    return OK;
}
