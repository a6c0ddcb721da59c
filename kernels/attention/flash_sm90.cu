/* The Hopper kernel's tile shapes, and what it takes. */
#include "kernels/attention/flash_sm90.cuh"

namespace attention
{
namespace
{

template <int WIDTH> struct Tuned;
template <> struct Tuned<64> : sm90::Shape<64, 2, 128, 3, 8, true, true> {
};
template <> struct Tuned<128> : sm90::Shape<128, 2, 128, 2, 5, false, true> {
};
template <> struct Tuned<256> : sm90::Shape<256, 2, 64, 1, 5, false, true> {
};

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
    return context.capability == HOPPER && context.encode_tensor_map &&
           is_mappable(args.query, args.batch, queries, args.heads) &&
           is_mappable(attended_keys(args), args.batch, keys, args.kv_heads) &&
           is_mappable(attended_values(args), args.batch, keys, args.kv_heads);
}

cudaError_t run_flash_sm90(const Call &call)
{
    return with_half_type_and_width(call.args, [&](auto element, auto width) {
        using T = decltype(element);
        using S = Tuned<decltype(width)::value>;
        return has_plain_scores(call.args) ? sm90::run<T, S, true>(call) : sm90::run<T, S, false>(call);
    });
}

} // namespace attention
