#include "runtime/inputs/mask_sense.h"

#include "ops/attention/attention.h"
#include "runtime/inputs/clues.h"
#include "runtime/load.h"

enum { MOST_STEPS = 24, MOST_USES = 4096, STEPS_TO_SOFTMAX = 4, STEPS_TO_LENGTHS = 8, STEPS_TO_GUARD = 4 };

static bool is_penalty(const Value *value)
{
    double number;
    return stored_scalar(value, &number) && number <= -LEAST_PENALTY;
}

static bool is_number(const Value *value, double wanted)
{
    double number;
    return stored_scalar(value, &number) && number == wanted;
}

static bool leads_to_softmax(const Node *node, int steps)
{
    const Value *result = node_output(node, 0);
    const Node *reader = result ? value_only_reader(result) : NULL;
    return reader && (node_is(reader, "Softmax") || (steps > 0 && leads_to_softmax(reader, steps - 1)));
}

static bool counts_keys(const Value *count, int steps)
{
    for (const Use *use = count && steps ? count->uses : NULL; use; use = use->next) {
        bool passes = use_keeps_values(use) || (use->index == 0 && IS_ONE_OF(use->node, "Add", "Sub"));
        if (node_purpose(use->node, use->index) == FOR_LENGTHS ||
            (passes && counts_keys(node_output(use->node, 0), steps - 1)))
            return true;
    }
    return false;
}

/* What this use says of the value that it reads. */
static MaskSense sense_of_use(const Use *use)
{
    const Node *node = use->node;
    Purpose purpose = node_is_attention(node) ? node_purpose(node, use->index) : FOR_DATA;
    DType dtype = node_input(node, use->index)->type.dtype;
    if (purpose == FOR_LENGTHS || (purpose == FOR_BIAS && dtype == DTYPE_BOOL) ||
        (node_is(node, "ReduceSum") && counts_keys(node_output(node, 0), STEPS_TO_LENGTHS)))
        return SENSE_ZERO_HIDES;
    if (purpose == FOR_BIAS && dtype_is_float(dtype))
        return SENSE_ADDED;
    if (node_is(node, "Where") && use->index == 0 && is_penalty(node_input(node, 1)))
        return SENSE_ONE_HIDES;
    if (node_is(node, "Where") && use->index == 0 && is_penalty(node_input(node, 2)))
        return SENSE_ZERO_HIDES;
    if (node_is(node, "Mul") && is_penalty(node_input(node, !use->index)))
        return SENSE_ONE_HIDES;
    return node_is(node, "Add") && leads_to_softmax(node, STEPS_TO_SOFTMAX) ? SENSE_ADDED : SENSE_UNKNOWN;
}

static const Value *first_source(const Value *value)
{
    while (value->producer && node_input(value->producer, 0))
        value = value->producer->inputs[0];
    return value;
}

/* A guard on another input spares the padding, which may be all that a fused model still reads a mask for. */
static bool selects_for_guard(const Use *use)
{
    const Node *node = use->node;
    if (!node_is(node, "And") || node->input_count != 2 || !node->inputs[!use->index] ||
        first_source(node->inputs[0]) == first_source(node->inputs[1]))
        return false;
    for (int step = 0; node && step < STEPS_TO_GUARD; step++)
        node = node_output(node, 0) ? value_only_reader(node->outputs[0]) : NULL;
    return node && node_has_guard_rule(node);
}

static bool negates(const Use *use)
{
    const Node *node = use->node;
    return node_is(node, "Not") || (node_is(node, "Sub") && use->index == 1 && is_number(node->inputs[0], 1)) ||
           (node_is(node, "Equal") && is_number(node_input(node, !use->index), 0));
}

static bool keeps_sense(const Use *use)
{
    const Node *node = use->node;
    if (use->index == 0 && node_entry(node) && node_entry(node)->moved_inputs == INPUT(0))
        return true;
    return use_keeps_values(use) ? !node_is(node, "Where")
                                 : IS_ONE_OF(node, "And", "Or") ||
                                       (node_is(node, "Equal") && is_number(node_input(node, !use->index), 1));
}

static MaskSense opposite(MaskSense sense)
{
    return sense == SENSE_ONE_HIDES ? SENSE_ZERO_HIDES : sense == SENSE_ZERO_HIDES ? SENSE_ONE_HIDES : SENSE_UNKNOWN;
}

static MaskSense search(const Value *value, int steps, int *uses_left)
{
    MaskSense sense = SENSE_UNKNOWN;
    for (const Use *use = value && steps ? value->uses : NULL; use && !sense && --*uses_left > 0; use = use->next) {
        if (selects_for_guard(use))
            sense = SENSE_ZERO_HIDES;
        else if (negates(use))
            sense = opposite(search(node_output(use->node, 0), steps - 1, uses_left));
        else if (keeps_sense(use))
            sense = search(node_output(use->node, 0), steps - 1, uses_left);
        else
            sense = sense_of_use(use);
    }
    return sense;
}

MaskSense find_mask_sense(const Value *mask)
{
    return search(mask, MOST_STEPS, &(int){MOST_USES});
}
