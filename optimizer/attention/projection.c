#include "optimizer/attention/projection.h"

#include "graph/recipe.h"
#include "ops/op.h"
#include "optimizer/analysis/element.h"
#include "optimizer/analysis/flow.h"

enum { MAX_STEPS = 64, OPERANDS = 3, MAX_PROJECTIONS = 4 * OPERANDS };
enum { BITS_WEIGHT = 1, BITS_SCALES, BITS_ZERO_POINTS, BITS_GROUPS, BITS_BIAS };

static const char *const quantisation_attributes[] = {"K", "bits", "block_size", "accuracy_level"};

static bool reshapes(const Node *node)
{
    return node && node->op && node->op->traits & OP_RESHAPES && node->inputs[0]->type.rank > 0;
}

static Value *before_reshapes(Value *value)
{
    Value *found = value;
    for (const Node *node = value->producer; reshapes(node); node = node->inputs[0]->producer)
        if (dim_equal(value_dim(node->inputs[0], -1), value_dim(value, -1)))
            found = node->inputs[0];
    return found;
}

static const Tensor *constant_input(const Node *node, int input)
{
    return node_input(node, input) ? node->inputs[input]->type.constant : NULL;
}

/* True if the constant has one number for each output, and lines up with the last axes of `sum`. */
static bool read_bias(Arena *arena, const Value *addend, const Value *sum, Projection *projection)
{
    const Tensor *bias = addend->type.constant;
    if (!bias || projection->parts[PART_BIAS] || tensor_count(bias) != projection->width || bias->rank > sum->type.rank)
        return false;
    int64_t covered = 1;
    for (int axis = 1; axis <= bias->rank && covered < projection->width; axis++) {
        covered *= bias->dims[bias->rank - axis];
        if (!dim_is(value_dim(sum, -axis), bias->dims[bias->rank - axis]))
            return false;
    }
    projection->parts[PART_BIAS] = tensor_reshaped(arena, bias, 1, &projection->width);
    projection->names[PART_BIAS] = addend->name;
    return true;
}

static bool read_float_product(Arena *arena, const Node *node, Projection *projection)
{
    const Tensor *weight = constant_input(node, 1);
    if (!weight || weight->rank != 2 || !dtype_is_float(weight->dtype) || node_float(node, "alpha", 1) != 1 ||
        node_int(node, "transA", 0) || node_int(node, "transBatchA", 0) || node_int(node, "transBatchB", 0))
        return false;
    projection->parts[PART_WEIGHT] = node_int(node, "transB", 0) ? tensor_transposed(arena, weight) : weight;
    projection->names[PART_WEIGHT] = node->inputs[1]->name;
    projection->width = projection->parts[PART_WEIGHT]->dims[1];
    return !node_input(node, 2) ||
           (node_float(node, "beta", 1) == 1 && read_bias(arena, node->inputs[2], node->outputs[0], projection));
}

static bool read_quantised_product(Arena *arena, const Node *node, Projection *projection)
{
    int64_t width = projection->width = node_int(node, "N", 0);
    projection->quantised = true;
    for (int input = BITS_WEIGHT; input <= BITS_ZERO_POINTS; input++) {
        const Tensor *tensor = constant_input(node, input);
        if (!node_input(node, input))
            continue;
        if (!tensor || width < 1 || tensor_count(tensor) % width || !dtype_size(tensor->dtype))
            return false;
        projection->names[input - BITS_WEIGHT] = node->inputs[input]->name;
        projection->parts[input - BITS_WEIGHT] =
            tensor_reshaped(arena, tensor, INTS(width, tensor_count(tensor) / width));
    }
    return !node_input(node, BITS_GROUPS) &&
           (!node_input(node, BITS_BIAS) || read_bias(arena, node->inputs[BITS_BIAS], node->outputs[0], projection));
}

static bool read_product(Arena *arena, Value *value, Projection *projection)
{
    while (reshapes(value->producer))
        value = value->producer->inputs[0];
    const Node *node = value->producer;
    if (!node || !node->op || !is_product(node) || node->inputs[0]->type.rank < 1 || value->type.rank < 1)
        return false;
    *projection = (Projection){node, before_reshapes(node->inputs[0])};
    if (node_is_microsoft(node, "MatMulNBits"))
        return read_quantised_product(arena, node, projection);
    return (node_is(node, "MatMul") || node_is(node, "Gemm") || node_is_microsoft(node, "FusedMatMul")) &&
           read_float_product(arena, node, projection) && projection->width > 0;
}

bool projection_ending_at(Rewrite *rw, Value *result, Projection *projection)
{
    Arena *arena = rw->model->arena;
    const Node *sum = value_made_by(result, "Add");
    bool found = !sum && is_product(result->producer) && read_product(arena, result, projection);
    for (int bias = 0; sum && bias < 2 && !found; bias++)
        found = constant_input(sum, bias) && read_product(arena, sum->inputs[!bias], projection) &&
                dim_equal(type_count(&result->type), type_count(&sum->inputs[!bias]->type)) &&
                read_bias(arena, sum->inputs[bias], result, projection);
    projection->result = result;
    return found;
}

