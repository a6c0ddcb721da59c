#include "api/verify/trials.h"

#include "api/verify/run.h"
#include "ops/eval.h"
#include "proto/tensor_file.h"
#include "runtime/inputs/random.h"

#include <math.h>

/* Unlike each other and unlike common head counts, so that axes which were mixed up show. */
enum { ROWS = 3, PADDED_ROWS = 5, LENGTH = 13, PAST = 7, CONTINUATION = 5, BEYOND_WINDOW = 9 };
/* An unfused prompt takes memory that is quadratic in its length. */
enum { LONGEST_PROMPT = 1 << 13, LONGEST_PROMPT_WITH_CACHE = 1 << 10, LONGEST_PAST = 1 << 17 };
enum { LONG_SEQUENCE = 2048, ALWAYS_AFFORDABLE = 128, SHORTEST_LONG_SEQUENCE = 32 };
/* The elements of one value: where there is a choice of sizes, and at all. */
static const double modest_value = 1 << 25, largest_value = 1 << 29;
static const double most_multiply_adds = 4e10;

typedef enum {
    PLAIN,
    PADDED_RIGHT,
    PADDED_LEFT,
    SOME_EMPTY,
    ALL_EMPTY,
    GAPS,
    MARKED, /* with the values that the graph looks for, and a second segment */
} Pattern;

typedef struct {
    const char *name;
    int64_t rows, length, past;
    Pattern pattern;
} Plan;

typedef struct {
    const Subject *subject;
    const Report *report;
    Session *session;
    Arena *arena;
    Trials *trials;
    int64_t patches;
    int64_t samples_per_token; /* above 1 for a model that needs a long signal to make one token of */
    const Tensor *prompt_outputs;
} Maker;

static bool has_marks(const InputRole *input)
{
    if (input->role == ROLE_SEGMENTS)
        return input->table_rows > 1;
    return input->marks.count > 0 && (input->role == ROLE_TOKENS || input->role == ROLE_DATA);
}

static bool suits(const Roles *roles, Plan plan)
{
    /* A model that fixes its past, or has none, gets the prompts alone. */
    if (plan.past > 0 && roles->past >= 0)
        return false;
    for (size_t i = 0; i < roles->count; i++)
        if (plan.pattern == MARKED ? has_marks(&roles->inputs[i]) : roles->inputs[i].role == ROLE_MASK)
            return true;
    return plan.pattern == PLAIN;
}

static int64_t padding_of_row(Pattern pattern, const Batch *batch, int64_t row)
{
    int64_t slots = batch->past + batch->length, spare = (batch->pads_left ? slots : batch->length) - 1;
    if (pattern == ALL_EMPTY || (pattern == SOME_EMPTY && row % ROWS == 1))
        return slots;
    if (pattern != PADDED_LEFT && pattern != PADDED_RIGHT && pattern != SOME_EMPTY)
        return 0;
    /* Of enough rows, the last has a single real token. */
    if (batch->batch >= PADDED_ROWS)
        return spare * row / (batch->batch - 1);
    return batch->batch == 1 ? spare / 2 : spare * row / batch->batch;
}

/* Hides a third of the slots, but the first and the last, from all queries of a row. */
static void cut_gaps(const InputRole *mask, uint64_t stream, Tensor *tensor)
{
    int64_t count = tensor_count(tensor), slots = count ? tensor->dims[tensor->rank - 1] : 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t slot = i % slots, row = tensor->rank > 1 ? i / (count / tensor->dims[0]) : 0;
        Random random = random_open(stream, (uint64_t)(row * slots + slot));
        if (slot > 0 && slot < slots - 1 && random_below(&random, 3) == 0)
            store_double(tensor->dtype, tensor->data, i, mask_element(mask, false));
    }
}

static void plant_marks(const InputRole *input, uint64_t stream, Tensor *tensor)
{
    Random random = random_open(stream, 0);
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++) {
        double mark = input->role == ROLE_SEGMENTS ? 1 : input->marks.values[random_below(&random, input->marks.count)];
        bool is_valid = !input->table_rows || (mark >= 0 && mark < (double)input->table_rows);
        if (is_valid && random_below(&random, 3) == 0)
            store_double(tensor->dtype, tensor->data, i, mark);
    }
}

