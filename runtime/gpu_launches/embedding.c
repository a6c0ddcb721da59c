/* An encoder's embeddings, their sum, its norm and the removal of padding, as one launch of the norm kernel. */

#include "ops/infer.h"
#include "ops/microsoft/defaults.h"
#include "runtime/gpu_launches/fusions.h"
#include "runtime/program.h"

/* After these come a table and its indices for each term. PICKED lists the tokens to keep, or is left out. */
enum { SCALE, SHIFT, PICKED, FIRST_TERM, FEWEST_TERMS = 2 };

static int table_input(int term)
{
    return FIRST_TERM + 2 * term;
}

static int term_count(const Node *node)
{
    return (node->input_count - FIRST_TERM) / 2;
}

static Status infer_tokens(const Infer *infer, Type *tokens)
{
    tokens->rank = 0;
    for (int term = 0; term < term_count(infer->node); term++) {
        const Type *indices = infer->in[table_input(term) + 1];
        TRY(require_rank(infer, table_input(term) + 1, 0, MAX_RANK - 1));
        TRY(broadcast_into(infer, tokens, indices->rank, indices->dims));
    }
    return OK;
}

static Status embedding_infer(Infer *infer)
{
    TRY(infer_tokens(infer, infer->out));
    TRY(require_rank(infer, PICKED, 0, MAX_RANK - 1));
    if (infer->in[PICKED])
        copy_shape(infer->out, infer->in[PICKED]);
    infer->out->dims[infer->out->rank++] = infer->in[SCALE]->dims[0];
    return OK;
}

static const OpDef op_embedding = {DOMAIN_RUNTIME,
                                   "Embedding",
                                   1,
                                   {1, FIRST_TERM + 2 * NORM_MAX_TERMS},
                                   {1, 1},
                                   {T_FLOAT, T_AS_0, T_INDEX, T_AS_0, T_INDEX, T_AS_0, T_INDEX, T_AS_0, T_INDEX},
                                   {T_AS_0},
                                   .infer = embedding_infer};

typedef struct {
    const Tensor *scale;
    const Node *gathers[NORM_MAX_TERMS];
    int count;
} Terms;

static bool gathers_rows(const Node *node)
{
    return node_is(node, "Gather") && node_int(node, "axis", 0) == 0;
}

static bool collect_terms(const Value *value, const Node *reader, Terms *terms)
{
    const Node *node = value->producer;
    if (value_only_reader(value) != reader)
        return false;
    if (node_is(node, "Add"))
        return collect_terms(node->inputs[0], node, terms) && collect_terms(node->inputs[1], node, terms);
    const Tensor *table = gathers_rows(node) ? value_constant(node->inputs[0]) : NULL;
    if (!table || table->rank != 2 || table->dims[1] != terms->scale->dims[0] || table->dims[0] > INT32_MAX ||
        table->dtype != terms->scale->dtype || terms->count == NORM_MAX_TERMS)
        return false;
    terms->gathers[terms->count++] = node;
    return true;
}

/* The Gather of Reshape(norm, [-1, width]), if that is all that reads the norm. */
static Node *find_packing(const Node *norm, int64_t width)
{
    const Node *reshape = value_only_reader(norm->outputs[0]);
    const Tensor *shape = node_is(reshape, "Reshape") ? value_constant(node_input(reshape, 1)) : NULL;
    if (!shape || tensor_count(shape) != 2 || tensor_integer(shape, 0) != -1 || tensor_integer(shape, 1) != width)
        return NULL;
    Node *gather = value_only_reader(reshape->outputs[0]);
    return gathers_rows(gather) && gather->graph == norm->graph ? gather : NULL;
}

static void fuse_embedding(Node *norm)
{
    bool has_skip = node_is_microsoft(norm, "SkipLayerNormalization");
    if (!has_skip && !(node_is(norm, "LayerNormalization") && node_int(norm, "axis", -1) == -1))
        return;
    for (int i = 1; i < norm->output_count; i++)
        if (norm->outputs[i] && norm->outputs[i]->uses)
            return;
    Value *scale = norm->inputs[1 + has_skip], *shift = node_input(norm, 2 + has_skip);
    Terms terms = {value_constant(scale)};
    if (!terms.scale || terms.scale->rank != 1 || terms.scale->dims[0] > NORM_MAX_WIDTH ||
        node_input(norm, 3 + has_skip) || !is_gpu_float(terms.scale->dtype) ||
        (shift && !type_same_shape(&shift->type, &scale->type)))
        return;
    if (!collect_terms(norm->inputs[0], norm, &terms) || (has_skip && !collect_terms(norm->inputs[1], norm, &terms)) ||
        terms.count < FEWEST_TERMS)
        return;

    Node *packing = find_packing(norm, terms.scale->dims[0]);
    Node *embedding = replace_by_private(packing ? packing : norm, 0, &op_embedding);
    node_set_float(embedding, "epsilon",
                   node_float(norm, "epsilon", has_skip ? SKIP_NORM_EPSILON : PLAIN_NORM_EPSILON));
    node_set_input(embedding, SCALE, scale);
    node_set_input(embedding, SHIFT, shift);
    node_set_input(embedding, PICKED, packing ? packing->inputs[1] : NULL);
    for (int term = 0; term < terms.count; term++)
        for (int i = 0; i < 2; i++)
            node_set_input(embedding, table_input(term) + i, terms.gathers[term]->inputs[i]);
}

