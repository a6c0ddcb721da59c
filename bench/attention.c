/* Times our attention kernels in fp16, as the peers are timed: the median of CUDA graph replays, each over several
 * copies of normally distributed inputs so that L2 does not hold them. attention.py feeds it and reads it.
 *
 * Each line of standard input is a kernel and a workload, and gets one line of microseconds in return:
 *     KERNEL prefill BATCH TOKENS HEAD_SIZE
 *     KERNEL decode BATCH CONTEXT HEAD_SIZE
 *     KERNEL packed BATCH LONGEST HEAD_SIZE LENGTH...
 *     KERNEL alone BATCH TOKENS HEAD_SIZE VALUE_SIZE HEADS KV_HEADS KEYS_BEFORE KEYS_AFTER HAS_SINKS
 * The last has no rotary and no cache, and -1 keys are all. */
#include "kernels/attention/attention.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DECODER_HEADS = 32, DECODER_KV_HEADS = 8, ENCODER_HEADS = 12 };
enum { PREFILL_COPIES = 8, PACKED_COPIES = 4, LONG_DECODE_COPIES = 4, MAX_COPIES = 32, LONG_CONTEXT = 4096 };
enum { WARM_UPS = 3, REPLAYS = 25, DISCARDED_REPLAYS = 5 };
enum { NOISE_VALUES = 1000003, MAX_BATCH = 1024, MAX_ALLOCATIONS = 256, MAX_LINE = 8192 };
enum { SM_80 = 80, ANY_SM = 1000 };

typedef uint16_t Half;

typedef struct {
    const char *name;
    AttentionKernel kernel;
    int capability;
    bool overlaps;
} Kernel;

static const Kernel kernels[] = {
    {"flash", ATTENTION_FLASH, ANY_SM, false},     {"flash-overlapped", ATTENTION_FLASH, ANY_SM, true},
    {"flash-sm80", ATTENTION_FLASH, SM_80, false}, {"efficient", ATTENTION_EFFICIENT, ANY_SM, false},
    {"cudnn", ATTENTION_CUDNN, ANY_SM, false},     {"math", ATTENTION_MATH, ANY_SM, false},
};

typedef struct {
    const Half *noise; /* on the device */
    AttentionArgs copies[MAX_COPIES];
    int copy_count;
    void *allocations[MAX_ALLOCATIONS];
    int allocation_count;
} Workload;

static void require(bool holds, const char *problem)
{
    if (holds)
        return;
    fprintf(stderr, "attention benchmark: %s\n", problem);
    exit(EXIT_FAILURE);
}

static void check(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}

static Half to_half(double value)
{
    enum { SIGN = 0x8000, FRACTION_BITS = 10, LOWEST_EXPONENT = -14 };
    const int exponent = (int)fmax(logb(value), LOWEST_EXPONENT);
    const long significand = lrint(ldexp(fabs(value), FRACTION_BITS - exponent));
    return (value < 0 ? SIGN : 0) | (((exponent - LOWEST_EXPONENT) << FRACTION_BITS) + significand);
}

static double normal_value(void)
{
    return sqrt(-2 * log(1 - drand48())) * cos(2 * M_PI * drand48());
}

static void *allocate(Workload *workload, size_t bytes)
{
    void **memory = &workload->allocations[workload->allocation_count++];
    check(cudaMalloc(memory, bytes));
    return *memory;
}

static void *upload(Workload *workload, const void *values, size_t bytes)
{
    void *memory = allocate(workload, bytes);
    check(cudaMemcpy(memory, values, bytes, cudaMemcpyHostToDevice));
    return memory;
}

/* Normal values, or `function` of them. */
static Half *draw_values(Workload *workload, size_t count, double (*function)(double))
{
    Half *values = malloc(count * sizeof(Half));
    require(values != NULL, "out of memory");
    for (size_t i = 0; i < count; i++)
        values[i] = to_half(function ? function(normal_value()) : normal_value());
    Half *uploaded = upload(workload, values, count * sizeof(Half));
    free(values);
    return uploaded;
}

/* Repeats the noise, whose prime length lines up with no row. */
static Half *noisy_tensor(Workload *workload, size_t count)
{
    Half *tensor = allocate(workload, count * sizeof(Half));
    for (size_t done = 0; done < count; done += NOISE_VALUES) {
        const size_t part = count - done < NOISE_VALUES ? count - done : NOISE_VALUES;
        check(cudaMemcpyAsync(tensor + done, workload->noise, part * sizeof(Half), cudaMemcpyDeviceToDevice, NULL));
    }
    return tensor;
}

