#include "api/verify/unspecified.h"

#include "api/verify/placement.h"
#include "api/verify/run.h"
#include "runtime/inputs/random.h"

#include <math.h>

/* How much more the padded tokens must move than the real ones beside them. */
static const double least_contrast = 3;
/* The mean movement from which a row counts as moved, and the most that a change of quantised ranges explains. */
static const double least_movement = 1e-5, most_quantized_movement = 0.1;

/* One mask in one trial. */
typedef struct {
    const Witness *witness;
    const Trial *trial;
    bool *follows_mask; /* for each output */
    Padding padding;
    Arena *scratch;
    const Tensor *moved_outputs;
    bool has_run;
} Inquiry;

static double other_content(const InputRole *input, double content, Random *random)
{
    if (dtype_is_float(input->port->dtype))
        return (isfinite(content) ? -content : 0) + random_fraction(random) - 0.5;
    if (input->table_rows < 2)
        return content > 0 ? content - 1 : 1;
    return fmod(fabs(content) + 1 + (double)random_below(random, input->table_rows - 1), (double)input->table_rows);
}

static void replace_padding(const Inquiry *inquiry, const InputRole *input, Tensor *tensor)
{
    Placements placements = find_placements(&inquiry->padding, input->port->value, tensor, inquiry->scratch);
    const Placement *placement = placements.items;
    for (size_t i = placements.count; i-- > 0;)
        if (placements.items[i].is_proved || placements.items[i].token_axis == input->token_axis)
            placement = &placements.items[i];
    if (!placement)
        return;
    Random random = random_open(0, (uint64_t)(input - inquiry->witness->subject->roles.inputs));
    tensor->data = arena_copy(inquiry->scratch, tensor->data, tensor_bytes(tensor));
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++)
        if (is_at_padding(&inquiry->padding, placement, i))
            store_double(tensor->dtype, tensor->data, i, other_content(input, tensor_double(tensor, i), &random));
}

static bool holds_contents(const InputRole *input)
{
    if (input->role == ROLE_MASK || input->role == ROLE_DEFAULTED)
        return false;
    return input->role == ROLE_TOKENS || input->table_rows > 1 || dtype_is_float(input->port->dtype);
}

/* An output with other contents in the padding. It is as it was if the original refuses them. */
static const Tensor *moved_output(Inquiry *inquiry, size_t index)
{
    const Trial *trial = inquiry->trial;
    if (!inquiry->has_run) {
        const Roles *roles = &inquiry->witness->subject->roles;
        Feed feed = trial->feed;
        feed.items = arena_copy(inquiry->scratch, feed.items, feed.count * sizeof *feed.items);
        for (const InputRole *input = roles->inputs; input < roles->inputs + roles->count; input++)
            if (holds_contents(input) && feed_find(&feed, input))
                replace_padding(inquiry, input, feed_find(&feed, input));
        if (run_feed(inquiry->witness->session, &feed, inquiry->scratch, &inquiry->moved_outputs, &(Error){0}) != OK)
            inquiry->moved_outputs = trial->outputs;
        inquiry->has_run = true;
    }
    const Tensor *moved = &inquiry->moved_outputs[index];
    return tensor_same_shape(moved, &trial->outputs[index]) ? moved : &trial->outputs[index];
}

/* From 0 to 1, whatever the element's size. */
static double movement(const Tensor *before, const Tensor *after, int64_t index)
{
    double a = load_double(before->dtype, before->data, index), b = load_double(after->dtype, after->data, index);
    if (a == b || (isnan(a) && isnan(b)))
        return 0;
    return fmin(fabs(a - b) / (fabs(a) + fabs(b)), 1);
}

typedef struct {
    double sum, count;
} Mean;

static double mean_of(Mean mean)
{
    return mean.count > 0 ? mean.sum / mean.count : 0;
}

typedef struct {
    Mean padded, real;
} Contrast;

