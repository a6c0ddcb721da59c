/* Checks a call, chooses its kernel and runs it. */
#include "kernels/attention/call.h"

#include <algorithm>
#include <climits>
#include <cstdlib>

namespace attention
{
namespace
{

bool is_empty(const AttentionArgs &args)
{
    return args.batch == 0 || args.queries == 0;
}

/* Clears what the header says is ignored, so that the kernels need not ask. */
AttentionArgs normalized(AttentionArgs args)
{
    if (!args.rotary.cos || args.rotary.pairs == 0)
        args.rotary = {};
    if (args.cache.pages)
        args.cache.key.batch_stride = args.cache.value.batch_stride = 0;
    if (args.starts) {
        args.query.batch_stride = args.key.batch_stride = args.value.batch_stride = args.output.batch_stride = 0;
        if (args.rotary.positions && !args.rotary.positions_are_starts)
            args.rotary.position_batch_stride = 0;
    }
    return args;
}

const char *why_invalid(const AttentionArgs &args)
{
    const RotaryTables &rotary = args.rotary;
    if (args.batch < 0 || args.queries < 0 || args.keys < 0 || args.packed_tokens < 0 || args.cache.capacity < 0 ||
        args.window < 0 || args.lookahead < 0)
        return "a size is negative";
    if (args.head_size < 1 || args.value_size < 1)
        return "a head has no channels";
    if (args.heads < 1 || args.kv_heads < 1 || args.heads % args.kv_heads != 0)
        return "the query heads are not a multiple of the key heads";
    if (int64_t(args.batch) * args.heads * args.queries > INT_MAX)
        return "there are more than 2^31 queries";
    if (has_cache(args) && !args.cache.value.data)
        return "the cache has keys but no values";
    if (args.cache.pages && (!has_cache(args) || args.cache.capacity % SLOTS_IN_PAGE || args.key_ranges))
        return "a cache in pages needs whole pages and no key ranges";
    if (rotary.cos && (!rotary.sin || rotary.rows < 1 || rotary.pairs < 0 || rotary.pairs > args.head_size / 2))
        return "the rotary tables are empty or wider than half a head";
    if (!args.query_norm.scale != !args.key_norm.scale)
        return "only one of the queries and the keys has a norm";
    if ((rotary.cos || args.key_norm.scale) && args.queries != args.keys)
        return "rotary and norms need as many new keys as queries";
    return nullptr;
}

const char *why_not_tiled(const AttentionArgs &args)
{
    return std::max(args.head_size, args.value_size) > MAX_TILED_HEAD ? "it needs heads of at most 256 channels"
                                                                      : nullptr;
}

const char *why_not_tensor_cores(const AttentionContext &context, const AttentionArgs &args)
{
    if (context.capability < AMPERE)
        return "it needs SM 8.0 or later";
    if (args.type == ATTENTION_FLOAT32)
        return "it needs fp16 or bf16";
    const auto fits = [&](const HeadTensor &keys, const HeadTensor &values) {
        return is_vectorized(args.type, keys, args.head_size) && is_vectorized(args.type, values, args.value_size);
    };
    if (!fits(args.query, args.output) || !fits(args.key, args.value) ||
        !fits(attended_keys(args), attended_values(args)))
        return "it needs heads of a multiple of 8 channels, aligned to 16 bytes";
    if (std::max(std::abs(args.bias.key_stride), std::abs(args.mask.key_stride)) > INT_MAX)
        return "it needs a bias and a mask whose key strides fit in 32 bits";
    return why_not_tiled(args);
}

const char *why_unsuited(AttentionContext &context, AttentionKernel kernel, const AttentionArgs &args)
{
    if (const char *reason = why_invalid(args))
        return reason;
    switch (kernel) {
    case ATTENTION_FLASH:
        return why_not_tensor_cores(context, args);
    case ATTENTION_EFFICIENT:
        return why_not_tiled(args);
    case ATTENTION_CUDNN:
        if (const char *reason = why_not_tensor_cores(context, args))
            return reason;
        if (args.cache.pages)
            return "it reads no pages";
        return why_not_cudnn(context, prepared(args, Preparation::keys_and_queries));
    case ATTENTION_MATH:
        return why_not_math(args);
    }
    return "there is no such kernel";
}

bool decodes(AttentionKernel kernel, const AttentionArgs &args)
{
    return kernel == ATTENTION_FLASH && !is_empty(args) && flash_decode_takes(args);
}

Preparation preparation_for(AttentionKernel kernel, const AttentionArgs &args)
{
    if (kernel != ATTENTION_FLASH || args.query_norm.scale || !is_vectorized(args.type, args.rotary))
        return Preparation::keys_and_queries;
    return decodes(kernel, args) && has_cache(args) ? Preparation::none : Preparation::keys;
}

cudaError_t run_flash(const Call &call, Preparation preparation)
{
    if (flash_decode_takes(call.args))
        return run_flash_decode(call, preparation == Preparation::none);
    return flash_sm90_takes(*call.context, call.args) ? run_flash_sm90(call) : run_flash_sm80(call);
}

cudaError_t describe_device(AttentionContext &context)
{
    constexpr int MINORS = 10;
    int device = 0, major = 0, minor = 0;
    cudaError_t error = cudaGetDevice(&device);
    const auto ask = [&](int &value, cudaDeviceAttr attribute) {
        if (error == cudaSuccess)
            error = cudaDeviceGetAttribute(&value, attribute, device);
    };
    ask(major, cudaDevAttrComputeCapabilityMajor);
    ask(minor, cudaDevAttrComputeCapabilityMinor);
    ask(context.multiprocessors, cudaDevAttrMultiProcessorCount);
    ask(context.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    ask(context.l2_bytes, cudaDevAttrL2CacheSize);
    context.capability = major * MINORS + minor;
    return error;
}

} // namespace
} // namespace attention

using namespace attention;

cudaError_t attention_open(AttentionContext **opened)
{
    *opened = nullptr;
    auto *context = static_cast<AttentionContext *>(calloc(1, sizeof(AttentionContext)));
    if (!context)
        return cudaErrorMemoryAllocation;
    cudaError_t error = describe_device(*context);
    if (error == cudaSuccess)
        error = cudaMalloc(&context->counters, COUNTERS * sizeof(int));
    /* On this thread's own stream, which disturbs no capture on another thread. */
    if (error == cudaSuccess)
        error = cudaMemsetAsync(context->counters, 0, COUNTERS * sizeof(int), cudaStreamPerThread);
    if (error == cudaSuccess)
        error = cudaStreamSynchronize(cudaStreamPerThread);
    if (error == cudaSuccess)
        *opened = context;
    else
        attention_close(context);
    return error;
}

void attention_close(AttentionContext *context)
{
    if (!context)
        return;
    close_cudnn(*context);
    cudaFree(context->counters);
    free(context);
}

void attention_limit_capability(AttentionContext *context, int capability)
{
    context->capability = std::min(context->capability, capability);
}

const char *attention_why_unsuited(AttentionContext *context, AttentionKernel kernel, const AttentionArgs *args)
{
    return why_unsuited(*context, kernel, normalized(*args));
}

AttentionKernel attention_choose(AttentionContext *context, unsigned allowed, const AttentionArgs *args)
{
    for (AttentionKernel kernel : {ATTENTION_FLASH, ATTENTION_CUDNN, ATTENTION_EFFICIENT})
        if ((allowed & kernel) && !attention_why_unsuited(context, kernel, args))
            return kernel;
    return ATTENTION_MATH;
}

size_t attention_workspace_size(AttentionContext *context, AttentionKernel kernel, const AttentionArgs *given)
{
    const AttentionArgs args = normalized(*given);
    if (why_unsuited(*context, kernel, args))
        return 0;
    const Preparation preparation = preparation_for(kernel, args);
    const size_t bytes = preparation_workspace(args, preparation);
    if (kernel == ATTENTION_CUDNN)
        return bytes + cudnn_workspace(*context, prepared(args, preparation));
    return bytes + (decodes(kernel, args) ? flash_decode_workspace(*context, args) : shown_keys_workspace(args));
}

cudaError_t attention_run(AttentionContext *context, AttentionKernel kernel, const AttentionArgs *args,
                          cudaStream_t stream)
{
    Call call = {context, normalized(*args), stream, false};
    if (why_unsuited(*context, kernel, call.args) ||
        (!args->workspace && attention_workspace_size(context, kernel, args) > 0))
        return cudaErrorInvalidValue;
    const Preparation preparation = preparation_for(kernel, call.args);
    cudaError_t error = cudaSuccess;
    /* First, since a kernel may start while the pass runs. */
    if (kernel != ATTENTION_MATH && has_shown_keys(call.args)) {
        Call search = call;
        search.args.workspace = static_cast<char *>(args->workspace) + preparation_workspace(call.args, preparation);
        error = run_shown_keys(search);
    }
    if (error == cudaSuccess)
        error = prepare(call, preparation);
    if (error != cudaSuccess || is_empty(call.args))
        return error;
    if (kernel == ATTENTION_FLASH)
        return run_flash(call, preparation);
    if (kernel == ATTENTION_CUDNN)
        return run_cudnn(call);
    return kernel == ATTENTION_EFFICIENT ? run_efficient(call) : run_math(call);
}