/* The results of products with a weight, each once. */
typedef struct {
    Value *items[MAX_PROJECTIONS];
    int count, steps_left;
} Projected;

static bool holds(const Projected *projected, const Value *result)
{
    for (int i = 0; i < projected->count; i++)
        if (projected->items[i] == result)
            return true;
    return false;
}

/* Follows the data upwards, and at a Concat each of the streams that it joins. */
static void find_projected(Rewrite *rw, Value *value, Projected *projected)
{
    const Node *node = value->producer;
    Projection projection;
    if (!node || value->graph != rw->graph || projected->steps_left-- <= 0)
        return;
    if (is_weight_product(rw->flow, node) || (value->type.rank > 0 && projection_ending_at(rw, value, &projection))) {
        if (!holds(projected, value) && projected->count < MAX_PROJECTIONS)
            projected->items[projected->count++] = value;
        return;
    }
    for (int i = 0; i < node->input_count && !is_product(node); i++) {
        if (!node->inputs[i] || !is_activation(rw->flow, node->inputs[i]))
            continue;
        find_projected(rw, node->inputs[i], projected);
        if (!node_is(node, "Concat"))
            return;
    }
}

Value *nearest_projected(Rewrite *rw, Value *value)
{
    Projected projected = {.steps_left = MAX_STEPS};
    find_projected(rw, value, &projected);
    return projected.items[0];
}

static int output_axis(const Projection *projection, ProjectionPart part)
{
    return part == PART_WEIGHT && !projection->quantised;
}

Value *build_part(Rewrite *rw, const Projection *projection, ProjectionPart part)
{
    const Tensor *tensor = projection->parts[part];
    if (!tensor)
        return NULL;
    /* MatMulNBits takes its tensors flat or by row. They go back to the form that they came in. */
    if (projection->quantised && part != PART_BIAS) {
        Tensor shape = *projection->product->inputs[BITS_WEIGHT + part]->type.constant;
        shape.dims[0] = tensor_count(tensor) / shape_count(shape.rank - 1, shape.dims + 1);
        tensor = tensor_reshaped(rw->model->arena, tensor, shape.rank, shape.dims);
    }
    return graph_add_constant(rw->graph, projection->names[part], tensor);
}

static Value *build_projection(Rewrite *rw, const Projection *projection)
{
    Builder *build = rw->build;
    Value *weight = build_part(rw, projection, PART_WEIGHT), *result;
    if (projection->quantised) {
        Value *scales = build_part(rw, projection, PART_SCALES);
        Value *zero_points = build_part(rw, projection, PART_ZERO_POINTS);
        Node *node =
            build_begin(build, DOMAIN_MICROSOFT, "MatMulNBits", VALUES(projection->input, weight, scales, zero_points));
        for (size_t i = 0; i < COUNT_OF(quantisation_attributes); i++)
            if (node_attribute(projection->product, quantisation_attributes[i]))
                node_set_attribute(node, *node_attribute(projection->product, quantisation_attributes[i]));
        node_set_int(node, "N", projection->width);
        result = build_end(build, node, 1);
    } else {
        result = BUILD(build, "MatMul", projection->input, weight);
    }
    return projection->parts[PART_BIAS] ? BUILD(build, "Add", result, build_part(rw, projection, PART_BIAS)) : result;
}

Value *build_reordered(Rewrite *rw, const Projection *projection, const int64_t *columns, int64_t count)
{
    Projection reordered = *projection;
    reordered.width = count;
    for (ProjectionPart part = 0; part < PART_COUNT; part++)
        if (projection->parts[part])
            reordered.parts[part] = tensor_gathered(rw->model->arena, projection->parts[part],
                                                    output_axis(projection, part), columns, count);
    return build_projection(rw, &reordered);
}

Node *build_split(Builder *build, Value *value, int count, const int64_t *sizes)
{
    Node *node = build_begin(build, DOMAIN_ONNX, "Split", VALUES(value, build_ints(build, count, sizes)));
    node_set_int(node, "axis", -1);
    build_end(build, node, count);
    return node;
}

static bool stored_alike(const Projection *a, const Projection *b)
{
    for (size_t i = 0; i < COUNT_OF(quantisation_attributes); i++)
        if (node_int(a->product, quantisation_attributes[i], 0) != node_int(b->product, quantisation_attributes[i], 0))
            return false;
    for (ProjectionPart part = 0; part < PART_BIAS; part++) {
        const Tensor *left = a->parts[part], *right = b->parts[part];
        int other_axis = !output_axis(a, part);
        if (!left != !right ||
            (left && (left->dtype != right->dtype || left->dims[other_axis] != right->dims[other_axis])))
            return false;
    }
    return a->quantised == b->quantised;
}