/* Only a row with both kinds of token tells one axis from another. */
static Contrast contrast_of(Inquiry *inquiry, size_t output, const Placement *placement)
{
    const Padding *padding = &inquiry->padding;
    const Tensor *before = &inquiry->trial->outputs[output], *after = moved_output(inquiry, output);
    bool *is_mixed = NEW_ARRAY(inquiry->scratch, bool, (size_t)padding->rows);
    for (int64_t row = 0; row < padding->rows; row++)
        is_mixed[row] = count_padding_in_row(padding, row) % padding->slots != 0;
    Contrast contrast = {0};
    for (int64_t i = 0, count = tensor_count(before); i < count; i++) {
        if (!is_mixed[i / placement->row_stride % padding->rows])
            continue;
        Mean *mean = is_at_padding(padding, placement, i) ? &contrast.padded : &contrast.real;
        *mean = (Mean){mean->sum + movement(before, after, i), mean->count + 1};
    }
    return contrast;
}

static const Placement *likeliest(Inquiry *inquiry, size_t output, const Placements *choices)
{
    const Placement *best = choices->items;
    double best_lead = -INFINITY;
    for (size_t i = 0; choices->count > 1 && i < choices->count; i++) {
        Contrast contrast = contrast_of(inquiry, output, &choices->items[i]);
        double lead = mean_of(contrast.padded) - mean_of(contrast.real);
        if (lead > best_lead) {
            best = &choices->items[i];
            best_lead = lead;
        }
    }
    return best;
}

/* For sizes that may agree by chance. */
static bool is_borne_out(Inquiry *inquiry, size_t output, const Placement *placement)
{
    const Witness *witness = inquiry->witness;
    bool is_by_token = witness->outputs[output].scope == SCOPE_BY_TOKEN;
    if (witness->subject->masks.count == 1 && (is_by_token || placement->is_free))
        return true;
    Contrast contrast = contrast_of(inquiry, output, placement);
    if (contrast.padded.count > 0)
        inquiry->follows_mask[output] = mean_of(contrast.padded) > least_contrast * mean_of(contrast.real);
    return inquiry->follows_mask[output];
}

static void mark(const Inquiry *inquiry, const Placement *placement, int64_t count, bool *flags)
{
    for (int64_t i = 0; i < count; i++)
        flags[i] |= is_at_padding(&inquiry->padding, placement, i);
}

static void mark_padded_tokens(Inquiry *inquiry, size_t output, bool *flags)
{
    const Tensor *tensor = &inquiry->trial->outputs[output];
    Placements all =
        find_placements(&inquiry->padding, inquiry->witness->outputs[output].value, tensor, inquiry->scratch);
    bool any_is_proved = false;
    /* Scores of pairs have two axes of tokens. */
    for (int axis = 0; axis < tensor->rank; axis++) {
        Placements proved = {0};
        for (size_t i = 0; i < all.count; i++)
            if (all.items[i].is_proved && all.items[i].token_axis == axis)
                VECTOR_PUSH(inquiry->scratch, proved, all.items[i]);
        if (proved.count)
            mark(inquiry, likeliest(inquiry, output, &proved), tensor_count(tensor), flags);
        any_is_proved |= proved.count > 0;
    }
    const Placement *guess = any_is_proved ? NULL : likeliest(inquiry, output, &all);
    if (guess && is_borne_out(inquiry, output, guess))
        mark(inquiry, guess, tensor_count(tensor), flags);
}

/* Padding shares the ranges of a dynamic quantiser with all rows. A row without any shows what that does. */
static double movement_by_ranges(const Padding *padding, const Mean *rows)
{
    for (int64_t row = 0; row < padding->rows; row++)
        if (count_padding_in_row(padding, row) == 0)
            return fmin(least_contrast * mean_of(rows[row]), most_quantized_movement);
    return most_quantized_movement;
}

