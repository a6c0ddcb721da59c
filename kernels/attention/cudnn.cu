/* cuDNN's fused attention. It is found by its pattern, so the graph below spells attention the way cuDNN expects. */
#include "kernels/attention/rows.cuh"

#if __has_include(<cudnn.h>)

#include "kernels/attention/cudnn_graph.h"

#include <map>

namespace attention
{
namespace
{

using namespace cudnn;

enum Operand { QUERY, KEY, VALUE, OUTPUT, OPERANDS };
/* The ids of the graph's inputs: the operands, where each one's rows start when it is packed, and the rest. */
enum Id { FIRST_OFFSETS = OPERANDS, QUERY_COUNTS = FIRST_OFFSETS + OPERANDS, KEY_COUNTS, SCALE, MASKED_SCORE, IDS };
enum Axis { QUERY_AXIS = 2, KEY_AXIS = 3 };
enum class Diagonal { none, from_first_key, from_last_key };

__host__ __device__ const HeadTensor &operand(const AttentionArgs &args, int which)
{
    return which == QUERY    ? args.query
           : which == OUTPUT ? args.output
           : which == KEY    ? attended_keys(args)
                             : attended_values(args);
}

bool has_lengths(const AttentionArgs &args)
{
    return args.starts || has_cache(args);
}

bool is_packed(const AttentionArgs &args, int which)
{
    return args.starts && (which == QUERY || which == OUTPUT || !has_cache(args));
}

Diagonal diagonal_of(const AttentionArgs &args)
{
    if (!args.causal || (has_cache(args) && args.queries == 1 && args.keys == 1))
        return Diagonal::none;
    return args.past_lengths ? Diagonal::from_last_key : Diagonal::from_first_key;
}

struct Geometry {
    Sizes sizes, strides;
};

Geometry geometry_of(const AttentionArgs &args, int which)
{
    const HeadTensor &tensor = operand(args, which);
    const bool of_queries = which == QUERY || which == OUTPUT;
    const int64_t tokens = of_queries ? args.queries : most_keys(args);
    Geometry geometry = {
        {args.batch, of_queries ? args.heads : args.kv_heads, tokens, which <= KEY ? args.head_size : args.value_size},
        {is_packed(args, which) ? tokens * tensor.token_stride : tensor.batch_stride, tensor.head_stride,
         tensor.token_stride, 1}};
    if (which == KEY) {
        std::swap(geometry.sizes[2], geometry.sizes[3]);
        std::swap(geometry.strides[2], geometry.strides[3]);
    }
    return geometry;
}

/* All that a plan depends on. */
std::vector<int64_t> signature_of(const AttentionArgs &args)
{
    std::vector<int64_t> signature = {args.type, args.starts != nullptr, has_cache(args), int(diagonal_of(args))};
    for (int which = 0; which < OPERANDS; which++) {
        const Geometry geometry = geometry_of(args, which);
        signature.insert(signature.end(), geometry.sizes.begin(), geometry.sizes.end());
        signature.insert(signature.end(), geometry.strides.begin(), geometry.strides.end());
    }
    return signature;
}

class Plan
{
  public:
    Descriptor compiled; /* NULL if cuDNN has no engine for the graph */
    int64_t workspace_bytes = 0;
    std::vector<int64_t> ids;

    Plan(const Library &library, const AttentionArgs &args) : graph(library)
    {
        const cudnnDataType_t type = args.type == ATTENTION_FLOAT16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
        Tensor operands[OPERANDS];
        for (int which = 0; which < OPERANDS; which++) {
            const Geometry geometry = geometry_of(args, which);
            const Tensor offsets =
                is_packed(args, which) ? list(FIRST_OFFSETS + which, CUDNN_DATA_INT64, args.batch + 1) : Tensor();
            operands[which] =
                graph.tensor(ids.emplace_back(which), Storage::device, type, geometry.sizes, geometry.strides, offsets);
        }
        if (has_lengths(args)) {
            query_counts = list(QUERY_COUNTS, CUDNN_DATA_INT32, args.batch);
            key_counts = list(KEY_COUNTS, CUDNN_DATA_INT32, args.batch);
        }
        Tensor scores = graph.intermediate(CUDNN_DATA_FLOAT, {args.batch, args.heads, args.queries, most_keys(args)});
        graph.multiply(operands[QUERY], operands[KEY], scores, query_counts, key_counts, {});
        scores = graph.pointwise({CUDNN_POINTWISE_MUL}, scores, scalar(SCALE));
        if (has_lengths(args))
            scores = mask_padding(scores);
        if (diagonal_of(args) != Diagonal::none)
            scores = mask_future(scores, diagonal_of(args));
        graph.multiply(softmax(scores, type), operands[VALUE], operands[OUTPUT], query_counts, {}, key_counts);
        compiled = graph.plan();
        if (compiled && library.get(compiled, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, nullptr,
                                    &workspace_bytes) != CUDNN_STATUS_SUCCESS)
            compiled = nullptr;
    }

