#include "tests/unit/ops/random_node.h"

#include "graph/table.h"
#include "ops/signature.h"

#include <math.h>
#include <string.h>

#define PICK(trial, array) ((array)[random_below(trial, COUNT_OF(array))])

enum { RARELY = 24, LONGEST_LIST = 6 };

int random_below(RandomNode *trial, int limit)
{
    trial->random = hash_bytes(&trial->random, sizeof trial->random) + 1;
    return (int)((trial->random >> 24) % (uint64_t)limit);
}

static bool one_in(RandomNode *trial, int odds)
{
    return random_below(trial, odds) == 0;
}

static int64_t random_integer(RandomNode *trial)
{
    static const int64_t usual[] = {0, 0, 1, 1, 1, 2, 2, 3, 4, -1, -1, -2};
    static const int64_t extreme[] = {INT64_MAX, INT64_MIN, INT64_MIN + 1, INT32_MAX, INT32_MIN, INT64_C(1) << 55,
                                      -7,        64};
    return one_in(trial, RARELY) ? PICK(trial, extreme) : PICK(trial, usual);
}

static double random_real(RandomNode *trial)
{
    static const double usual[] = {0, 1, 1, 2, 0.5, 1.5, -1, -0.25, 3};
    static const double extreme[] = {NAN, INFINITY, -INFINITY, 1e30, -1e30, 1e-30};
    return one_in(trial, RARELY) ? PICK(trial, extreme) : PICK(trial, usual);
}

static DType random_dtype(RandomNode *trial, TypeRule rule, int input)
{
    static const DType numbers[] = {DTYPE_FLOAT32, DTYPE_INT64, DTYPE_INT64, DTYPE_INT32, DTYPE_FLOAT16,
                                    DTYPE_BOOL,    DTYPE_UINT8, DTYPE_INT8,  DTYPE_UINT64};
    static const DType floats[] = {DTYPE_FLOAT32, DTYPE_FLOAT32, DTYPE_FLOAT16, DTYPE_BFLOAT16, DTYPE_FLOAT64};
    static const DType fixed[] = {
        [T_BOOL] = DTYPE_BOOL,       [T_UINT8] = DTYPE_UINT8, [T_INT32] = DTYPE_INT32, [T_INT64] = DTYPE_INT64,
        [T_FLOAT32] = DTYPE_FLOAT32, [T_BYTE] = DTYPE_INT8,   [T_INDEX] = DTYPE_INT64};
    if (one_in(trial, RARELY))
        return (DType)random_below(trial, DTYPE_COUNT + 1);
    int leader = rule == T_AS_1;
    if (rule <= T_AS_1 && input > leader && trial->in[leader])
        return trial->in[leader]->dtype;
    if (rule < COUNT_OF(fixed) && fixed[rule])
        return fixed[rule];
    return rule == T_FLOAT ? PICK(trial, floats) : PICK(trial, numbers);
}

static void random_shape(RandomNode *trial, int input, bool is_list, Tensor *shape)
{
    static const int sizes[] = {1, 1, 2, 2, 2, 3, 4, 4};
    const Tensor *earlier = input ? trial->in[random_below(trial, input)] : NULL;
    if (earlier && one_in(trial, 2) && (!is_list || earlier->rank <= 1)) {
        shape->rank = earlier->rank;
        memcpy(shape->dims, earlier->dims, sizeof shape->dims);
        return;
    }
    shape->rank = random_below(trial, is_list ? 2 : one_in(trial, RARELY) ? MAX_RANK + 1 : 5);
    for (int axis = 0; axis < shape->rank; axis++)
        shape->dims[axis] = shape->rank > 4 ? 1 + random_below(trial, 2) : PICK(trial, sizes);
    if (shape->rank > 0 && one_in(trial, RARELY / 2))
        shape->dims[random_below(trial, shape->rank)] = 0;
}

static const Tensor *random_tensor(RandomNode *trial, const OpDef *op, int input)
{
    Tensor shape = {random_dtype(trial, op->takes[input], input)};
    random_shape(trial, input, op->shape_inputs >> input & 1, &shape);
    Tensor *tensor = tensor_create(trial->small.arena, shape.dtype, shape.rank, shape.dims, NULL);
    for (int64_t i = 0; i < tensor_count(tensor); i++) {
        if (dtype_is_float(tensor->dtype))
            store_double(tensor->dtype, tensor->data, i, random_real(trial));
        else
            store_integer(tensor->dtype, tensor->data, i, random_integer(trial));
    }
    return tensor;
}