static void mark_rows_from_padding(Inquiry *inquiry, size_t output, bool *flags)
{
    const Padding *padding = &inquiry->padding;
    const Tensor *before = &inquiry->trial->outputs[output], *after = moved_output(inquiry, output);
    int64_t count = tensor_count(before);
    int64_t stride = find_row_stride(padding, inquiry->witness->outputs[output].value, before);
    stride = stride ? stride : (count + padding->rows - 1) / padding->rows;
    Mean *rows = NEW_ARRAY(inquiry->scratch, Mean, (size_t)padding->rows);
    for (int64_t i = 0; i < count; i++) {
        Mean *row = &rows[i / stride % padding->rows];
        *row = (Mean){row->sum + movement(before, after, i), row->count + 1};
    }
    double least = fmax(inquiry->witness->is_quantized ? movement_by_ranges(padding, rows) : 0, least_movement);
    bool *is_open = NEW_ARRAY(inquiry->scratch, bool, (size_t)padding->rows);
    OutputScope scope = inquiry->witness->outputs[output].scope;
    for (int64_t row = 0; row < padding->rows; row++) {
        int64_t padded = count_padding_in_row(padding, row), slot = scope == SCOPE_FIRST ? 0 : padding->slots - 1;
        /* A known slot is surer: a model that multiplies its embeddings by the mask ignores what padding holds. */
        if (scope != SCOPE_PICKED && inquiry->witness->subject->masks.count == 1)
            is_open[row] = padding->is_padding[row * padding->slots + slot];
        else
            is_open[row] = padded > 0 && mean_of(rows[row]) > (padded == padding->slots ? least_movement : least);
    }
    for (int64_t i = 0; i < count; i++)
        flags[i] |= is_open[i / stride % padding->rows];
}

bool **find_unspecified(const Witness *witness, const Trial *trial, Arena *arena)
{
    const Subject *subject = witness->subject;
    bool **flags = NEW_ARRAY(arena, bool *, witness->output_count);
    Arena *scratch = arena_create_child(arena);
    for (size_t mask = 0; mask < subject->masks.count; mask++) {
        Inquiry inquiry = {witness, trial, witness->follows_mask + mask * witness->output_count, .scratch = scratch};
        if (!find_padding(subject, subject->masks.items[mask], &trial->feed, scratch, &inquiry.padding))
            continue;
        for (size_t i = 0; i < witness->output_count; i++) {
            OutputScope scope = witness->outputs[i].scope;
            if (scope == SCOPE_WHOLE || !dtype_is_number(trial->outputs[i].dtype))
                continue;
            if (!flags[i])
                flags[i] = NEW_ARRAY(arena, bool, (size_t)tensor_count(&trial->outputs[i]));
            (scope_is_picked(scope) ? mark_rows_from_padding : mark_padded_tokens)(&inquiry, i, flags[i]);
        }
    }
    arena_destroy(scratch);
    return flags;
}

static bool pads_at_the_end(const Padding *padding)
{
    for (int64_t i = 0; i < padding->rows * padding->slots; i++)
        if (i % padding->slots == 0 ? padding->is_padding[i] : padding->is_padding[i - 1] && !padding->is_padding[i])
            return false;
    return true;
}

static bool positions_are_slots(const Roles *roles, const Feed *feed, const Padding *padding)
{
    const InputRole *cache = roles_first(roles, ROLE_CACHE);
    const Tensor *positions = feed_find(feed, roles_first(roles, ROLE_POSITIONS)), *past = feed_find(feed, cache);
    if (!positions || positions->rank == 0)
        return true;
    int64_t length = positions->dims[positions->rank - 1], first = past ? past->dims[cache->token_axis] : 0;
    Placement placement = {length, 1, length, first};
    for (int64_t i = 0, count = tensor_count(positions); i < count; i++)
        if (tensor_integer(positions, i) != first + i % length && !(padding && is_at_padding(padding, &placement, i)))
            return false;
    return true;
}

bool is_right_padded(const Subject *subject, const Feed *feed, Arena *arena)
{
    Padding padding, first = {0};
    for (size_t i = 0; i < subject->masks.count; i++) {
        if (!find_padding(subject, subject->masks.items[i], feed, arena, &padding))
            continue;
        if (!pads_at_the_end(&padding))
            return false;
        first = first.rows ? first : padding;
    }
    return positions_are_slots(&subject->roles, feed, first.rows ? &first : NULL);
}