/* Gives each copy its own joined projections, output and cache. */
static void make_copies(Workload *workload, AttentionArgs args, size_t tokens, int count)
{
    args.value_size = args.value_size ? args.value_size : args.head_size;
    const int64_t size = args.head_size, results = (int64_t)args.heads * args.value_size;
    const int64_t width = (args.heads + args.kv_heads) * size + (int64_t)args.kv_heads * args.value_size;
    const int64_t cached_head = args.cache.capacity * size, cached_row = args.kv_heads * cached_head;
    args.type = ATTENTION_FLOAT16;
    args.keys = args.queries;
    args.scale = 1 / sqrtf(args.head_size);
    for (workload->copy_count = 0; workload->copy_count < count; workload->copy_count++) {
        Half *joined = noisy_tensor(workload, tokens * width);
        args.query = args.key = args.value = (HeadTensor){joined, args.queries * width, width, size};
        args.key.data = joined + args.heads * size;
        args.value.data = joined + (args.heads + args.kv_heads) * size;
        args.value.head_stride = args.value_size;
        Half *output = allocate(workload, tokens * results * sizeof(Half));
        args.output = (HeadTensor){output, args.queries * results, results, args.value_size};
        if (args.cache.capacity > 0) {
            args.cache.key =
                (HeadTensor){noisy_tensor(workload, args.batch * cached_row), cached_row, size, cached_head};
            args.cache.value =
                (HeadTensor){noisy_tensor(workload, args.batch * cached_row), cached_row, size, cached_head};
        }
        workload->copies[workload->copy_count] = args;
    }
}

/* `args.queries` new tokens fill a cache of `context` slots. */
static void make_decoder(Workload *workload, AttentionArgs args, int context, int copies)
{
    const int pairs = args.head_size / 2;
    int32_t past_lengths[MAX_BATCH] = {0};
    for (int row = 0; row < args.batch; row++)
        past_lengths[row] = context - args.queries;
    args.heads = DECODER_HEADS;
    args.kv_heads = DECODER_KV_HEADS;
    args.causal = true;
    args.cache.capacity = context;
    if (context > args.queries)
        args.past_lengths = upload(workload, past_lengths, args.batch * sizeof(int32_t));
    args.rotary = (RotaryTables){.cos = draw_values(workload, (size_t)context * pairs, cos),
                                 .sin = draw_values(workload, (size_t)context * pairs, sin),
                                 .rows = context,
                                 .pairs = pairs};
    make_copies(workload, args, (size_t)args.batch * args.queries, copies);
}

static int next_number(char **text)
{
    const long number = strtol(*text, text, 0);
    require(number > 0 && number <= NOISE_VALUES, "expected a size");
    return (int)number;
}

static void make_encoder(Workload *workload, AttentionArgs args, char *lengths)
{
    int32_t starts[MAX_BATCH + 1] = {0};
    for (int row = 0; row < args.batch; row++)
        starts[row + 1] = starts[row] + next_number(&lengths);
    args.heads = args.kv_heads = ENCODER_HEADS;
    args.starts = upload(workload, starts, (args.batch + 1) * sizeof(int32_t));
    args.packed_tokens = starts[args.batch];
    make_copies(workload, args, args.packed_tokens, PACKED_COPIES);
}

static void make_alone(Workload *workload, AttentionArgs args, char *sizes)
{
    args.value_size = next_number(&sizes);
    args.heads = next_number(&sizes);
    args.kv_heads = next_number(&sizes);
    args.window = (int)strtol(sizes, &sizes, 0) + 1;
    const int after = (int)strtol(sizes, &sizes, 0);
    args.causal = after >= 0;
    args.lookahead = args.causal ? after : 0;
    if (strtol(sizes, &sizes, 0))
        args.sinks = draw_values(workload, args.heads, NULL);
    make_copies(workload, args, (size_t)args.batch * args.queries, PREFILL_COPIES);
}

