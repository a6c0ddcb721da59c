/* Raising the opset: one row for each version of an operator that changed its spelling or its meaning. */

#include "simplify/simplify.h"

#include <inttypes.h>
#include <string.h>

/* Earlier opsets broadcast by attributes. */
enum { OLDEST_UPGRADED = 7, OLDEST_IR_VERSION_WRITTEN = 7 };

typedef struct {
    int opset; /* in which the operator changed */
    const char *op_type;
    void (*rewrite)(Node *node);
    bool (*is_stuck)(const Node *node); /* true if the node has no equal after the change */
} Change;

static void set_constant_input(Node *node, int index, const char *name, const Tensor *tensor)
{
    node_set_input(node, index, graph_add_constant(node->graph, name, tensor));
}

static void ints_to_input(Node *node, const char *name, int index)
{
    size_t count;
    const int64_t *values = node_ints(node, name, &count), length = (int64_t)count;
    if (values)
        set_constant_input(node, index, name,
                           tensor_create(node->graph->model->arena, DTYPE_INT64, 1, &length, values));
    node_remove_attribute(node, name);
}

static void int_to_input(Node *node, const char *name, int64_t fallback, int rank, int index)
{
    const int64_t value = node_int(node, name, fallback), length = 1;
    set_constant_input(node, index, name, tensor_create(node->graph->model->arena, DTYPE_INT64, rank, &length, &value));
    node_remove_attribute(node, name);
}

/* The input must have the data's type, which `lacks_float_type` has seen to be known. */
static void float_to_input(Node *node, const char *name, int index)
{
    if (!node_attribute(node, name))
        return;
    Tensor *tensor = tensor_create(node->graph->model->arena, node->inputs[0]->type.dtype, 0, NULL, NULL);
    store_double(tensor->dtype, tensor->data, 0, node_float(node, name, 0));
    set_constant_input(node, index, name, tensor);
    node_remove_attribute(node, name);
}

static void move_axes(Node *node)
{
    ints_to_input(node, "axes", 1);
}

static void move_slice_bounds(Node *node)
{
    ints_to_input(node, "starts", 1);
    ints_to_input(node, "ends", 2);
    ints_to_input(node, "axes", 3);
}

static void move_k(Node *node)
{
    int_to_input(node, "k", 0, 1, 1);
}

static void move_clip_bounds(Node *node)
{
    float_to_input(node, "min", 1);
    float_to_input(node, "max", 2);
}

static void move_pads(Node *node)
{
    ints_to_input(node, "pads", 1);
    float_to_input(node, "value", 2);
}

static void move_split(Node *node)
{
    ints_to_input(node, "split", 1);
}

static void move_dft_axis(Node *node)
{
    int_to_input(node, "axis", 1, 0, 2);
}

static void move_scales(Node *node)
{
    const Attribute *scales = node_attribute(node, "scales");
    if (scales && scales->kind == ATTRIBUTE_FLOATS)
        set_constant_input(node, 1, "scales",
                           tensor_create(node->graph->model->arena, DTYPE_FLOAT32, 1,
                                         &(int64_t){(int64_t)scales->count}, scales->floats));
    node_remove_attribute(node, "scales");
}

/* The old nearest mode rounds down along an axis that grows, and up along one that shrinks. NULL if it may do both. */
static const char *old_rounding(const Node *node)
{
    if (strcmp(node->op_type, "Upsample") == 0 || strcmp(node_string(node, "mode", "nearest"), "nearest") != 0)
        return "floor";
    const Tensor *scales = node_input(node, 1) ? node->inputs[1]->type.constant : NULL;
    if (!scales || !scales->data || scales->dtype != DTYPE_FLOAT32)
        return NULL;
    bool grows = false, shrinks = false;
    for (int64_t i = 0; i < tensor_count(scales); i++) {
        grows |= tensor_double(scales, i) > 1;
        shrinks |= tensor_double(scales, i) < 1;
    }
    return !shrinks ? "floor" : !grows ? "ceil" : NULL;
}

