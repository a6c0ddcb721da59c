#include "tests/gpu/attention/problem.h"

#include "tests/gpu/attention/reference.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { GAP = 8 };                    /* unused channels after each token of the output, to catch stray writes */
enum { CHECKED_PRODUCTS = 1 << 24 }; /* beyond this much work only a sample of the queries is computed */

static int most_slots(const Case *test)
{
    return test->cached ? test->shape.cache.capacity : test->shape.keys;
}

static HeadTensor create_tensor(Problem *problem, BufferName name, Layout layout, int tokens, int heads, int channels)
{
    const Case *test = &problem->test;
    const bool packed = test->packed && name < CACHED_KEYS;
    const int batch = packed ? 1 : test->shape.batch, before = name == QUERY ? test->misaligned : 0;
    const int64_t length = packed ? test->shape.packed_tokens : tokens;
    const int64_t width = heads * channels + (name == OUTPUT ? GAP : 0);
    problem->buffers[name] = buffer_create(test->shape.type, before + batch * length * width);
    HeadTensor tensor = {problem->buffers[name].values + before, length * width, width, channels};
    if (layout == LAYOUT_HEADS_FIRST) {
        tensor.token_stride = channels;
        tensor.head_stride = length * channels;
    }
    return tensor;
}

static void create_inputs(Problem *problem)
{
    AttentionArgs *args = &problem->host;
    const Layout layout = problem->test.layout;
    if (layout != LAYOUT_JOINED) {
        args->query = create_tensor(problem, QUERY, layout, args->queries, args->heads, args->head_size);
        args->key = create_tensor(problem, KEY, layout, args->keys, args->kv_heads, args->head_size);
        args->value = create_tensor(problem, VALUE, layout, args->keys, args->kv_heads, args->value_size);
        return;
    }
    const int keys_at = args->heads * args->head_size, values_at = keys_at + args->kv_heads * args->head_size;
    args->query =
        create_tensor(problem, QUERY, layout, args->queries, 1, values_at + args->kv_heads * args->value_size);
    args->query.head_stride = args->head_size;
    args->key = args->value = args->query;
    args->key.data = (double *)args->query.data + keys_at;
    args->value.data = (double *)args->query.data + values_at;
    args->value.head_stride = args->value_size;
}

/* Keys and values have pages of one size, dealt out to the rows backwards and in turn. */
static void create_pages(Problem *problem)
{
    AttentionArgs *args = &problem->host;
    const int in_row = args->cache.capacity / SLOTS_IN_PAGE, count = args->batch * in_row;
    const int64_t size = (int64_t)args->kv_heads * SLOTS_IN_PAGE *
                         (args->head_size > args->value_size ? args->head_size : args->value_size);
    HeadTensor *tensors[] = {&args->cache.key, &args->cache.value};
    for (int i = 0; i < 2; i++) {
        const int channels = i ? args->value_size : args->head_size;
        problem->buffers[CACHED_KEYS + i] = buffer_create(args->type, count * size);
        *tensors[i] = (HeadTensor){problem->buffers[CACHED_KEYS + i].values, 0, channels, SLOTS_IN_PAGE * channels};
    }
    ck_assert_int_le(count, MAX_TEST_PAGES);
    for (int page = 0; page < count; page++) {
        const int place = count - 1 - page % in_row * args->batch - page / in_row;
        problem->indices.pages[page] = FAR_BYTES + place * size * (int64_t)type_bytes(args->type);
    }
    args->cache.pages = problem->indices.pages;
}

static void create_rotary(Problem *problem)
{
    const Case *test = &problem->test;
    RotaryTables *rotary = &problem->host.rotary;
    rotary->rows = most_slots(test) + 1;
    if (test->positions == POSITIONS_TABLE_PER_ROW) {
        rotary->position_batch_stride = 3;
        rotary->rows += test->shape.batch * 3;
    } else if (test->positions != POSITIONS_SLOTS) {
        rotary->positions = problem->indices.positions;
        rotary->positions_are_starts = test->positions == POSITIONS_STARTS;
        rotary->position_batch_stride = rotary->positions_are_starts ? 1 : test->shape.queries;
    }
    for (BufferName name = COS; name <= SIN; name++)
        problem->buffers[name] = buffer_create(test->shape.type, (size_t)rotary->rows * rotary->pairs);
    rotary->cos = problem->buffers[COS].values;
    rotary->sin = problem->buffers[SIN].values;
}

