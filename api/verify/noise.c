#include "api/verify/noise.h"

#include "api/verify/probe.h"
#include "ops/op.h"
#include "runtime/inputs/clues.h"
#include "runtime/inputs/random.h"

#include <math.h>

enum { BYTE_BITS = 8, BYTE_STEPS = 255, FLOAT16_DIGITS = 11, BFLOAT16_DIGITS = 8, FLOAT32_DIGITS = 24 };

/* Some hundreds of roundings, as add up over a deep model. A wrong fusion is off by about 1. */
static const double float32_tolerance = 1e-3;
/* What is allowed, as multiples of the measured noise and, for an output that shows none, of one rounding. */
static const Difference noise_multiple = {5, 3}, rounding_multiple = {6, 2};
/* Noise that is measured at the original's own quantisers needs less margin than an estimate. */
static const Difference quantized_multiple = {4, 2};
/* However noisy a model is, a result that is mostly lost does not pass. */
static const double most_rms = 0.4;
/* One disturbance stands for the roundings of a node's operands, of its result, and of the elementwise nodes after it.
 */
static const double roundings_per_node = 1.5;
/* In roundings. */
static const double close_choice = 8;
/* How many steps of their grid the quantised weights of a product are typically off, over their size in steps. */
static const double weight_error_in_steps = 4;

static bool quantizes_input(const Node *node)
{
    return IS_ONE_OF(node, "QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul");
}

static bool chooses(const Node *node)
{
    return IS_ONE_OF(node, "TopK", "ArgMax", "ArgMin");
}

static void note_type(Coarseness *coarseness, DType dtype)
{
    coarseness->has_float16 |= dtype == DTYPE_FLOAT16;
    coarseness->has_bfloat16 |= dtype == DTYPE_BFLOAT16;
}

static void note_weight(Coarseness *coarseness, const Node *reader, const Tensor *weight)
{
    note_type(coarseness, weight->dtype);
    int64_t bits = dtype_bits(weight->dtype);
    /* A stored causal mask is of bytes too, but has a first axis of 1. */
    if (!is_matrix(weight) || weight->dims[0] == 1 || weight->dtype == DTYPE_BOOL || bits == 0 || bits > BYTE_BITS)
        return;
    int64_t packed_bits = node_int(reader, "bits", node_int(reader, "expert_weight_bits", bits));
    bits = packed_bits > 0 && packed_bits < bits ? packed_bits : bits;
    if (!coarseness->weight_bits || bits < coarseness->weight_bits)
        coarseness->weight_bits = (int)bits;
}

static void note_graph(Coarseness *coarseness, const Graph *graph)
{
    for (size_t i = 0; i < graph->inputs.count; i++)
        note_type(coarseness, graph->inputs.items[i].dtype);
    FOR_EACH_NODE (node, graph) {
        for (int i = 0; i < node->input_count; i++)
            if (stored_tensor(node->inputs[i]))
                note_weight(coarseness, node, stored_tensor(node->inputs[i]));
        if (node_is(node, "Cast"))
            note_type(coarseness, (DType)node_int(node, "to", DTYPE_UNKNOWN));
        coarseness->routes |= chooses(node);
        coarseness->quantizes_operands |= quantizes_input(node);
        coarseness->quantizes_results |= quantizes_input(node) && IS_ONE_OF(node, "QuantizeLinear");
        for (size_t i = 0; node_subgraph(node, i); i++)
            note_graph(coarseness, node_subgraph(node, i));
    }
}

Coarseness coarseness_of(const Graph *graph)
{
    Coarseness coarseness = {0};
    note_graph(&coarseness, graph);
    for (size_t i = 0; i < graph->model->functions.count; i++)
        note_graph(&coarseness, graph->model->functions.items[i].body);
    return coarseness;
}

static bool has_float16(const Rounding *rounding)
{
    return rounding->original.has_float16 || rounding->other.has_float16;
}

/* The largest relative error of one rounding to the coarsest float type. */
static double unit_of(const Rounding *rounding)
{
    if (rounding->original.has_bfloat16 || rounding->other.has_bfloat16)
        return exp2(-BFLOAT16_DIGITS);
    return exp2(has_float16(rounding) ? -FLOAT16_DIGITS : -FLOAT32_DIGITS);
}

/* The relative error of a product whose weights only one of the models quantises that far. */
static double weight_error_of(const Rounding *rounding)
{
    int a = rounding->original.weight_bits, b = rounding->other.weight_bits;
    return a == b ? 0 : weight_error_in_steps * exp2(-(a && b ? fmin(a, b) : a + b));
}

bool rounding_is_coarse(const Rounding *rounding)
{
    return unit_of(rounding) > exp2(-FLOAT32_DIGITS) || weight_error_of(rounding) > 0 ||
           rounding->original.quantizes_operands || rounding->other.quantizes_operands;
}

double rounding_least_size(const Rounding *rounding)
{
    static const double least_normal_float16 = 0x1p-14;
    return has_float16(rounding) ? least_normal_float16 : 0;
}

Difference tolerance_for(const Rounding *rounding, Difference noise)
{
    double unit = unit_of(rounding);
    Difference multiple = rounding->original.quantizes_operands ? quantized_multiple : noise_multiple;
    double largest = fmax(multiple.largest * noise.largest, rounding_multiple.largest * unit);
    double rms = fmax(multiple.rms * noise.rms, rounding_multiple.rms * unit);
    return (Difference){fmax(largest, float32_tolerance), fmin(fmax(rms, float32_tolerance), most_rms)};
}

