/* Nodes that compute symbolic sizes from the shapes of the model's inputs. */

#include "simplify/builder.h"

/* Where to look for an axis that equals a sum of sizes. A decoder's many caches follow its mask and need no look. */
enum { INPUTS_SEARCHED = 16 };

/* A size is computed as a scalar or as a list of one, so that neither needs a Squeeze or an Unsqueeze. */
typedef enum { AS_SCALAR, AS_LIST } Form;

typedef struct {
    Value *value;
    int64_t axis;
} Axis;

static Value *build_polynomial(Builder *builder, Dim dim, Form form);

static Value *build_number(Builder *builder, int64_t number, Form form)
{
    const int64_t length = 1;
    const int rank = form == AS_LIST ? 1 : 0;
    return build_constant(builder, tensor_create(builder->graph->model->arena, DTYPE_INT64, rank, &length, &number));
}

static bool is_size(const Atom *atom)
{
    return atom->kind == ATOM_INPUT_SIZE || atom->kind == ATOM_FOUND_SIZE;
}

static Axis axis_of(const Atom *size)
{
    return (Axis){(Value *)size->origin, size->axis};
}

/* An axis whose size is the whole of `dim`. Its value is NULL if there is none. */
static Axis find_axis(const Builder *builder, Dim dim)
{
    const Atom *atom = dim_atom(dim);
    if (atom && is_size(atom))
        return axis_of(atom);
    const Graph *main_graph = builder->graph->model->graph;
    for (size_t i = 0; i < main_graph->inputs.count && i < INPUTS_SEARCHED; i++) {
        Value *input = main_graph->inputs.items[i].value;
        for (int axis = 0; axis < input->type.rank; axis++)
            if (dim_equal(value_dim(input, axis), dim))
                return (Axis){input, axis};
    }
    return (Axis){0};
}

static Value *pick_sizes(Builder *builder, Value *value, Value *axes)
{
    return BUILD(builder, "Gather", BUILD(builder, "Shape", value), axes);
}

static Value *build_axis(Builder *builder, Axis axis, Form form)
{
    return pick_sizes(builder, axis.value, build_number(builder, axis.axis, form));
}

/* ONNX's Div rounds towards zero and its Mod takes the divisor's sign. */
static Value *build_floor_division(Builder *builder, const Atom *atom, Value *left, Value *right)
{
    if (!dim_at_least(atom->left, dim_of(0)) || !dim_at_least(atom->right, dim_of(0)))
        left = BUILD(builder, "Sub", left, BUILD(builder, "Mod", left, right));
    return BUILD(builder, "Div", left, right);
}

static Value *build_atom(Builder *builder, const Atom *atom, Form form)
{
    if (is_size(atom))
        return build_axis(builder, axis_of(atom), form);
    if (atom->kind == ATOM_INDEX || atom->kind == ATOM_NUMBER) {
        if (builder->status == OK)
            builder->status = fail(builder->err, UNSUPPORTED, "a size does not follow from any tensor's shape");
        return build_number(builder, 0, form);
    }
    Value *left = build_polynomial(builder, atom->left, form);
    Value *right = build_polynomial(builder, atom->right, form);
    if (atom->kind == ATOM_DIV)
        return build_floor_division(builder, atom, left, right);
    if (atom->kind == ATOM_MOD)
        return BUILD(builder, "Mod", left, right);
    return BUILD(builder, atom->kind == ATOM_MIN ? "Min" : "Max", left, right);
}

static Value *build_term(Builder *builder, const Monomial *term, int64_t coefficient, Form form)
{
    Value *product = build_atom(builder, term->atoms[0], form);
    for (int i = 1; i < MAX_DEGREE && term->atoms[i]; i++)
        product = BUILD(builder, "Mul", product, build_atom(builder, term->atoms[i], form));
    return coefficient == 1 ? product : BUILD(builder, "Mul", product, build_number(builder, coefficient, form));
}

static Value *build_polynomial(Builder *builder, Dim dim, Form form)
{
    const int count = dim.symbolic ? dim.symbolic->count : 0;
    Value *sum = dim.constant || !count ? build_number(builder, dim.constant, form) : NULL;
    for (int i = 0; i < count; i++) {
        const Monomial *term = &dim.symbolic->terms[i];
        if (term->coefficient == -1)
            continue;
        Value *next = build_term(builder, term, term->coefficient, form);
        sum = sum ? BUILD(builder, "Add", next, sum) : next;
    }
    for (int i = 0; i < count; i++) {
        const Monomial *term = &dim.symbolic->terms[i];
        if (term->coefficient != -1)
            continue;
        Value *next = build_term(builder, term, 1, form);
        sum = BUILD(builder, "Sub", sum ? sum : build_number(builder, 0, form), next);
    }
    return sum;
}

static bool is_beyond_inputs(const Atom *atom, const void *context)
{
    (void)context;
    return atom->kind == ATOM_FOUND_SIZE || atom->kind == ATOM_INDEX || atom->kind == ATOM_NUMBER;
}