/* Sets the strides, and returns the number of elements. */
static size_t lay_out_scores(const Case *test, int axes, ScoreTensor *tensor)
{
    const int bits[] = {BIAS_KEY, BIAS_QUERY, BIAS_HEAD, BIAS_BATCH};
    const int sizes[] = {most_slots(test), test->shape.queries, test->shape.heads, test->shape.batch};
    int64_t *strides[] = {&tensor->key_stride, &tensor->query_stride, &tensor->head_stride, &tensor->batch_stride};
    int64_t count = 1;
    for (size_t i = 0; i < sizeof bits / sizeof *bits; i++) {
        *strides[i] = axes & bits[i] ? count : 0;
        count *= axes & bits[i] ? sizes[i] : 1;
    }
    return count;
}

static void create_score_terms(Problem *problem)
{
    const Case *test = &problem->test;
    AttentionArgs *args = &problem->host;
    if (test->bias_axes) {
        problem->buffers[BIAS] = buffer_create(args->bias_is_float32 ? ATTENTION_FLOAT32 : args->type,
                                               lay_out_scores(test, test->bias_axes, &args->bias));
        args->bias.data = problem->buffers[BIAS].values;
    }
    if (test->mask_axes) {
        problem->mask_count = lay_out_scores(test, test->mask_axes, &args->mask);
        args->mask.data = problem->mask = malloc(problem->mask_count + 1);
        CHECK_CUDA(cudaMalloc(&problem->device_mask, problem->mask_count + 1));
    }
    if (test->has_sinks) {
        problem->buffers[SINKS] = buffer_create(args->type, args->heads);
        args->sinks = problem->buffers[SINKS].values;
    }
}

static void *on_device(const Problem *problem, BufferName name, const void *value)
{
    return buffer_device_address(&problem->buffers[name], value);
}

static void point_at_device(Problem *problem)
{
    const AttentionArgs *host = &problem->host;
    const bool joined = problem->test.layout == LAYOUT_JOINED;
    AttentionArgs *device = &problem->device;
    Indices *indices = problem->device_indices;
    *device = *host;
    device->query.data = on_device(problem, QUERY, host->query.data);
    device->key.data = on_device(problem, joined ? QUERY : KEY, host->key.data);
    device->value.data = on_device(problem, joined ? QUERY : VALUE, host->value.data);
    device->output.data = on_device(problem, OUTPUT, host->output.data);
    device->cache.key.data = on_device(problem, CACHED_KEYS, host->cache.key.data);
    device->cache.value.data = on_device(problem, CACHED_VALUES, host->cache.value.data);
    if (host->cache.pages) {
        device->cache.pages = indices->pages;
        device->cache.key.data = (char *)device->cache.key.data - FAR_BYTES;
        device->cache.value.data = (char *)device->cache.value.data - FAR_BYTES;
    }
    device->rotary.cos = on_device(problem, COS, host->rotary.cos);
    device->rotary.sin = on_device(problem, SIN, host->rotary.sin);
    device->bias.data = on_device(problem, BIAS, host->bias.data);
    device->mask.data = problem->device_mask;
    device->sinks = on_device(problem, SINKS, host->sinks);
    device->starts = host->starts ? indices->starts : NULL;
    device->past_lengths = host->past_lengths ? indices->past_lengths : NULL;
    device->key_ranges = host->key_ranges ? indices->key_ranges : NULL;
    device->rotary.positions = host->rotary.positions ? indices->positions : NULL;
}

Problem *problem_create(const Case *test)
{
    Problem *problem = calloc(1, sizeof(Problem));
    ck_assert_ptr_nonnull(problem);
    problem->test = *test;
    problem->host = test->shape;
    AttentionArgs *args = &problem->host;
    CHECK_CUDA(cudaMalloc((void **)&problem->device_indices, sizeof(Indices)));
    create_inputs(problem);
    args->output = create_tensor(problem, OUTPUT, test->layout, args->queries, args->heads, args->value_size);
    if (test->paged) {
        create_pages(problem);
    } else if (test->cached) {
        const int slots = args->cache.capacity;
        args->cache.key =
            create_tensor(problem, CACHED_KEYS, LAYOUT_HEADS_FIRST, slots, args->kv_heads, args->head_size);
        args->cache.value =
            create_tensor(problem, CACHED_VALUES, LAYOUT_HEADS_FIRST, slots, args->kv_heads, args->value_size);
    }
    if (args->rotary.pairs > 0)
        create_rotary(problem);
    create_score_terms(problem);
    args->starts = test->packed ? problem->indices.starts : NULL;
    args->past_lengths = test->has_past ? problem->indices.past_lengths : NULL;
    args->key_ranges = test->has_ranges ? problem->indices.key_ranges : NULL;
    point_at_device(problem);
    return problem;
}