/* Most operators ignore most of these. */
static void add_random_attributes(RandomNode *trial)
{
    static const char *const integers[] = {"axis",
                                           "keepdims",
                                           "to",
                                           "dtype",
                                           "k",
                                           "p",
                                           "start",
                                           "end",
                                           "fmod",
                                           "allowzero",
                                           "upper",
                                           "group",
                                           "transA",
                                           "transB",
                                           "batch_dims",
                                           "blocksize",
                                           "block_size",
                                           "ceil_mode",
                                           "count_include_pad",
                                           "storage_order",
                                           "num_groups",
                                           "num_outputs",
                                           "exclusive",
                                           "reverse",
                                           "largest",
                                           "antialias",
                                           "exclude_outside",
                                           "align_corners",
                                           "noop_with_empty_axes",
                                           "output_dtype",
                                           "stash_type",
                                           "precision",
                                           "num_heads",
                                           "kv_num_heads",
                                           "q_num_heads",
                                           "interleaved",
                                           "rotary_embedding_dim",
                                           "is_causal",
                                           "onesided",
                                           "inverse",
                                           "hidden_size"};
    static const char *const lists[] = {"axes",    "perm",      "pads",         "split",        "starts",        "ends",
                                        "strides", "dilations", "kernel_shape", "output_shape", "output_padding"};
    static const char *const texts[][2] = {{"mode", "linear"},
                                           {"mode", "cubic"},
                                           {"mode", "reflect"},
                                           {"mode", "wrap"},
                                           {"mode", "edge"},
                                           {"mode", "circular"},
                                           {"mode", "CRD"},
                                           {"auto_pad", "SAME_UPPER"},
                                           {"auto_pad", "SAME_LOWER"},
                                           {"reduction", "add"},
                                           {"reduction", "max"},
                                           {"reduction", "mean"},
                                           {"direction", "bidirectional"},
                                           {"direction", "RIGHT"},
                                           {"padding_mode", "reflection"},
                                           {"keep_aspect_ratio_policy", "not_larger"},
                                           {"coordinate_transformation_mode", "tf_crop_and_resize"},
                                           {"equation", "...i,...i"},
                                           {"equation", "ij,jk->ik"},
                                           {"equation", "ii...->i"},
                                           {"equation", "a...,b,...c->c..."},
                                           {"equation", "i,.-"}};
    enum { ODDS = 4 };
    for (size_t i = 0; i < COUNT_OF(integers); i++)
        if (one_in(trial, i ? ODDS : 2))
            node_set_int(trial->node, integers[i], random_integer(trial));
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        int64_t items[LONGEST_LIST];
        int count = one_in(trial, ODDS) ? 1 + random_below(trial, one_in(trial, ODDS) ? LONGEST_LIST : 2) : 0;
        for (int item = 0; item < count; item++)
            items[item] = random_integer(trial);
        if (count)
            node_set_ints(trial->node, lists[i], items, (size_t)count);
    }
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        if (one_in(trial, 2 * ODDS))
            node_set_string(trial->node, texts[i][0], texts[i][1]);
}

static int random_count(RandomNode *trial, Arity arity, int limit)
{
    int most = arity.most == VARIADIC ? (arity.least > 3 ? arity.least : 3) : arity.most < limit ? arity.most : limit;
    if (one_in(trial, 2 * RARELY))
        return random_below(trial, limit + 1);
    return arity.least + random_below(trial, most - arity.least + 1);
}

void random_node_open(RandomNode *trial, const OpDef *op, uint64_t seed)
{
    *trial = (RandomNode){.random = seed};
    trial->small = small_model(one_in(trial, 3) ? op->since_opset : NEWEST_OPSET);
    model_set_opset(trial->small.model, DOMAIN_MICROSOFT, 1);
    Value *inputs[MAX_RANDOM_INPUTS] = {0};
    int count = random_count(trial, op->inputs, MAX_RANDOM_INPUTS);
    for (int i = 0; i < count; i++) {
        if (one_in(trial, i < op->inputs.least ? 4 * RARELY : 4))
            continue;
        trial->in[i] = random_tensor(trial, op, i);
        Type type = type_of_tensor(trial->in[i]);
        inputs[i] = add_typed_input(&trial->small, type.dtype, type.rank, type.dims);
    }
    trial->node = add_node(&trial->small, op, count, inputs, random_count(trial, op->outputs, MAX_RANDOM_OUTPUTS));
    add_random_attributes(trial);
    for (size_t i = trial->node->attributes.count; i-- > 0;)
        if (!op_knows_attribute(op, trial->node->attributes.items[i].name))
            node_remove_attribute(trial->node, trial->node->attributes.items[i].name);
}
