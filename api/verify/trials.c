#include "api/verify/trials.h"

#include "ops/eval.h"
#include "proto/tensor_file.h"

/* Unlike each other and unlike common head counts, so that axes which were mixed up show. */
enum { ROWS = 3, LENGTH = 13, PAST = 7, CONTINUATION = 5, BEYOND_WINDOW = 9 };
/* An unfused prompt takes memory that is quadratic in its length. */
enum { LONGEST_PROMPT = 1 << 13, LONGEST_PROMPT_WITH_CACHE = 1 << 10, LONGEST_PAST = 1 << 17 };

typedef enum { PADDED_NOWHERE, PADDED_RIGHT, PADDED_LEFT } Padding;

typedef struct {
    const char *name;
    int64_t rows, length, past;
    Padding padding;
} Plan;

static Status add_trial(const Roles *roles, Plan plan, Arena *arena, Trials *trials, Error *err)
{
    Batch batch = {plan.rows, plan.length, plan.past, .pads_left = plan.padding == PADDED_LEFT, .seed = trials->count};
    batch_fit(roles, &batch);
    /* A model that fixes its past, or has none, gets the prompts alone. */
    if ((plan.past > 0 && roles->past >= 0) || (plan.padding && !roles_first(roles, ROLE_MASK)))
        return OK;
    int64_t *padding = NEW_ARRAY(arena, int64_t, (size_t)batch.batch);
    int64_t spare = (batch.pads_left ? batch.past : 0) + batch.length - 1;
    for (int64_t row = 0; plan.padding && row < batch.batch; row++)
        padding[row] = batch.batch == 1 ? spare / 2 : spare * row / batch.batch;
    batch.padding = padding;
    Trial trial = {plan.name, .batch = batch};
    TRY(make_up_inputs(roles, &batch, arena, &trial.feed, err));
    VECTOR_PUSH(arena, *trials, trial);
    return OK;
}

Status make_up_trials(const Roles *roles, const Report *report, Arena *arena, Trials *trials, Error *err)
{
    static const Plan plans[] = {
        {"a batch without padding", ROWS, LENGTH},
        {"a right-padded batch", ROWS, LENGTH, 0, PADDED_RIGHT},
        {"a left-padded batch", ROWS, LENGTH, 0, PADDED_LEFT},
        {"one token after a past", ROWS, 1, PAST},
        {"one token after a left-padded past", ROWS, 1, PAST, PADDED_LEFT},
        {"several tokens after a past", 1, CONTINUATION, PAST},
    };
    /* Images and sound have no padding to vary, and one row of them is much work. */
    bool has_text = roles_first(roles, ROLE_TOKENS) || roles_first(roles, ROLE_MASK);
    for (size_t i = 0; i < COUNT_OF(plans); i++) {
        Plan plan = plans[i];
        plan.rows = has_text || plan.rows == 1 ? plan.rows : 2;
        TRY(add_trial(roles, plan, arena, trials, err));
    }
    int64_t window = 0;
    for (size_t i = 0; i < report->blocks.count; i++)
        window = report->blocks.items[i]->window > window ? report->blocks.items[i]->window : window;
    if (window == 0 || roles->length >= 0 || window > report->options.max_positions - BEYOND_WINDOW - CONTINUATION)
        return OK;
    if (window <= (roles->past < 0 ? LONGEST_PROMPT_WITH_CACHE : LONGEST_PROMPT))
        TRY(add_trial(roles, (Plan){"a prompt longer than the window", 1, window + BEYOND_WINDOW}, arena, trials, err));
    if (window <= LONGEST_PAST)
        TRY(add_trial(roles, (Plan){"a past longer than the window", 1, CONTINUATION, window + BEYOND_WINDOW}, arena,
                      trials, err));
    return OK;
}

static void copy_past(const Tensor *present, int axis, const Batch *batch, Tensor *past)
{
    Lanes from = lanes_of(present, axis, axis + 1), to = lanes_of(past, axis, axis + 1);
    if (from.inner != to.inner || from.outer < to.outer || tensor_count(present) == 0)
        return;
    for (int64_t outer = 0; outer < to.outer; outer++) {
        int64_t padding = batch->pads_left ? batch->padding[outer * batch->batch / to.outer] : 0;
        for (int64_t slot = padding; slot < to.length; slot++)
            convert_elements(present->dtype,
                             element_at(present, (outer * from.length + (slot - padding) % from.length) * from.inner),
                             past->dtype, element_at(past, (outer * to.length + slot) * to.inner), to.inner);
    }
}

void give_real_past(const Roles *roles, const Tensor *prompt_outputs, Trial *trial)
{
    for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++) {
        Tensor *past = input->role == ROLE_CACHE ? feed_find(&trial->feed, input) : NULL;
        const Tensor *present = past ? &prompt_outputs[input->present] : NULL;
        if (past && present->rank == past->rank && dtype_is_float(present->dtype))
            copy_past(present, input->token_axis, &trial->batch, past);
    }
}

Status read_trial(const char *folder, const Graph *graph, Arena *arena, Trials *trials, Error *err)
{
    TensorFolder tensors = {0};
    TRY(tensor_folder_read(arena, folder, graph, &tensors, err));
    Trial trial = {"the given inputs"};
    for (size_t i = 0; i < tensors.files.count; i++)
        VECTOR_PUSH(arena, trial.feed, (NamedTensor){tensors.files.items[i].name, *tensors.files.items[i].tensor});
    VECTOR_PUSH(arena, *trials, trial);
    return OK;
}