typedef struct {
    Random random;
    double relative; /* of each element */
    double steps;    /* of a quantiser's grid */
    double step;     /* 0 for that of a byte over the tensor's range */
} Disturbance;

static double either_way(Random *random)
{
    return 2 * random_fraction(random) - 1;
}

static double step_of_range(const Tensor *tensor)
{
    double least = 0, most = 0;
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++) {
        double value = load_double(tensor->dtype, tensor->data, i);
        least = isfinite(value) ? fmin(least, value) : least;
        most = isfinite(value) ? fmax(most, value) : most;
    }
    return (most - least) / BYTE_STEPS;
}

/* Half of the relative error is the same for all tokens, as that of rounded weights is: a mean does not cancel it. */
static void disturb(void *context, Tensor *tensor)
{
    Disturbance *disturbance = context;
    double step = disturbance->steps > 0 && disturbance->step == 0 ? step_of_range(tensor) : disturbance->step;
    double absolute = disturbance->steps * step, most = dtype_max(tensor->dtype);
    int64_t width = tensor->rank ? tensor->dims[tensor->rank - 1] : 1;
    Random of_channels = random_open((uint64_t)random_below(&disturbance->random, INT32_MAX), 0);
    for (int64_t first = 0, count = tensor_count(tensor); first < count; first += width) {
        Random shared = of_channels;
        for (int64_t i = first; i < first + width; i++) {
            double value = load_double(tensor->dtype, tensor->data, i), own = either_way(&disturbance->random);
            double moved = value * (1 + disturbance->relative * (own + either_way(&shared))) + absolute * own;
            /* Zeros are exact in every type, and a hidden key must keep its weight of 0. */
            if (value != 0 && fabs(moved) < most)
                store_double(tensor->dtype, tensor->data, i, moved);
        }
    }
}

static Disturbance *disturbance_at(const Node *node, int place, Disturbance disturbance)
{
    disturbance.random = random_open(node->id, (uint64_t)place);
    return arena_copy(node->graph->model->arena, &disturbance, sizeof disturbance);
}

/* What the node reads is noted first, since a probe on one of its operands has no sources. */
typedef struct {
    Node *node;
    bool reads_activation, reads_weights;
} Site;

typedef VECTOR(Site) Sites;

static void find_sites(const Graph *graph, const unsigned char *sources, Sites *sites)
{
    FOR_EACH_NODE (node, graph) {
        for (size_t i = 0; node_subgraph(node, i); i++)
            find_sites(node_subgraph(node, i), sources, sites);
        if (!computes(node) || !node_input(node, 0) || !node_output(node, 0) ||
            sources[node->outputs[0]->id] != ACTIVATION)
            continue;
        Site site = {node, sources[node->inputs[0]->id] == ACTIVATION};
        for (int i = 0; i < node->input_count; i++)
            site.reads_weights |= node->inputs[i] && sources[node->inputs[i]->id] == FROM_WEIGHTS;
        VECTOR_PUSH(graph->model->arena, *sites, site);
    }
}

static void disturb_site(const Site *site, const Rounding *rounding)
{
    /* A quarter of a step either way moves as many codes as a fresh rounding of each would. */
    static const double to_other_code = 0.25, to_nearest_code = 0.5;
    Node *node = site->node;
    if (quantizes_input(node)) {
        Disturbance disturbance = {.steps = to_other_code};
        if (IS_ONE_OF(node, "QuantizeLinear"))
            stored_scalar(node_input(node, 1), &disturbance.step);
        probe_operand(node, 0, disturb, disturbance_at(node, 0, disturbance));
        return;
    }
    /* Rounding tips few choices and seldom the same ones, so all that are close must get their chance. */
    if (chooses(node)) {
        probe_operand(node, 0, disturb,
                      disturbance_at(node, 0, (Disturbance){.relative = close_choice * unit_of(rounding)}));
        return;
    }
    /* Masks and biases of any size are added elementwise, and sums are kept in float32. */
    if (node->op->traits & (OP_ELEMENTWISE | OP_REDUCES))
        return;
    const Coarseness *other = &rounding->other, *original = &rounding->original;
    if (other->quantizes_operands && !original->quantizes_operands && site->reads_weights && site->reads_activation)
        probe_operand(node, 0, disturb, disturbance_at(node, 0, (Disturbance){.steps = to_nearest_code}));
    Disturbance disturbance = {.relative = roundings_per_node * unit_of(rounding) +
                                           (site->reads_weights ? weight_error_of(rounding) : 0),
                               .steps = other->quantizes_results && !original->quantizes_results ? to_nearest_code : 0};
    probe_result(node->outputs[0], disturb, disturbance_at(node, 1, disturbance));
}

Status add_noise(Model *original, const Rounding *rounding, Error *err)
{
    const unsigned char *sources;
    TRY(find_sources(original, &sources, err));
    Sites sites = {0};
    find_sites(original->graph, sources, &sites);
    for (size_t i = 0; i < sites.count; i++)
        disturb_site(&sites.items[i], rounding);
    return OK;
}