static void make_workload(Workload *workload, const char *group, char *sizes)
{
    AttentionArgs args = {.batch = next_number(&sizes)};
    const int length = next_number(&sizes);
    args.head_size = next_number(&sizes);
    args.queries = length;
    require(args.batch <= MAX_BATCH, "the batch is too large");
    if (strcmp(group, "prefill") == 0) {
        make_decoder(workload, args, length, PREFILL_COPIES);
    } else if (strcmp(group, "decode") == 0) {
        args.queries = 1;
        make_decoder(workload, args, length, length < LONG_CONTEXT ? MAX_COPIES : LONG_DECODE_COPIES);
    } else if (strcmp(group, "alone") == 0) {
        make_alone(workload, args, sizes);
    } else {
        require(strcmp(group, "packed") == 0, "unknown group");
        make_encoder(workload, args, sizes);
    }
    check(cudaDeviceSynchronize());
}

static void free_workload(Workload *workload)
{
    while (workload->allocation_count > 0)
        check(cudaFree(workload->allocations[--workload->allocation_count]));
}

static int compare_times(const void *left, const void *right)
{
    const float first = *(const float *)left, second = *(const float *)right;
    return (first > second) - (first < second);
}

static double median_replay_milliseconds(cudaGraph_t graph, cudaStream_t stream)
{
    enum { KEPT = REPLAYS - DISCARDED_REPLAYS };
    float times[REPLAYS], *kept = times + DISCARDED_REPLAYS;
    cudaGraphExec_t replay;
    cudaEvent_t start, end;
    check(cudaGraphInstantiate(&replay, graph, 0));
    check(cudaEventCreate(&start));
    check(cudaEventCreate(&end));
    for (int i = 0; i < REPLAYS; i++) {
        check(cudaEventRecord(start, stream));
        check(cudaGraphLaunch(replay, stream));
        check(cudaEventRecord(end, stream));
        check(cudaEventSynchronize(end));
        check(cudaEventElapsedTime(&times[i], start, end));
    }
    check(cudaEventDestroy(start));
    check(cudaEventDestroy(end));
    check(cudaGraphExecDestroy(replay));
    qsort(kept, KEPT, sizeof(float), compare_times);
    return (kept[KEPT / 2 - 1] + kept[KEPT / 2]) / 2;
}

static double microseconds(AttentionContext *context, const Kernel *kernel, Workload *workload, cudaStream_t stream)
{
    void *workspace = allocate(workload, attention_workspace_size(context, kernel->kernel, workload->copies));
    for (int i = 0; i < workload->copy_count; i++) {
        workload->copies[i].workspace = workspace;
        workload->copies[i].overlap_launch = kernel->overlaps;
    }
    for (int i = 0; i < WARM_UPS; i++)
        check(attention_run(context, kernel->kernel, workload->copies, stream));
    check(cudaStreamSynchronize(stream));
    cudaGraph_t graph;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (int i = 0; i < workload->copy_count; i++)
        check(attention_run(context, kernel->kernel, &workload->copies[i], stream));
    check(cudaStreamEndCapture(stream, &graph));
    const double milliseconds = median_replay_milliseconds(graph, stream);
    check(cudaGraphDestroy(graph));
    return milliseconds * 1e3 / workload->copy_count;
}

static const Kernel *find_kernel(const char *name)
{
    for (size_t i = 0; i < sizeof kernels / sizeof kernels[0]; i++)
        if (strcmp(kernels[i].name, name) == 0)
            return &kernels[i];
    return NULL;
}

/* Answers "nan" for a kernel that does not suit the workload. */
static void answer(char *line, const Half *noise, cudaStream_t stream)
{
    const Kernel *kernel = find_kernel(strsep(&line, " "));
    const char *group = strsep(&line, " ");
    require(kernel && line, "expected a kernel, a group and sizes");
    Workload workload = {.noise = noise};
    AttentionContext *context;
    make_workload(&workload, group, line);
    check(attention_open(&context));
    attention_limit_capability(context, kernel->capability);
    const bool suits = !attention_why_unsuited(context, kernel->kernel, workload.copies);
    printf("%.2f\n", suits ? microseconds(context, kernel, &workload, stream) : NAN);
    fflush(stdout);
    attention_close(context);
    free_workload(&workload);
}

int main(void)
{
    Workload shared = {0};
    const Half *noise = draw_values(&shared, NOISE_VALUES, NULL);
    cudaStream_t stream;
    check(cudaStreamCreate(&stream));
    for (char line[MAX_LINE]; fgets(line, sizeof line, stdin);)
        answer(line, noise, stream);
    check(cudaStreamDestroy(stream));
    free_workload(&shared);
    return EXIT_SUCCESS;
}
