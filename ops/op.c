/* What is done for every operator, around its own functions. */

#include "ops/op.h"

#include "ops/elements.h"
#include "ops/infer.h"
#include "ops/signature.h"

#include <string.h>

enum { USUAL_ARITY = 16 };

Status blame_node(const Node *node, Error *err)
{
    return add_context(err, "%s node '%s'", node->op_type, node_label(node));
}

static bool all_ranked(const Infer *infer)
{
    for (int i = 0; i < infer->node->input_count; i++)
        if (infer->in[i] && infer->in[i]->rank == RANK_UNKNOWN)
            return false;
    return true;
}

/* Applies the bindings, names the sizes that are unknown, and refuses those that no tensor can have. */
static Status settle_shape(Infer *infer, int output)
{
    Type *type = &infer->out[output];
    const Value *value = infer->node->outputs[output];
    int64_t fixed[MAX_RANK];
    for (int axis = 0; axis < type->rank; axis++) {
        Dim *size = &type->dims[axis];
        if (size_is_unknown(*size) || dim_has_kind(*size, ATOM_NUMBER)) {
            if (!infer->pool || !value) {
                type->rank = RANK_UNKNOWN;
                return OK;
            }
            *size = dim_found_size(infer->pool, value, axis);
        }
        *size = dim_resolve(*size);
        fixed[axis] = dim_is_constant(*size) ? size->constant : 1;
    }
    if (type->rank != RANK_UNKNOWN && !shape_is_sane(type->rank, fixed))
        return reject(infer, "the output shape %s is negative or too large", describe_shape(infer, type));
    return OK;
}

static Status infer_unblamed(const OpDef *op, Infer *infer)
{
    TRY(apply_signature(op, infer));
    if (!(op->traits & OP_TAKES_UNRANKED) && !all_ranked(infer))
        return OK;
    TRY(op->infer(infer));
    for (int i = 0; i < infer->node->output_count; i++)
        TRY(settle_shape(infer, i));
    if (op->moved_inputs && infer->pool)
        track_moved_elements(op, infer);
    return OK;
}

Status op_infer(const OpDef *op, Infer *infer)
{
    return infer_unblamed(op, infer) == OK ? OK : blame_node(infer->node, infer->err);
}

static Status evaluate_unblamed(const OpDef *op, Eval *eval)
{
    if (!op->eval)
        return fail(eval->err, UNSUPPORTED, "cannot be evaluated on its own");
    bool has_work = false;
    for (int i = 0; i < eval->node->output_count; i++) {
        if (!eval->node->outputs[i])
            continue;
        bool unranked = eval->out[i].rank == RANK_UNKNOWN;
        if (unranked && !(op->traits & OP_SIZED_BY_DATA))
            return fail(eval->err, BAD_MODEL, "the shape of output %d does not follow from the inputs", i);
        has_work |= unranked || tensor_count(&eval->out[i]) > 0;
    }
    return has_work ? op->eval(eval) : OK;
}

Status op_evaluate(const OpDef *op, Eval *eval)
{
    return evaluate_unblamed(op, eval) == OK ? OK : blame_node(eval->node, eval->err);
}

static const OpDef *entry_of(const Node *node, int64_t opset)
{
    const OpDef *op = node->op;
    if (op && strcmp(op->name, node->op_type) == 0 && strcmp(op->domain, node->domain) == 0)
        return op;
    return op_find(node->domain, node->op_type, opset);
}

const OpDef *node_entry(const Node *node)
{
    if (!node || node->op || node->refusal || !node->graph)
        return node ? node->op : NULL;
    return op_find(node->domain, node->op_type, model_opset(node->graph->model, node->domain));
}

bool node_has_trait(const Node *node, OpTraits trait)
{
    const OpDef *op = node_entry(node);
    return op && op->traits & trait;
}

OpKind node_kind(const Node *node)
{
    const OpDef *op = node_entry(node);
    return !op ? KIND_OTHER : op->moved_inputs ? KIND_MOVER : op->kind;
}

Primitive node_primitive(const Node *node)
{
    const OpDef *op = node_entry(node);
    return op ? op->formula.primitive : PRIMITIVE_NONE;
}

Purpose node_purpose(const Node *node, int input)
{
    const OpDef *op = node_entry(node);
    return op && input < MAX_TYPED_INPUTS ? op->purposes[input] : FOR_DATA;
}

int node_place_for(const Node *node, Purpose purpose)
{
    const OpDef *op = node_entry(node);
    for (int input = 0; op && input < MAX_TYPED_INPUTS; input++)
        if (op->purposes[input] == purpose)
            return input;
    return -1;
}

Value *node_input_for(const Node *node, Purpose purpose)
{
    int input = node_place_for(node, purpose);
    return input < 0 ? NULL : node_input(node, input);
}

/* Room for the types around one node, which only an unusually wide one takes from the arena. */
typedef struct {
    Type *types; /* of the inputs, then of the outputs */
    const Type **in;
    Type usual_types[USUAL_ARITY];
    const Type *usual_in[USUAL_ARITY];
} NodeTypes;

static Infer open_types(NodeTypes *room, const Node *node, Arena *arena, Error *err)
{
    size_t count = (size_t)node->input_count + (size_t)node->output_count;
    room->types = count <= USUAL_ARITY ? room->usual_types : NEW_ARRAY(arena, Type, count);
    room->in = count <= USUAL_ARITY ? room->usual_in : NEW_ARRAY(arena, const Type *, count);
    for (int i = 0; i < node->input_count; i++)
        room->in[i] = node->inputs[i] ? &room->types[i] : NULL;
    int64_t opset = model_opset(node->graph->model, node->domain);
    return (Infer){node, opset, room->in, room->types + node->input_count, NULL, arena, err};
}