void problem_free(Problem *problem)
{
    for (BufferName name = 0; name < BUFFERS; name++)
        buffer_free(&problem->buffers[name]);
    CHECK_CUDA(cudaFree(problem->device_indices));
    CHECK_CUDA(cudaFree(problem->device_mask));
    free(problem->mask);
    free(problem);
}

static void draw_indices(Problem *problem, Random *random)
{
    const AttentionArgs *args = &problem->host;
    Indices *indices = &problem->indices;
    const int slots = most_slots(&problem->test);
    for (int row = 0; row < args->batch; row++) {
        indices->starts[row + 1] = indices->starts[row] + draw_length(random, args->queries);
        const bool may_overflow = !problem->test.cached || (problem->test.overflows && random_chance(random, 3));
        indices->past_lengths[row] = draw_length(random, slots - (may_overflow ? 0 : args->keys));
        if (!problem->test.cached && args->rotary.pairs == 0 && random_chance(random, 4))
            indices->past_lengths[row] = -draw_length(random, args->queries);
        indices->key_ranges[2 * row] = random_chance(random, 2) ? 0 : draw_length(random, slots / 2);
        indices->key_ranges[2 * row + 1] = draw_length(random, slots + 1);
    }
    /* A few lie outside the tables, to be clamped. */
    for (int token = 0; token < args->batch * (args->queries + 1); token++)
        indices->positions[token] = random_between(random, -1, args->rotary.rows);
    CHECK_CUDA(cudaMemcpy(problem->device_indices, indices, sizeof(Indices), cudaMemcpyHostToDevice));
}

static void fill_head(double *channels, int count, double size, Random *random)
{
    for (int channel = 0; channel < count; channel++)
        channels[channel] = size * random_signed(random);
}

static bool is_in_range(const AttentionArgs *args, int row, int slot)
{
    return !args->key_ranges || (slot >= args->key_ranges[2 * row] && slot < args->key_ranges[2 * row + 1]);
}

static void fill_row(const Problem *problem, int row, Random *random)
{
    const AttentionArgs *args = &problem->host;
    /* A product of two values from -1 to 1 has a standard deviation of a third. */
    const double query_size = 3 * problem->test.spread / sqrt(args->head_size) / (args->scale ? fabsf(args->scale) : 1);
    const int past = problem->test.cached ? row_past(args, row) : 0;
    for (int head = 0; head < args->heads; head++)
        for (int token = 0; token < row_queries(args, row); token++)
            fill_head(token_head(args, &args->query, row, token, head), args->head_size, query_size, random);
    for (int head = 0; head < args->kv_heads; head++)
        for (int slot = 0; slot < past + row_new_keys(args, row); slot++) {
            if (!is_in_range(args, row, slot))
                continue;
            const bool old = slot < past;
            double *key = old ? cached_head(args, &args->cache.key, row, slot, head)
                              : token_head(args, &args->key, row, slot - past, head);
            double *value = old ? cached_head(args, &args->cache.value, row, slot, head)
                                : token_head(args, &args->value, row, slot - past, head);
            fill_head(key, args->head_size, 1, random);
            fill_head(value, args->value_size, 1, random);
        }
}

static void fill_tables(Problem *problem, Random *random)
{
    Buffer *buffers = problem->buffers;
    for (size_t i = 0; i < buffers[COS].count; i++) {
        const double angle = M_PI * random_signed(random);
        buffers[COS].values[i] = cos(angle);
        buffers[SIN].values[i] = sin(angle);
    }
}

/* Some queries have no key at all. */
static bool is_outside_block(const Case *test, const ScoreTensor *terms, size_t index)
{
    if (!test->block || !terms->query_stride)
        return false;
    const int key = (int)(index % terms->query_stride),
              query = (int)(index / terms->query_stride % test->shape.queries);
    return query / test->block != key / test->block || query == 200;
}

static void fill_score_terms(Problem *problem, Random *random)
{
    Buffer *buffers = problem->buffers;
    /* Masks in the wild use minus infinity or the lowest number. That absorbs a score even in float64, and so does the
     * next, which still beats it. */
    const double huge[] = {-INFINITY, -0x1.fep127, -0x1.cp127};
    const int kinds = buffers[BIAS].type != ATTENTION_FLOAT16 && random_chance(random, 2) ? 2 : 0;
    const int odds = PICK(random, 4, 4, 1);
    for (size_t i = 0; i < buffers[BIAS].count; i++)
        buffers[BIAS].values[i] = random_chance(random, kinds ? odds : 4) ? huge[random_between(random, 0, kinds)]
                                                                          : 3 * random_signed(random);
    for (size_t i = 0; i < buffers[BIAS].count; i++)
        if (is_outside_block(&problem->test, &problem->host.bias, i))
            buffers[BIAS].values[i] = huge[kinds];
    for (size_t i = 0; i < buffers[SINKS].count; i++)
        buffers[SINKS].values[i] = 3 * problem->test.spread * random_signed(random);
    for (size_t i = 0; i < problem->mask_count; i++)
        problem->mask[i] = !random_chance(random, 4) && !is_outside_block(&problem->test, &problem->host.mask, i);
    CHECK_CUDA(cudaMemcpy(problem->device_mask, problem->mask, problem->mask_count, cudaMemcpyHostToDevice));
}

