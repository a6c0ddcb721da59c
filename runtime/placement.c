#include "runtime/placement.h"

/*
 * In elements. The host keeps small work, and work that is no larger than its inputs, so that a mask reaches attention
 * where the planner can read it. Work that the planner must read moves only if it is worth the wait.
 */
enum { SMALL_WORK = 1 << 14, LARGEST_HOST_WORK = 1 << 18, LARGEST_PLANNING_WORK = 1 << 20 };
enum { LARGEST_QUIET_REFERENCE = 1 << 22 };

static const View *data_input(const Step *step, const View *const *in, int index)
{
    return has_input_bit(step->node->op->shape_inputs, index) ? NULL : in[index];
}

/* The elements of the largest tensor. */
static int64_t work_size(const Step *step, const View *const *in, const View *out)
{
    const Node *node = step->node;
    int64_t size = out->rank == RANK_UNKNOWN ? 0 : view_count(out);
    for (int i = 0; i < node->input_count; i++) {
        /* A mover or a lookup reads no more of a dense input than it writes. */
        bool picks = has_input_bit(node->op->moved_inputs, i) ||
                     (node_input_for(node, FOR_INDICES) && in[i] && in[i]->buffer->kind == BUFFER_CONSTANT);
        bool is_picked_from = in[i] && picks && view_is_dense(in[i]);
        if (in[i] && !is_picked_from && view_count(in[i]) > size)
            size = view_count(in[i]);
    }
    return size;
}

static bool is_large(const Step *step, const View *const *in, const View *out)
{
    int64_t size = work_size(step, in, out), stored = 0;
    if (step->feeds_planning)
        return size > LARGEST_PLANNING_WORK;
    for (int i = 0; i < step->node->input_count; i++)
        if (data_input(step, in, i) && dtype_size(in[i]->dtype))
            stored += (int64_t)(in[i]->buffer->bytes / dtype_size(in[i]->dtype));
    return size > SMALL_WORK && (size > stored || size > LARGEST_HOST_WORK);
}

static bool reads_device(const Step *step, const View *const *in)
{
    for (int i = 0; i < step->node->input_count; i++)
        if (data_input(step, in, i) && view_is_on_device(in[i]) && !(step->feeds_planning && in[i]->buffer->host))
            return true;
    return false;
}

bool moves_on_device(const Planner *planner, const Step *step, const View *const *in, const View *out)
{
    size_t size = dtype_size(out->dtype);
    return planner->device.state &&
           (reads_device(step, in) || (size > 0 && size <= sizeof(int64_t) && is_large(step, in, out)));
}

static bool is_float_data(const View *view)
{
    BufferKind kind = view->buffer->kind;
    return dtype_is_float(view->dtype) && (kind == BUFFER_CONSTANT || kind == BUFFER_BORROWED) &&
           view->buffer->bytes > dtype_size(view->dtype);
}

bool belongs_on_device(const Planner *planner, const Step *step, const View *const *in, const View *out)
{
    if (!planner->device.state)
        return false;
    for (int i = 0; i < step->node->input_count && !step->feeds_planning; i++)
        if (data_input(step, in, i) && is_float_data(in[i]))
            return true;
    return !step->node->op->eval || reads_device(step, in) || is_large(step, in, out);
}

static const View *input_to_fetch(const Step *step, const View *const *in)
{
    for (int i = 0; i < step->node->input_count; i++)
        if (in[i] && view_is_on_device(in[i]) && !in[i]->buffer->host)
            return in[i];
    return NULL;
}

void warn_of_host_work(Planner *planner, const Step *step, const View *const *in, const View *out, bool by_reference)
{
    const Node *node = step->node;
    const View *fetched = input_to_fetch(step, in), *typed = fetched                      ? fetched
                                                             : node->input_count && in[0] ? in[0]
                                                                                          : out;
    int64_t size = work_size(step, in, out);
    if (planner->device.state && (fetched || size > LARGEST_PLANNING_WORK))
        note_warning(&planner->notes, "the CUDA back end lacks %s%s on %s, so that runs on the CPU while the GPU waits",
                     step->device_kernel ? "this form of " : "", node->op_type, dtype_name(typed->dtype));
    /* The references of elementwise operators and of movers are as fast as memory. */
    else if (by_reference && size > LARGEST_QUIET_REFERENCE && !node_has_trait(node, OP_ELEMENTWISE) &&
             !node->op->moved_inputs)
        note_warning(&planner->notes, "%s%s on %s has no fast kernel, so its plain reference runs on one thread",
                     step->host_kernel ? "this form of " : "", node->op_type, dtype_name(typed->dtype));
}