static void spell_out_resize(Node *node)
{
    node_set_string(node, "nearest_mode", old_rounding(node));
    node_set_string(node, "coordinate_transformation_mode", "asymmetric");
    node->op_type = "Resize";
    node_set_input(node, 2, node_input(node, 1));
    set_constant_input(node, 1, "roi", tensor_create(node->graph->model->arena, DTYPE_FLOAT32, 1, &(int64_t){0}, NULL));
}

static void count_split_outputs(Node *node)
{
    if (!node_input(node, 1))
        node_set_int(node, "num_outputs", node->output_count);
}

static void rename_scatter(Node *node)
{
    node->op_type = "ScatterElements";
}

static void drop_ratio(Node *node)
{
    node_remove_attribute(node, "ratio");
}

static void drop_spatial(Node *node)
{
    node_remove_attribute(node, "spatial");
}

static void keep_roi_coordinates(Node *node)
{
    node_set_string(node, "coordinate_transformation_mode", "output_half_pixel");
}

static void rename_grid_mode(Node *node)
{
    const char *mode = node_string(node, "mode", "bilinear");
    node_set_string(node, "mode", strncmp(mode, "bi", 2) == 0 ? mode + 2 : mode);
}

static Node *insert_reader(Node *before, const char *op_type, const Node *named_after, Value *input)
{
    Graph *graph = named_after->graph;
    const char *name = arena_printf(graph->model->arena, "%s/%s", node_label(named_after), op_type);
    Node *node = node_create(graph, before, DOMAIN_ONNX, op_type, name);
    node_set_input(node, 0, input);
    node_add_output(node, 0, name);
    return node;
}

/* Softmax used to treat all the axes from `axis` on as one. simplify_graph unwraps it again if that is the last. */
static void flatten_around(Node *node)
{
    const int64_t axis = node_int(node, "axis", 1);
    Value *input = node_input(node, 0), *output = node_output(node, 0);
    if (axis == -1 || !input || !output)
        return;
    Node *flatten = insert_reader(node, "Flatten", node, input);
    node_set_int(flatten, "axis", axis);
    node_set_input(node, 0, flatten->outputs[0]);
    node_set_int(node, "axis", -1);
    const Node *shape = insert_reader(node, "Shape", node, input);
    Node *reshape = insert_reader(node->next, "Reshape", node, output);
    node_set_input(reshape, 1, shape->outputs[0]);
    value_replace(output, reshape->outputs[0]);
}

static bool always(const Node *node)
{
    (void)node;
    return true;
}

static bool lacks_float_type(const Node *node)
{
    return !node_input(node, 0) || !dtype_is_float(node->inputs[0]->type.dtype);
}

static bool has_second_output(const Node *node)
{
    return node_output(node, 1) != NULL;
}

static bool reads_second_output(const Node *node)
{
    return has_second_output(node) && node->outputs[1]->uses;
}

static bool is_per_activation(const Node *node)
{
    return node_int(node, "spatial", 1) != 1;
}

static bool may_round_both_ways(const Node *node)
{
    return !old_rounding(node);
}

static bool uses_dropped_resize_mode(const Node *node)
{
    return strcmp(node_string(node, "coordinate_transformation_mode", ""), "tf_half_pixel_for_nn") == 0;
}

