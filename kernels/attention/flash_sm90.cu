/* The Hopper kernel's tile shapes, and what it takes. */
#include "kernels/attention/flash_sm90.cuh"

namespace attention
{
namespace
{

using sm90::Shape;

/* Plain scores leave registers free, for a third consumer where softmax is the limit, or else for the queries. */
template <class T, int CHANNELS, bool PLAIN> cudaError_t run_tuned(const Call &call)
{
    using Narrow = Shape<CHANNELS, 2, 128, 3, 8, true>;
    if constexpr (CHANNELS <= 64 && PLAIN)
        if (call.args.queries > Narrow::ROWS)
            return sm90::run<T, Shape<CHANNELS, 3, 128, 3, 8, false>, PLAIN>(call);
    using Wide =
        std::conditional_t<CHANNELS <= 128, Shape<CHANNELS, 2, 128, 2, 5, PLAIN>, Shape<256, 2, 64, 1, 5, false>>;
    return sm90::run<T, std::conditional_t<CHANNELS <= 64, Narrow, Wide>, PLAIN>(call);
}

/* Other scores are limited by their terms, and not by the products. */
template <class T, int WIDTH> cudaError_t run_plain(const Call &call)
{
    constexpr int NARROW_BAND = 256;
    const AttentionArgs &args = call.args;
    const int channels = widest_head(args);
    if constexpr (WIDTH == 64)
        if (args.causal && args.window > 0 && int64_t(args.window) + args.lookahead <= NARROW_BAND &&
            args.queries > NARROW_BAND)
            return sm90::run<T, Shape<64, 4, 64, 3, 14, false>, true, true>(call);
    if constexpr (WIDTH == 256)
        if (args.head_size <= 192 && args.value_size <= 128)
            return sm90::run<T, Shape<192, 2, 64, 2, 5, true, 128>, true>(call);
    if (WIDTH == 64 && channels <= 32)
        return run_tuned<T, 32, true>(call);
    if (WIDTH == 128 && channels <= 96)
        return channels <= 80 ? run_tuned<T, 80, true>(call) : run_tuned<T, 96, true>(call);
    return run_tuned<T, WIDTH, true>(call);
}

/* Whether a RaggedMap reaches every token of the tensor, and the one after. */
bool is_mappable(const HeadTensor &tensor, int batch, int tokens, int heads)
{
    const int64_t extent =
        (batch - 1) * tensor.batch_stride + tokens * tensor.token_stride + (heads - 1) * tensor.head_stride;
    return tensor.data && tokens > 0 && tokens < sm90::RaggedMap::TOKENS && tensor.token_stride > 0 &&
           tensor.batch_stride >= 0 && tensor.head_stride >= 0 && extent < sm90::RaggedMap::MAX_ELEMENTS / 2;
}

} // namespace

bool flash_sm90_takes(const AttentionContext &context, const AttentionArgs &args)
{
    const int queries = args.starts ? args.packed_tokens : args.queries;
    const int keys = args.starts && !has_cache(args) ? args.packed_tokens : most_keys(args);
    return context.capability == HOPPER && is_mappable(args.query, args.batch, queries, args.heads) &&
           is_mappable(attended_keys(args), args.batch, keys, args.kv_heads) &&
           is_mappable(attended_values(args), args.batch, keys, args.kv_heads);
}

cudaError_t run_flash_sm90(const Call &call)
{
    return with_half_type_and_width(call.args, [&](auto element, auto width) {
        using T = decltype(element);
        constexpr int WIDTH = decltype(width)::value;
        return has_plain_scores(call.args) ? run_plain<T, WIDTH>(call) : run_tuned<T, WIDTH, false>(call);
    });
}

} // namespace attention
