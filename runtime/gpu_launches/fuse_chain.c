/* Joins each elementwise node with the one before it, so that a chain makes one pass over memory. */

#include "ops/infer.h"
#include "runtime/gpu_launches/fusions.h"
#include "runtime/program.h"

static Status chain_infer(Infer *infer)
{
    infer->out[0].dtype = infer->node->outputs[0]->type.dtype;
    return infer_broadcast(infer);
}

const OpDef op_chain = {DOMAIN_RUNTIME,      "Chain", 1, {1, MAP_MAX_INPUTS}, {1, 1}, .traits = OP_ELEMENTWISE,
                        .infer = chain_infer};

typedef struct {
    MapSteps map;
    Value *inputs[MAP_MAX_INPUTS];
    int input_count;
} Chain;

static bool is_float_or_bool(const Value *value)
{
    return !value || is_gpu_float(value->type.dtype) || value->type.dtype == DTYPE_BOOL;
}

/* A chain computes in float32, and has no way to round to an integer or a truth value between its steps. */
static bool formula_for_chain(const Node *node, MapSteps *map)
{
    if (!map_steps_of_node(node, map) || node_is(node, "CastLike") || !is_float_or_bool(node->outputs[0]))
        return false;
    for (int i = 0; i < node->input_count; i++)
        if (!is_float_or_bool(node->inputs[i]))
            return false;
    DType dtype = node->outputs[0]->type.dtype;
    if (node_is(node, "Cast") && dtype != DTYPE_FLOAT32)
        map->steps[0].operation = dtype == DTYPE_FLOAT16 ? MAP_ROUND_TO_FLOAT16 : MAP_ROUND_TO_BFLOAT16;
    return !node_is(node, "Cast") || dtype != DTYPE_BOOL;
}

/* SOURCE_NONE if the chain has too many inputs. */
static int source_for(Chain *chain, Value *value)
{
    for (int i = 0; i < chain->input_count; i++)
        if (chain->inputs[i] == value)
            return i;
    if (chain->input_count == MAP_MAX_INPUTS)
        return SOURCE_NONE;
    chain->inputs[chain->input_count] = value;
    return chain->input_count++;
}

/* `carried` is the result of the steps so far, which only the very next one can read. */
static bool append(Chain *chain, const Node *node, const MapSteps *map, const Value *carried)
{
    if (chain->map.step_count + map->step_count > MAP_MAX_STEPS)
        return false;
    for (int i = 0; i < map->step_count; i++) {
        MapStep step = map->steps[i];
        for (int s = 0; s < MAP_MAX_SOURCES; s++) {
            if (step.sources[s] < 0)
                continue;
            Value *value = node->inputs[step.sources[s]];
            step.sources[s] = (int8_t)(value == carried ? SOURCE_PREVIOUS : source_for(chain, value));
            if (step.sources[s] == SOURCE_NONE || (value == carried && i > 0))
                return false;
        }
        chain->map.steps[chain->map.step_count++] = step;
    }
    return true;
}

/* A producer that is broadcast would be computed again for each repeat. */
static bool try_joining(const Node *node, const MapSteps *map, const Value *carried, Chain *chain)
{
    const Node *producer = carried->producer;
    MapSteps first;
    *chain = (Chain){0};
    return producer && producer->graph == node->graph && value_only_reader(carried) == node &&
           type_same_shape(&carried->type, &node->outputs[0]->type) && formula_for_chain(producer, &first) &&
           append(chain, producer, &first, NULL) && append(chain, node, map, carried);
}

static void install(Node *node, Node *producer, const Chain *chain)
{
    Node *joined = replace_by_private(node, 0, &op_chain);
    for (int i = 0; i < chain->input_count; i++)
        node_set_input(joined, i, chain->inputs[i]);
    joined->payload = arena_copy(node->graph->model->arena, &chain->map, sizeof(MapSteps));
    node_remove(node);
    node_remove(producer);
}

/* Only what depends on weights is sure to run on the device, where alone a chain can. */
void fuse_chains(Graph *graph)
{
    Arena *arena = arena_create_child(graph->model->arena);
    const bool *weighted = find_weighted_values(arena, graph->model);
    FOR_EACH_NODE (node, graph) {
        MapSteps map;
        if (!formula_for_chain(node, &map) || !weighted[node->outputs[0]->id])
            continue;
        for (int i = 0; i < node->input_count; i++) {
            const Value *input = node->inputs[i];
            Chain chain;
            bool is_device_work = input && input->producer && (input->producer->op == &op_chain || weighted[input->id]);
            if (is_device_work && try_joining(node, &map, input, &chain)) {
                install(node, input->producer, &chain);
                break;
            }
        }
    }
    arena_destroy(arena);
}