/* In the order of the opsets, since one node may pass through several rows. */
static const Change changes[] = {
    {9, "BatchNormalization", drop_spatial, is_per_activation},
    {9, "Scan", NULL, always},
    {9, "Upsample", move_scales},
    {10, "Dropout", NULL, reads_second_output},
    {10, "Slice", move_slice_bounds},
    {10, "TopK", move_k},
    {11, "Clip", move_clip_bounds, lacks_float_type},
    {11, "Pad", move_pads, lacks_float_type},
    {11, "Resize", spell_out_resize, may_round_both_ways},
    {11, "Scatter", rename_scatter},
    {11, "Upsample", spell_out_resize},
    {12, "Dropout", drop_ratio},
    {13, "Hardmax", flatten_around},
    {13, "LogSoftmax", flatten_around},
    {13, "ReduceSum", move_axes},
    {13, "Resize", NULL, uses_dropped_resize_mode},
    {13, "Softmax", flatten_around},
    {13, "Split", move_split},
    {13, "Squeeze", move_axes},
    {13, "Unsqueeze", move_axes},
    {14, "BatchNormalization", NULL, has_second_output},
    {16, "RoiAlign", keep_roi_coordinates},
    {18, "ReduceL1", move_axes},
    {18, "ReduceL2", move_axes},
    {18, "ReduceLogSum", move_axes},
    {18, "ReduceLogSumExp", move_axes},
    {18, "ReduceMax", move_axes},
    {18, "ReduceMean", move_axes},
    {18, "ReduceMin", move_axes},
    {18, "ReduceProd", move_axes},
    {18, "ReduceSumSquare", move_axes},
    {18, "Split", count_split_outputs},
    {20, "DFT", move_dft_axis},
    {20, "GridSample", rename_grid_mode},
    {21, "GroupNormalization", NULL, always},
};

typedef struct {
    int64_t from, to;
} Span;

/* Goes by the name, since a node that we refuse changes its spelling like any other. */
static bool applies(const Change *change, const Node *node, Span span)
{
    return span.from < change->opset && change->opset <= span.to && !node->domain[0] &&
           strcmp(node->op_type, change->op_type) == 0;
}

static const Node *find_stuck_node(const Graph *graph, Span span)
{
    FOR_EACH_NODE (node, graph) {
        for (size_t i = 0; i < COUNT_OF(changes); i++)
            if (changes[i].is_stuck && applies(&changes[i], node, span) && changes[i].is_stuck(node))
                return node;
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++) {
            const Node *stuck = find_stuck_node(subgraph, span);
            if (stuck)
                return stuck;
        }
    }
    return NULL;
}

static void rewrite_nodes(Graph *graph, Span span)
{
    FOR_EACH_NODE (node, graph) {
        for (size_t i = 0; i < COUNT_OF(changes); i++)
            if (changes[i].rewrite && applies(&changes[i], node, span))
                changes[i].rewrite(node);
        Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            rewrite_nodes(subgraph, span);
    }
}

/* The bounds of an old Clip or Pad become inputs of the data's type, so that has to be inferred. */
static void infer_element_types(Model *model)
{
    Error ignored;
    const size_t mark = dim_binding_count(model->dims);
    (void)infer_graph(model->graph, &ignored);
    dim_unbind_to(model->dims, mark);
}

Status upgrade_opset(Model *model, int64_t opset, Error *err)
{
    const Span span = {model_opset(model, DOMAIN_ONNX), opset};
    if (span.from >= span.to)
        return OK;
    if (span.from != 0 && span.from < OLDEST_UPGRADED)
        return fail(err, UNSUPPORTED, "opset %" PRId64 " is too old to raise; export the model with opset %d or later",
                    span.from, OLDEST_UPGRADED);
    if (find_stuck_node(model->graph, span))
        infer_element_types(model);
    const Node *stuck = find_stuck_node(model->graph, span);
    if (stuck)
        return fail(err, UNSUPPORTED, "%s node \"%.200s\" of opset %" PRId64 " has no equal in opset %" PRId64,
                    stuck->op_type, node_label(stuck), span.from, span.to);

    rewrite_nodes(model->graph, span);
    model_set_opset(model, DOMAIN_ONNX, opset);
    if (model->ir_version < OLDEST_IR_VERSION_WRITTEN)
        model->ir_version = OLDEST_IR_VERSION_WRITTEN;
    return OK;
}