static Infer open_inferred_types(NodeTypes *room, const Node *node, Error *err)
{
    const Model *model = node->graph->model;
    Infer infer = open_types(room, node, model->arena, err);
    infer.pool = model->dims;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i])
            room->types[i] = current_type(node->inputs[i]);
    return infer;
}

/* Nothing is learned from a node that is not accepted. The error does not name the node yet. */
static Status infer_symbolically(const OpDef *op, Infer *infer)
{
    const size_t known = dim_binding_count(infer->pool);
    const Status status = infer_unblamed(op, infer);
    if (status != OK)
        dim_unbind_to(infer->pool, known);
    return status;
}

Status node_infer(Node *node, Error *err)
{
    if (node->refusal)
        return OK;
    NodeTypes room;
    Infer infer = open_inferred_types(&room, node, err);
    node->op = entry_of(node, infer.opset);
    Status status = node->op ? infer_symbolically(node->op, &infer) : UNSUPPORTED;
    if (status != OK && status != UNSUPPORTED)
        return blame_node(node, err);
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i])
            continue;
        Type *type = &node->outputs[i]->type;
        *type = status == OK ? infer.out[i] : type_unknown();
        if (node->op)
            type->dtype = infer.out[i].dtype;
    }
    return OK;
}

/* Runtimes take more than the standard allows, so most rejections prove nothing of the file. */
static bool proves_damage(const OpDef *op, const Infer *infer, Status status)
{
    return status == BAD_MODEL && infer->opset <= NEWEST_OPSET &&
           (op->traits & OP_EXACT_RULES || !arity_fits(op, infer->node));
}

static void keep_recorded_types(const Infer *infer)
{
    for (int i = 0; i < infer->node->output_count; i++) {
        Value *output = infer->node->outputs[i];
        if (!output)
            continue;
        const DType recorded = output->type.dtype;
        output->type = (Type){recorded != DTYPE_UNKNOWN ? recorded : infer->out[i].dtype, output->type.rank};
        for (int axis = 0; axis < output->type.rank; axis++)
            output->type.dims[axis] = dim_found_size(infer->pool, output, axis);
    }
}

Status node_infer_or_refuse(Node *node, Error *err)
{
    NodeTypes room;
    Infer infer = open_inferred_types(&room, node, err);
    const char *oddity = NULL;
    infer.oddity = &oddity;
    node->refusal = NULL;
    const OpDef *op = node->op = entry_of(node, infer.opset);
    for (int i = 0; !op && i < node->output_count; i++)
        infer.out[i] = type_unknown();
    const Status status = op ? infer_symbolically(op, &infer) : UNSUPPORTED;
    if (status != OK)
        keep_recorded_types(&infer);
    for (int i = 0; status == OK && i < node->output_count; i++)
        if (node->outputs[i])
            node->outputs[i]->type = infer.out[i];
    if (!op || (status == OK && !oddity))
        return OK;
    node->op = NULL;
    node->refusal = status == OK ? oddity : arena_strdup(infer.arena, err->message);
    return proves_damage(op, &infer, status) ? blame_node(node, err) : OK;
}

Status node_require_known(const Node *node, Error *err)
{
    const int64_t opset = model_opset(node->graph->model, node->domain);
    const OpDef *op = entry_of(node, opset);
    if (!op || !(op->eval || op->traits & OP_CONTROL_FLOW))
        return fail(err, UNSUPPORTED, "the executor lacks the operator %s%s%s (opset %" PRId64 ") of node '%s'",
                    node->domain, *node->domain ? "::" : "", node->op_type, opset, node_label(node));
    return check_extensions(op, node, err) == OK ? OK : blame_node(node, err);
}

Status node_require_runnable(const Node *node, Error *err)
{
    TRY(node_require_known(node, err));
    NodeTypes room;
    Node afresh = *node;
    afresh.refusal = NULL;
    Infer infer = open_inferred_types(&room, &afresh, err);
    infer.must_run = true;
    const size_t known = dim_binding_count(infer.pool);
    const Status status = op_infer(entry_of(node, infer.opset), &infer);
    dim_unbind_to(infer.pool, known);
    return status;
}

Status node_evaluate(const Node *node, const Tensor *const *in, Tensor *out, Arena *arena, Error *err)
{
    NodeTypes room;
    Infer infer = open_types(&room, node, arena, err);
    const OpDef *op = entry_of(node, infer.opset);
    if (!op) {
        error_set(err, UNSUPPORTED, "this operator is not implemented");
        return blame_node(node, err);
    }
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i])
            continue;
        room.types[i] = type_of_tensor(in[i]);
        if (op->traits & OP_READS_SHAPE)
            room.types[i].constant = NULL;
    }
    TRY(op_infer(op, &infer));

    for (int i = 0; i < node->output_count; i++) {
        out[i] = tensor_of_type(&infer.out[i]);
        if (node->outputs[i] && out[i].rank != RANK_UNKNOWN && tensor_allocate(arena, &out[i], err) != OK)
            return blame_node(node, err);
    }
    return op_evaluate(op, &(Eval){node, infer.opset, in, out, arena, err});
}