void problem_fill(Problem *problem, Random *random)
{
    for (BufferName name = 0; name < BUFFERS; name++)
        buffer_poison(&problem->buffers[name]);
    draw_indices(problem, random);
    for (int row = 0; row < problem->host.batch; row++)
        fill_row(problem, row, random);
    fill_tables(problem, random);
    fill_score_terms(problem, random);
    for (BufferName name = 0; name < BUFFERS; name++)
        if (problem->buffers[name].device)
            buffer_upload(&problem->buffers[name]);
    CHECK_CUDA(cudaDeviceSynchronize());
}

/* Written so that NaN passes only where it is expected. */
static bool is_close(double actual, double expected, double tolerance)
{
    return isnan(expected) ? isnan(actual) : fabs(actual - expected) <= tolerance;
}

static bool check_values(const Buffer *buffer, BufferName name, const double *actual)
{
    for (size_t i = 0; i < buffer->count; i++) {
        const double expected = buffer->values[i];
        if (!is_close(actual[i], expected, 2 * type_epsilon(buffer->type) * fmax(fabs(expected), 1))) {
            printf("buffer %d holds %g at %zu, not %g\n", name, actual[i], i, expected);
            return false;
        }
    }
    return true;
}

bool problem_check_buffer(const Problem *problem, BufferName name)
{
    double *actual = buffer_download(&problem->buffers[name]);
    for (size_t i = 0; problem->test.clears_slots && i < problem->buffers[name].count; i++)
        if (actual[i] == 0 && isnan(problem->buffers[name].values[i]))
            actual[i] = NAN;
    const bool right = check_values(&problem->buffers[name], name, actual);
    free(actual);
    return right;
}

/* Values lie within 1. Rounding a weight and the result costs the 16-bit types an epsilon; float32 also feels the
 * rounding of the scores. */
static double output_tolerance(const Case *test)
{
    return type_epsilon(test->shape.type) * (test->shape.type == ATTENTION_FLOAT32 ? 40 * (test->spread + 3) : 2);
}

/* Also poisons the result again, so that the caller can tell that nothing else was written. */
static bool check_query(const Problem *problem, double *outputs, int row, int query, int head, bool computed)
{
    const AttentionArgs *args = &problem->host;
    double *actual = outputs + (token_head(args, &args->output, row, query, head) - problem->buffers[OUTPUT].values);
    double expected[MAX_TEST_CHANNELS] = {0};
    const double tolerance = output_tolerance(&problem->test) + (computed ? 0 : 1);
    if (computed)
        reference_attend(args, row, query, head, expected);
    for (int channel = 0; channel < args->value_size; channel++) {
        if (!is_close(actual[channel], expected[channel], tolerance) || isnan(actual[channel])) {
            printf("row %d (%d queries after %d), query %d, head %d, channel %d is %g, not %g\n", row,
                   row_queries(args, row), row_past(args, row), query, head, channel, actual[channel],
                   expected[channel]);
            return false;
        }
        actual[channel] = NAN;
    }
    return true;
}

bool problem_check(Problem *problem)
{
    const AttentionArgs *args = &problem->host;
    const int64_t products =
        (int64_t)args->batch * args->heads * args->queries * most_slots(&problem->test) * args->head_size;
    const int sample_odds = 1 + (int)(products / CHECKED_PRODUCTS);
    Random sample = {products};
    double *outputs = buffer_download(&problem->buffers[OUTPUT]);
    bool right = true;
    reference_prepare(args);
    for (int row = 0; row < args->batch; row++)
        for (int head = 0; head < args->heads; head++)
            for (int query = 0; right && query < row_queries(args, row); query++)
                right = check_query(problem, outputs, row, query, head, random_chance(&sample, sample_odds));
    right = right && check_values(&problem->buffers[OUTPUT], OUTPUT, outputs);
    free(outputs);
    return right && (!problem->test.cached ||
                     (problem_check_buffer(problem, CACHED_KEYS) && problem_check_buffer(problem, CACHED_VALUES)));
}