static const Tensor *join_part(Arena *arena, const Projection *members, int count, ProjectionPart part)
{
    const Tensor *tensors[MAX_PROJECTIONS], *any = NULL;
    for (int i = 0; i < count; i++)
        any = members[i].parts[part] ? members[i].parts[part] : any;
    for (int i = 0; i < count && any; i++)
        tensors[i] = members[i].parts[part] ? members[i].parts[part]
                                            : tensor_create(arena, any->dtype, 1, &members[i].width, NULL);
    return any ? tensor_concatenated(arena, tensors, count, output_axis(members, part)) : NULL;
}

static const char *join_names(Arena *arena, const Projection *members, int count, ProjectionPart part)
{
    const char *names = "";
    for (int i = 0; i < count; i++)
        if (members[i].parts[part])
            names = arena_printf(arena, "%s%s%s", names, names[0] ? "+" : "", members[i].names[part]);
    return names;
}

static void join(Rewrite *rw, const Projection *members, int count, Value **const operands[OPERANDS])
{
    Projection joined = members[0];
    int64_t widths[MAX_PROJECTIONS];
    joined.width = 0;
    for (int i = 0; i < count; i++)
        joined.width += widths[i] = members[i].width;
    for (ProjectionPart part = 0; part < PART_COUNT; part++) {
        joined.parts[part] = join_part(rw->model->arena, members, count, part);
        joined.names[part] = join_names(rw->model->arena, members, count, part);
    }
    rw->changed = true;
    const Node *split = build_split(rw->build, build_projection(rw, &joined), count, widths);
    for (int i = 0; i < count; i++) {
        Value *old = members[i].result;
        Value *part = build_reshape(rw->build, split->outputs[i], old->type.rank, old->type.dims);
        value_replace(old, part);
        for (int j = 0; j < OPERANDS; j++)
            *operands[j] = *operands[j] == old ? part : *operands[j];
    }
}

static bool is_quantised(const Value *weight)
{
    const Value *stored = weight->producer && weight->producer->input_count ? weight->producer->inputs[0] : weight;
    return stored && stored->initializer && !dtype_is_float(stored->type.dtype);
}

static void decline_unreadable(Rewrite *rw, BlockReport *block, const Node *product)
{
    const Value *weight = node_input_for(product, FOR_WEIGHT);
    if (weight->is_input)
        decline(rw, block, PASS_QKV, product,
                weight->initializer ? "Export with keep_initializers_as_inputs=False." : "",
                "its weight %s is an input, which a caller may replace", weight->name);
    else if (is_quantised(weight))
        decline(rw, block, PASS_QKV, product, "Fuse before quantising.",
                "its weight has scales of its own, which one product cannot keep apart");
    else if (!weight->type.constant)
        decline(rw, block, PASS_QKV, product, "", "its weight is computed, not stored");
    else
        decline(rw, block, PASS_QKV, product, "", "it is no plain product of tokens and a matrix");
}

/* Joins the first with those that read the same input, and takes all these off the list. True if there were any. */
static bool join_first(Rewrite *rw, BlockReport *block, Projection *found, int *count, Value **const operands[OPERANDS])
{
    Projection members[MAX_PROJECTIONS] = {found[0]};
    int member_count = 1, left = 0;
    for (int i = 1; i < *count; i++) {
        if (found[i].input == members->input && stored_alike(members, &found[i])) {
            members[member_count++] = found[i];
            continue;
        }
        if (found[i].input == members->input && block->outcomes[PASS_QKV] != OUTCOME_DECLINED)
            decline(rw, block, PASS_QKV, found[i].product, "Quantise the three projections alike.",
                    "its weight is stored differently from that of %s", node_label(members->product));
        found[left++] = found[i];
    }
    *count = left;
    if (member_count > 1)
        join(rw, members, member_count, operands);
    return member_count > 1;
}

void join_projections(Rewrite *rw, BlockReport *block, Value **const operands[3])
{
    Projected all = {0};
    const Value *nearest[OPERANDS];
    for (int i = 0; i < OPERANDS; i++) {
        nearest[i] = nearest_projected(rw, *operands[i]);
        all.steps_left = MAX_STEPS;
        find_projected(rw, *operands[i], &all);
    }
    bool is_packed = nearest[0] && nearest[0] == nearest[1] && nearest[0] == nearest[2];
    Projection found[MAX_PROJECTIONS];
    int count = 0;
    for (int i = 0; i < all.count; i++) {
        if (projection_ending_at(rw, all.items[i], &found[count]))
            count++;
        else if (!is_packed)
            decline_unreadable(rw, block, all.items[i]->producer);
    }
    is_packed &= count > 0;
    while (count)
        is_packed |= join_first(rw, block, found, &count, operands);
    if (is_packed && block->outcomes[PASS_QKV] == OUTCOME_ABSENT)
        block->outcomes[PASS_QKV] = OUTCOME_DONE;
}