bool dim_is_buildable(Dim dim)
{
    return !dim_any_atom(dim_resolve(dim), is_beyond_inputs, NULL);
}

Value *build_size_as_written(Builder *builder, Dim dim)
{
    return build_polynomial(builder, dim, AS_LIST);
}

Value *build_size(Builder *builder, Dim dim)
{
    dim = dim_resolve(dim);
    const Axis axis = dim_is_constant(dim) ? (Axis){0} : find_axis(builder, dim);
    return axis.value ? build_axis(builder, axis, AS_SCALAR) : build_polynomial(builder, dim, AS_SCALAR);
}

static Value *build_axes(Builder *builder, Value *value, int count, const int64_t *axes)
{
    bool is_whole = count == value->type.rank;
    for (int i = 0; i < count; i++)
        is_whole &= axes[i] == i;
    return is_whole ? BUILD(builder, "Shape", value) : pick_sizes(builder, value, build_ints(builder, count, axes));
}

/* Builds as many leading sizes as one piece can hold: constants, axes of one value, or a single formula. */
static Value *build_piece(Builder *builder, int count, const Dim *dims, int *taken)
{
    int64_t numbers[MAX_TRACKED_ELEMENTS];
    Value *source = NULL;
    for (*taken = 0; *taken < count && *taken < MAX_TRACKED_ELEMENTS; ++*taken) {
        const Dim dim = dim_resolve(dims[*taken]);
        const Axis axis = dim_is_constant(dim) ? (Axis){NULL, dim.constant} : find_axis(builder, dim);
        const bool is_formula = !dim_is_constant(dim) && !axis.value;
        if (*taken > 0 && (is_formula || axis.value != source))
            break;
        if (is_formula) {
            *taken = 1;
            return build_polynomial(builder, dim, AS_LIST);
        }
        source = axis.value;
        numbers[*taken] = axis.axis;
    }
    return source ? build_axes(builder, source, *taken, numbers) : build_ints(builder, *taken, numbers);
}

Value *build_shape(Builder *builder, int count, const Dim *dims)
{
    if (count == 0)
        return build_ints(builder, 0, NULL);
    Value **pieces = NEW_ARRAY(builder->graph->model->arena, Value *, (size_t)count);
    int piece_count = 0;
    for (int done = 0, taken; done < count; done += taken)
        pieces[piece_count++] = build_piece(builder, count - done, dims + done, &taken);
    return build_concat(builder, 0, piece_count, pieces);
}

bool constant_reshape_target(const Value *value, int rank, const Dim *dims, int64_t *target)
{
    int inferred = 0;
    bool others_may_be_empty = false;
    for (int i = 0; i < rank; i++) {
        const Dim dim = dim_resolve(dims[i]);
        if (dim_is_constant(dim) && dim.constant > 0) {
            target[i] = dim.constant;
        } else if (i < value->type.rank && dim_equal(dim, value_dim(value, i))) {
            target[i] = 0;
            others_may_be_empty |= !dim_at_least(dim, dim_of(1));
        } else {
            target[i] = -1;
            inferred++;
        }
    }
    return inferred == 0 || (inferred == 1 && !others_may_be_empty);
}

static bool has_shape(const Value *value, int rank, const Dim *dims)
{
    bool same = value->type.rank == rank;
    for (int i = 0; same && i < rank; i++)
        same = dim_equal(value_dim(value, i), dim_resolve(dims[i]));
    return same;
}

Value *build_reshape(Builder *builder, Value *value, int rank, const Dim *dims)
{
    enum { ALLOWZERO_OPSET = 14 };
    if (has_shape(value, rank, dims))
        return value;
    int64_t target[MAX_RANK];
    if (constant_reshape_target(value, rank, dims, target))
        return BUILD(builder, "Reshape", value, build_ints(builder, rank, target));

    Node *node = build_begin(builder, DOMAIN_ONNX, "Reshape", VALUES(value, build_shape(builder, rank, dims)));
    const bool may_be_empty = !dim_at_least(dim_resolve(dim_product(rank, dims)), dim_of(1));
    if (may_be_empty && model_opset(builder->graph->model, DOMAIN_ONNX) >= ALLOWZERO_OPSET)
        node_set_int(node, "allowzero", 1);
    return build_end(builder, node, 1);
}

Value *build_expand(Builder *builder, Value *value, int rank, const Dim *dims)
{
    if (has_shape(value, rank, dims))
        return value;
    /* An axis that has its size already is written as 1, which needs no node. */
    Dim target[MAX_RANK];
    for (int i = 0; i < rank; i++) {
        const bool has_axis = rank - i <= value->type.rank;
        target[i] = has_axis && dim_equal(value_dim(value, i - rank), dim_resolve(dims[i])) ? dim_of(1) : dims[i];
    }
    return BUILD(builder, "Expand", value, build_shape(builder, rank, target));
}

Value *build_range(Builder *builder, Dim start, Dim end)
{
    Value *first = build_size(builder, start);
    Value *limit = build_size(builder, end);
    return BUILD(builder, "Range", first, limit, build_number(builder, 1, AS_SCALAR));
}