/* A trained model magnifies rounding errors on a past that it could not have made. */
static void repeat_as_past(const Tensor *present, int axis, Tensor *past)
{
    if (present->rank != past->rank || !dtype_is_float(present->dtype) || tensor_count(present) == 0)
        return;
    Lanes from = lanes_of(present, axis, axis + 1), to = lanes_of(past, axis, axis + 1);
    for (int64_t outer = 0; from.inner == to.inner && outer < to.outer; outer++) {
        int64_t first = outer * from.outer / to.outer * from.length;
        for (int64_t slot = 0; slot < to.length; slot++)
            convert_elements(present->dtype, element_at(present, (first + slot % from.length) * from.inner),
                             past->dtype, element_at(past, (outer * to.length + slot) * to.inner), to.inner);
    }
}

static void refine_feed(const Maker *maker, Pattern pattern, const Feed *feed)
{
    const Roles *roles = &maker->subject->roles;
    for (size_t i = 0; i < roles->count; i++) {
        const InputRole *input = &roles->inputs[i];
        Tensor *tensor = feed_find(feed, input);
        if (input->role == ROLE_CACHE && maker->prompt_outputs)
            repeat_as_past(&maker->prompt_outputs[input->present], input->token_axis, tensor);
        if (input->role == ROLE_MASK && pattern == GAPS)
            cut_gaps(input, i, tensor);
        if (pattern == MARKED && has_marks(input))
            plant_marks(input, i, tensor);
    }
}

static Batch batch_of(const Maker *maker, Plan plan)
{
    Batch batch = {plan.rows,
                   plan.length * maker->samples_per_token,
                   plan.past,
                   .pads_left = plan.pattern == PADDED_LEFT,
                   .seed = maker->trials->count,
                   .patches = maker->patches,
                   .staggers_masks = true};
    batch_fit(&maker->subject->roles, &batch);
    int64_t *padding = NEW_ARRAY(maker->arena, int64_t, (size_t)batch.batch);
    for (int64_t row = 0; row < batch.batch; row++)
        padding[row] = padding_of_row(plan.pattern, &batch, row);
    batch.padding = padding;
    return batch;
}

static double largest_value_of(const Maker *maker, Plan plan)
{
    Batch batch = batch_of(maker, plan);
    Roles fitted = subject_fit_sizes(maker->subject, &batch, maker->arena);
    return subject_largest_value(maker->subject, &fitted, maker->arena);
}

static Status add_trial(Maker *maker, Plan plan, Error *err)
{
    while (plan.rows > 1 && largest_value_of(maker, plan) > modest_value)
        plan.rows--;
    if (largest_value_of(maker, plan) > largest_value)
        return fail(err, UNSUPPORTED, "they would make a value of %.2g elements", largest_value_of(maker, plan));
    Batch batch = batch_of(maker, plan);
    Roles fitted = subject_fit_sizes(maker->subject, &batch, maker->arena);
    Trial trial = {plan.name};
    TRY(make_up_inputs(&fitted, &batch, maker->arena, &trial.feed, err));
    refine_feed(maker, plan.pattern, &trial.feed);
    TRY(run_feed(maker->session, &trial.feed, maker->arena, &trial.outputs, err));
    VECTOR_PUSH(maker->arena, *maker->trials, trial);
    return OK;
}

/* A set that the original refuses, such as one beyond its positions, proves nothing and is left out. */
static bool try_trial(Maker *maker, Plan plan)
{
    Batch batch = batch_of(maker, plan);
    return suits(&maker->subject->roles, plan) && batch.past + batch.length <= maker->report->options.max_positions &&
           add_trial(maker, plan, &(Error){0}) == OK;
}

/* Also settles the size of images and sounds: the smallest that says much and that the original takes. */
static Status add_first_trial(Maker *maker, Plan plan, Error *err)
{
    static const int64_t patches[] = {6, 8, 0, 4, 2}, samples[] = {16, 256};
    const Roles *roles = &maker->subject->roles;
    bool has_image = false;
    for (size_t i = 0; i < roles->count; i++)
        has_image |= roles->inputs[i].patch > 0;
    for (size_t i = 0; has_image && i < COUNT_OF(patches); i++) {
        maker->patches = patches[i];
        if (largest_value_of(maker, (Plan){"", 1, plan.length}) <= modest_value && try_trial(maker, plan))
            return OK;
    }
    Status status = add_trial(maker, plan, err);
    for (size_t i = 0; status != OK && !has_image && !roles_first(roles, ROLE_TOKENS) && i < COUNT_OF(samples); i++) {
        maker->samples_per_token = samples[i];
        if (largest_value_of(maker, plan) <= modest_value && try_trial(maker, plan))
            return OK;
        maker->samples_per_token = 1;
    }
    return status;
}

