#include "proto/ir_version.h"

#include "proto/source.h"

static const struct {
    int64_t opset, ir_version;
} first_opsets[] = {{10, 5}, {11, 6}, {12, 7}, {15, 8}, {19, 9}, {21, 10}, {23, 11}, {24, 12}, {25, 13}, {28, 14}};

static bool has_node_metadata(const Graph *graph)
{
    FOR_EACH_NODE (node, graph) {
        if (node->metadata.count)
            return true;
        const Graph *subgraph;
        for (size_t i = 0; (subgraph = node_subgraph(node, i)); i++)
            if (has_node_metadata(subgraph))
                return true;
    }
    return false;
}

int64_t ir_version_to_write(const Model *model)
{
    int64_t needed = IR_FREE_INITIALIZERS, opset = model_opset(model, DOMAIN_ONNX);
    const Extras *extras = model->extras;
    if (!extras || extras->source->opset != opset)
        for (size_t i = 0; i < COUNT_OF(first_opsets) && first_opsets[i].opset <= opset; i++)
            needed = first_opsets[i].ir_version;
    if (needed < IR_NODE_METADATA && has_node_metadata(model->graph))
        needed = IR_NODE_METADATA;
    return model->ir_version > needed ? model->ir_version : needed;
}