  private:
    Graph graph;
    Tensor query_counts, key_counts, masked_score;

    Tensor list(int id, cudnnDataType_t type, int count)
    {
        return graph.dense(ids.emplace_back(id), Storage::device, type, {count, 1, 1, 1});
    }

    Tensor scalar(int id)
    {
        return graph.dense(ids.emplace_back(id), Storage::host, CUDNN_DATA_FLOAT, {1, 1, 1, 1});
    }

    Tensor index(const Tensor &scores, Axis axis, cudnnDataType_t arithmetic)
    {
        return graph.pointwise({CUDNN_POINTWISE_GEN_INDEX, CUDNN_DATA_INT32, arithmetic, axis}, scores);
    }

    Tensor test(cudnnPointwiseMode_t mode, const Tensor &left, const Tensor &right)
    {
        return graph.pointwise({mode, CUDNN_DATA_BOOLEAN}, left, right);
    }

    Tensor keep(const Tensor &scores, const Tensor &condition)
    {
        if (!masked_score.descriptor)
            masked_score = scalar(MASKED_SCORE);
        return graph.pointwise({CUDNN_POINTWISE_BINARY_SELECT}, scores, masked_score, condition);
    }

    Tensor mask_padding(const Tensor &scores)
    {
        const Tensor query = index(scores, QUERY_AXIS, CUDNN_DATA_INT32),
                     key = index(scores, KEY_AXIS, CUDNN_DATA_INT32);
        const Tensor real_query = test(CUDNN_POINTWISE_CMP_LT, query, query_counts);
        const Tensor real_key = test(CUDNN_POINTWISE_CMP_LT, key, key_counts);
        return keep(scores, test(CUDNN_POINTWISE_LOGICAL_AND, real_query, real_key));
    }

    Tensor mask_future(const Tensor &scores, Diagonal diagonal)
    {
        Tensor slot = index(scores, QUERY_AXIS, CUDNN_DATA_FLOAT);
        const Tensor key = index(scores, KEY_AXIS, CUDNN_DATA_FLOAT);
        if (diagonal == Diagonal::from_last_key) {
            slot = graph.pointwise({CUDNN_POINTWISE_ADD, CUDNN_DATA_INT32}, slot, key_counts);
            slot = graph.pointwise({CUDNN_POINTWISE_SUB, CUDNN_DATA_INT32}, slot, query_counts);
        }
        return keep(scores, test(CUDNN_POINTWISE_CMP_GE, slot, key));
    }

    Tensor softmax(const Tensor &scores, cudnnDataType_t type)
    {
        const Tensor peak = graph.reduce_last_axis(CUDNN_REDUCE_TENSOR_MAX, scores);
        const Tensor weights =
            graph.pointwise({CUDNN_POINTWISE_EXP}, graph.pointwise({CUDNN_POINTWISE_SUB}, scores, peak));
        const Tensor sum = graph.reduce_last_axis(CUDNN_REDUCE_TENSOR_ADD, weights);
        /* The statistics for a backward pass go unused, but belong to the pattern. */
        graph.pointwise({CUDNN_POINTWISE_ADD}, peak, graph.pointwise({CUDNN_POINTWISE_LOG}, sum));
        return graph.pointwise({CUDNN_POINTWISE_DIV, type, CUDNN_DATA_FLOAT}, weights, sum);
    }
};

/* The workspace starts with one list of batch + 1 numbers for each of the ids from FIRST_OFFSETS to KEY_COUNTS. */
__host__ __device__ size_t list_offset(const AttentionArgs &args, int id)
{
    return (id - FIRST_OFFSETS) * workspace_part((args.batch + 1) * sizeof(int64_t));
}

template <class Number> __host__ __device__ Number *list_at(const AttentionArgs &args, int id)
{
    return reinterpret_cast<Number *>(static_cast<char *>(args.workspace) + list_offset(args, id));
}

/* cuDNN multiplies whole tiles by weights of zero, so NaN in the slots just past the end would reach the result. */
__device__ void clear_unused_slots(const AttentionArgs &args, const Row &row, int head, const HeadTensor &tensor,
                                   int channels)
{
    constexpr int LARGEST_TILE = 256;
    const int end = min(divide_up(row.keys.end, LARGEST_TILE) * LARGEST_TILE, args.cache.capacity);
    for (int item = threadIdx.x; item < (end - row.keys.end) * channels; item += blockDim.x)
        slot_at<uint16_t>(args, tensor, row, row.keys.end + item / channels, head)[item % channels] = 0;
}

/* One block for each row and key head. */
__global__ void describe_rows(const __grid_constant__ AttentionArgs args)
{
    const Row row = load_row(args, blockIdx.x / args.kv_heads);
    const int head = blockIdx.x % args.kv_heads, which = threadIdx.x;
    if (has_cache(args)) {
        clear_unused_slots(args, row, head, args.cache.key, args.head_size);
        clear_unused_slots(args, row, head, args.cache.value, args.value_size);
    }
    if (head > 0 || which >= OPERANDS)
        return;
    int64_t *offsets = list_at<int64_t>(args, FIRST_OFFSETS + which);
    offsets[row.index] = row.first_token * operand(args, which).token_stride;
    if (row.index == args.batch - 1)
        offsets[args.batch] = (row.first_token + row.queries) * operand(args, which).token_stride;
    if (which == QUERY)
        list_at<int32_t>(args, QUERY_COUNTS)[row.index] = row.queries;
    if (which == KEY)
        list_at<int32_t>(args, KEY_COUNTS)[row.index] = row.keys.end;
}

} // namespace

/* Plans are kept until the context closes, since a captured graph may still run their kernels. */
struct Cudnn {
    Library library;
    std::map<std::vector<int64_t>, Plan> plans;