static bool has_free_length(const Roles *roles)
{
    for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++)
        if (input->role == ROLE_TOKENS || (input->role == ROLE_DATA && input->token_axis >= 0))
            return roles->length < 0;
    return false;
}

static void add_long_sequence(Maker *maker)
{
    const Report *report = maker->report;
    int64_t heads = 1;
    for (size_t i = 0; i < report->blocks.count; i++)
        heads = report->blocks.items[i]->heads > heads ? report->blocks.items[i]->heads : heads;
    for (int64_t length = LONG_SEQUENCE; length >= SHORTEST_LONG_SEQUENCE; length /= 2) {
        Plan plan = {"a long sequence", 1, length};
        double largest = fmax(largest_value_of(maker, plan), (double)heads * (double)(length * length));
        bool is_cheap = largest <= modest_value && report->work_per_token * (double)length <= most_multiply_adds;
        if ((is_cheap || length <= ALWAYS_AFFORDABLE) && try_trial(maker, plan))
            return;
    }
}

static void add_beyond_window(Maker *maker)
{
    const Report *report = maker->report;
    int64_t window = 0;
    for (size_t i = 0; i < report->blocks.count; i++)
        window = report->blocks.items[i]->window > window ? report->blocks.items[i]->window : window;
    if (window == 0 || window > report->options.max_positions - BEYOND_WINDOW - CONTINUATION)
        return;
    if (window <= (maker->subject->roles.past < 0 ? LONGEST_PROMPT_WITH_CACHE : LONGEST_PROMPT))
        try_trial(maker, (Plan){"a prompt longer than the window", 1, window + BEYOND_WINDOW});
    if (window <= LONGEST_PAST)
        try_trial(maker, (Plan){"a past longer than the window", 1, CONTINUATION, window + BEYOND_WINDOW});
}

Status make_up_trials(const Subject *subject, const Report *report, Session *session, Arena *arena, Trials *trials,
                      Error *err)
{
    static const Plan plans[] = {
        {"a right-padded batch", PADDED_ROWS, LENGTH, 0, PADDED_RIGHT},
        {"a left-padded batch", PADDED_ROWS, LENGTH, 0, PADDED_LEFT},
        {"a batch with gaps in its mask", ROWS, LENGTH, 0, GAPS},
        {"a batch with an empty row", ROWS, LENGTH, 0, SOME_EMPTY},
        {"an empty row alone", 1, LENGTH, 0, ALL_EMPTY},
        {"a batch with special values", ROWS, LENGTH, 0, MARKED},
        {"one token after a past", ROWS, 1, PAST},
        {"one token after a left-padded past", ROWS, 1, PAST, PADDED_LEFT},
        {"several tokens after a past", 1, CONTINUATION, PAST},
    };
    Maker maker = {subject, report, session, arena, trials, .samples_per_token = 1};
    const Roles *roles = &subject->roles;
    size_t before = trials->count;
    /* Images and sound have no padding to vary, and one row of them is much work. */
    bool has_text = roles_first(roles, ROLE_TOKENS) || roles_first(roles, ROLE_MASK);
    if (add_first_trial(&maker, (Plan){"a batch without padding", has_text ? ROWS : 2, LENGTH}, err) == OK)
        maker.prompt_outputs = trials->items[before].outputs;
    for (size_t i = 0; i < COUNT_OF(plans); i++)
        try_trial(&maker, plans[i]);
    if (trials->count == before)
        return add_context(err, "cannot verify without --inputs, since the original does not run on made-up ones");
    if (has_free_length(roles) && maker.samples_per_token == 1) {
        add_long_sequence(&maker);
        add_beyond_window(&maker);
    }
    return OK;
}

Status read_trial(const Subject *subject, const char *folder, Session *session, Arena *arena, Trials *trials,
                  Error *err)
{
    TensorFolder tensors = {0};
    TRY(tensor_folder_read(arena, folder, subject->graph, &tensors, err));
    Trial trial = {"the given inputs", .is_given = true};
    for (size_t i = 0; i < tensors.files.count; i++)
        VECTOR_PUSH(arena, trial.feed, (NamedTensor){tensors.files.items[i].name, *tensors.files.items[i].tensor});
    if (run_feed(session, &trial.feed, arena, &trial.outputs, err) != OK)
        return add_context(err, "cannot verify, since the original does not run on the given inputs");
    VECTOR_PUSH(arena, *trials, trial);
    return OK;
}