void fuse_embeddings(Graph *graph)
{
    FOR_EACH_NODE (node, graph)
        fuse_embedding(node);
    graph_sweep(graph);
}

/* Without a branch for each index, since the GPU waits for this. They must be dense. */
static Status read_indices(const Call *call, const View *indices, int64_t limit, const int32_t **positions)
{
    int64_t count = view_count(indices);
    int32_t *numbers = NEW_ARRAY(call->scratch, int32_t, count);
    const int64_t *wide = indices->dtype == DTYPE_INT64 ? view_data(indices) : NULL;
    const int32_t *narrow = view_data(indices);
    bool all_fit = true;
    for (int64_t i = 0; i < count; i++) {
        int64_t index = wide ? wide[i] : narrow[i], position = index + (index < 0 ? limit : 0);
        all_fit &= (uint64_t)position < (uint64_t)limit;
        numbers[i] = (int32_t)position;
    }
    *positions = numbers;
    return all_fit ? OK : check_indices(indices, limit, call->err);
}

/* The table's row for each row of the output, then zeros up to their bucket. `picked` may be NULL. */
static Status list_rows(const Call *call, int term, const Tensor *tokens, const int32_t *picked, View *list)
{
    View given = *call->in[table_input(term) + 1];
    /* Positions and types are mostly the same for all rows, and are then read once. */
    for (int axis = 0; axis < given.rank; axis++)
        given.dims[axis] = given.strides[axis] == 0 && given.dims[axis] > 1 ? 1 : given.dims[axis];
    if (!view_is_dense(&given)) {
        View source = given;
        given = gpu_host_view(call, given.dtype, given.rank, given.dims,
                              NEW_ARRAY(call->scratch, int64_t, view_count(&given)));
        view_copy(&source, &given);
    }
    const int32_t *positions;
    TRY(read_indices(call, &given, call->in[table_input(term)]->dims[0], &positions));
    int64_t token_count = tensor_count(tokens);
    if (view_count(&given) != token_count) {
        View own = gpu_host_view(call, DTYPE_INT32, given.rank, given.dims, (void *)positions);
        View spread = view_expanded(&own, tokens->rank, tokens->dims);
        View all = gpu_host_view(call, DTYPE_INT32, tokens->rank, tokens->dims,
                                 NEW_ARRAY(call->scratch, int32_t, token_count));
        view_copy(&spread, &all);
        positions = view_data(&all);
    }
    int64_t rows = picked ? view_count(call->in[PICKED]) : token_count, bucket = round_to_bucket(rows);
    int32_t *numbers = NEW_ARRAY(call->scratch, int32_t, bucket);
    for (int64_t row = 0; row < rows; row++)
        numbers[row] = positions[picked ? picked[row] : row];
    *list = gpu_host_view(call, DTYPE_INT32, 1, &bucket, numbers);
    return OK;
}

static Status run_embedding(const Call *call)
{
    Type shape = {0};
    Infer infer = call_infer(call);
    TRY(infer_tokens(&infer, &shape));
    Tensor tokens = tensor_of_type(&shape);
    const int32_t *picked = NULL;
    if (tensor_count(&tokens) > INT32_MAX)
        return fail(call->err, UNSUPPORTED, "has more than 2^31 tokens");
    if (call->in[PICKED])
        TRY(read_indices(call, call->in[PICKED], tensor_count(&tokens), &picked));
    Norm norm = {.width = call->in[SCALE]->dims[0],
                 .scale = call->in[SCALE],
                 .shift = call->in[SHIFT],
                 .output = call->out[0],
                 .epsilon = node_float(call->node, "epsilon", 0),
                 .centred = true};
    View lists[NORM_MAX_TERMS];
    for (int term = 0; term < term_count(call->node); term++) {
        TRY(list_rows(call, term, &tokens, picked, &lists[term]));
        norm.terms[term] = call->in[table_input(term)];
        norm.term_rows[term] = &lists[term];
    }
    return gpu_norm(call->backend, &norm, call->err);
}

#define INDICES_BIT(term) INPUT_BIT(FIRST_TERM + 2 * (term) + 1)
#define ALL_INDICES (INDICES_BIT(0) | INDICES_BIT(1) | INDICES_BIT(2))

const KernelEntry embedding_kernels[] = {
    {DOMAIN_RUNTIME, "Embedding", {"norm", ALL_INDICES, INPUT_BIT(PICKED) | ALL_INDICES, .run = run_embedding}},
    {0},
};