    const Plan &plan_for(const AttentionArgs &args)
    {
        return plans.try_emplace(signature_of(args), library, args).first->second;
    }
};

const char *why_not_cudnn(AttentionContext &context, const AttentionArgs &args)
{
    if (args.bias.data || args.mask.data || args.sinks || args.softcap != 0 || args.scale <= 0)
        return "it takes no bias, mask, sinks or softcap, and only a positive scale";
    if (args.window > 0 || args.lookahead > 0)
        return "it takes no window";
    if (args.key_ranges)
        return "it takes no padding";
    if (args.batch == 0 || args.queries == 0 || args.keys == 0 || most_keys(args) == 0)
        return "it takes no empty tensor";
    if (diagonal_of(args) == Diagonal::from_last_key && (!has_cache(args) || args.queries != args.keys))
        return "after a past it needs a cache, and as many new keys as queries";
    if (!context.cudnn)
        context.cudnn = new Cudnn;
    if (!context.cudnn->library.handle)
        return "cuDNN 9.10 or later (libcudnn.so.9) is not installed";
    return context.cudnn->plan_for(args).compiled ? nullptr : "cuDNN has no engine for this shape";
}

size_t cudnn_workspace(AttentionContext &context, const AttentionArgs &args)
{
    return list_offset(args, KEY_COUNTS + 1) + workspace_part(context.cudnn->plan_for(args).workspace_bytes);
}

cudaError_t run_cudnn(const Call &call)
{
    constexpr int THREADS = 256;
    const AttentionArgs &args = call.args;
    const Library &library = call.context->cudnn->library;
    const Plan &plan = call.context->cudnn->plan_for(args);
    const Grid grid = {has_lengths(args) ? args.batch * args.kv_heads : 0, THREADS};
    if (const cudaError_t error = launch(describe_rows, grid, call.stream, false, args))
        return error;

    const float masked_score = -INFINITY;
    const void *addresses[IDS], *workspace = list_at<char>(args, KEY_COUNTS + 1);
    const int64_t count = plan.ids.size();
    std::transform(plan.ids.begin(), plan.ids.end(), addresses, [&](int id) -> const void * {
        if (id >= SCALE)
            return id == SCALE ? &args.scale : &masked_score;
        return id < OPERANDS ? operand(args, id).data : list_at<char>(args, id);
    });
    Descriptors descriptors(library);
    const Descriptor bindings =
        descriptors.make(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
                         {{CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, addresses, count},
                          {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, plan.ids.data(), count},
                          {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &workspace}});
    const bool ran = bindings && library.set_stream(library.handle, call.stream) == CUDNN_STATUS_SUCCESS &&
                     library.execute(library.handle, plan.compiled, bindings) == CUDNN_STATUS_SUCCESS;
    return ran ? cudaSuccess : cudaErrorLaunchFailure;
}

void close_cudnn(AttentionContext &context)
{
    delete context.cudnn;
}

} // namespace attention

#else

namespace attention
{

const char *why_not_cudnn(AttentionContext &, const AttentionArgs &)
{
    return "this build was made without cuDNN's headers";
}

size_t cudnn_workspace(AttentionContext &, const AttentionArgs &)
{
    return 0;
}

cudaError_t run_cudnn(const Call &)
{
    return cudaErrorNotSupported;
}

void close_cudnn(AttentionContext &)
{
}

} // namespace attention

#endif
