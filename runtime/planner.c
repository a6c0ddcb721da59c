#include "runtime/planner.h"

#include "ops/attention/attention.h"
#include "runtime/cache.h"
#include "runtime/given_outputs.h"
#include "runtime/load.h"
#include "runtime/packed_run.h"
#include "runtime/placement.h"

/* In elements, of a tensor that the device will read. */
enum { LARGEST_COPY_ON_HOST = 1 << 14 };

/* One step in flight. */
typedef struct {
    Planner *planner;
    Step *step;
    const Node *node;
    View **in; /* the values' own, but for those that are narrowed for this step */
    View *out;
    bool sized_by_data;
    bool is_partial; /* `out` lacks its repeats */
    const Sequences *sequences;
} Work;

static const View *const *inputs_of(const Work *work)
{
    return (const View *const *)work->in;
}

static Status infer_outputs(Work *work)
{
    Planner *planner = work->planner;
    const Node *node = work->node;
    Type *types = NEW_ARRAY(planner->scratch, Type, node->input_count + node->output_count);
    const Type **in = NEW_ARRAY(planner->scratch, const Type *, node->input_count);
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i])
            continue;
        work->in[i] = &planner->values[node->inputs[i]->id];
        in[i] = &types[i];
        if (has_input_bit(node->op->shape_inputs, i)) {
            TRY(planner_fetch(planner, work->in[i]));
            types[i] = view_constant_type(work->in[i], planner->scratch);
        } else {
            types[i] = view_type(work->in[i]);
        }
    }
    Type *out = types + node->input_count;
    work->sequences = sequences_of_step(planner, node, inputs_of(work));
    restore_padded_sizes(work->sequences, node, types);
    if (op_infer(node->op, &(Infer){node, work->step->opset, in, out, NULL, planner->scratch, planner->err}) != OK)
        return explain_guard(node, planner->err);

    for (int i = 0; i < node->output_count; i++) {
        int64_t dims[MAX_RANK];
        for (int axis = 0; axis < out[i].rank; axis++)
            dims[axis] = out[i].dims[axis].constant;
        work->out[i] = view_dense(out[i].dtype, out[i].rank, dims);
        work->sized_by_data |= node->outputs[i] && out[i].rank == RANK_UNKNOWN;
    }
    if (work->sequences)
        *work->out = view_dense(out->dtype, out->rank, (int64_t[]){1, work->in[0]->dims[1], work->out->dims[2]});
    return OK;
}

static Call make_call(const Work *work, bool on_device)
{
    Planner *planner = work->planner;
    const View **out = NEW_ARRAY(planner->scratch, const View *, work->node->output_count);
    for (int i = 0; i < work->node->output_count; i++)
        out[i] = work->node->outputs[i] ? &work->out[i] : NULL;
    return (Call){.backend = on_device ? planner->device.state : planner->host.state,
                  .node = work->node,
                  .opset = work->step->opset,
                  .in = inputs_of(work),
                  .out = out,
                  .prepared = on_device ? &work->step->device_prepared : &work->step->host_prepared,
                  .lasting = planner->memory.lasting,
                  .scratch = planner->scratch,
                  .err = planner->err,
                  .sequences = work->sequences};
}

static bool takes(const Kernel *kernel, const Call *call)
{
    return kernel && (!kernel->accepts || kernel->accepts(call));
}

/* A copy replaces a computed value, for later readers too. An initializer is dense already. */
static Status prepare_inputs(const Work *work, const Kernel *kernel, uint32_t on_host, bool on_device)
{
    for (int i = 0; i < work->node->input_count; i++) {
        View *input = work->in[i];
        if (!input)
            continue;
        bool for_device = on_device && !has_input_bit(on_host, i);
        if (!has_input_bit(kernel->strided_inputs, i))
            TRY(planner_make_dense(work->planner, input, for_device && view_count(input) > LARGEST_COPY_ON_HOST));
        else if (has_input_bit(kernel->row_inputs, i))
            TRY(planner_make_rows_dense(work->planner, input, for_device));
        if (has_input_bit(on_host, i))
            TRY(memory_to_host(&work->planner->memory, input->buffer, work->planner->err));
    }
    return OK;
}

static Status allocate_outputs(const Work *work, bool on_device)
{
    if (work->node->op->traits & OP_OVERWRITES && work->node->outputs[0])
        overwrite_in_place(work->planner, work->node, work->in[0], on_device, work->out);
    for (int i = 0; i < work->node->output_count; i++) {
        View *output = &work->out[i];
        if (work->node->outputs[i] && !output->buffer && output->rank != RANK_UNKNOWN)
            TRY(allocate_result(work->planner, work->is_partial ? NULL : work->node->outputs[i], NULL, on_device,
                                output));
    }
    return OK;
}

static bool has_elements(const Work *work)
{
    for (int i = 0; i < work->node->output_count; i++)
        if (work->node->outputs[i] && view_count(&work->out[i]) > 0)
            return true;
    return false;
}

static uint32_t host_inputs_of(const Work *work, const Kernel *kernel)
{
    uint32_t inputs = ALL_INPUTS;
    for (int i = 0; kernel->unloaded_constants && i < work->node->input_count; i++)
        if (work->in[i] && work->in[i]->buffer->kind == BUFFER_CONSTANT && has_input_bit(kernel->unloaded_constants, i))
            inputs &= ~INPUT_BIT(i);
    return inputs;
}

static Status run_kernel(const Work *work, const Kernel *kernel, const Call *call, bool on_device)
{
    TRY(prepare_inputs(work, kernel, on_device ? kernel->host_inputs : host_inputs_of(work, kernel), on_device));
    if (kernel->appends_to_cache)
        TRY(prepare_presents(work->planner, work->node, inputs_of(work), work->out, on_device));
    TRY(allocate_outputs(work, on_device));
    if (!has_elements(work))
        return OK;
    return call->sequences && !on_device ? attend_to_each_sequence(kernel, call) : kernel->run(call);
}

static Status adopt_tensor(Planner *planner, const Tensor *tensor, View *view)
{
    *view = view_dense(tensor->dtype, tensor->rank, tensor->dims);
    TRY(memory_allocate(&planner->memory, view, false, planner->err));
    View source = *view;
    source.buffer = &(Buffer){.host = tensor->data};
    view_copy(&source, view);
    return OK;
}

static Status run_reference(const Work *work)
{
    Planner *planner = work->planner;
    const Node *node = work->node;
    if (prepare_inputs(work, &(Kernel){0}, ALL_INPUTS, false) != OK || allocate_outputs(work, false) != OK)
        return blame_node(node, planner->err);
    Tensor *tensors = NEW_ARRAY(planner->scratch, Tensor, node->input_count + node->output_count);
    const Tensor **in = NEW_ARRAY(planner->scratch, const Tensor *, node->input_count);
    for (int i = 0; i < node->input_count; i++) {
        if (work->in[i]) {
            tensors[i] = view_tensor(work->in[i]);
            in[i] = &tensors[i];
        }
    }
    Tensor *out = tensors + node->input_count;
    for (int i = 0; i < node->output_count; i++)
        out[i] = view_tensor(&work->out[i]);
    TRY(op_evaluate(node->op, &(Eval){node, work->step->opset, in, out, planner->scratch, planner->err}));
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i] && !work->out[i].buffer)
            TRY(adopt_tensor(planner, &out[i], &work->out[i]));
    return OK;
}

static Status run_on_host(const Work *work)
{
    Planner *planner = work->planner;
    const Node *node = work->node;
    const Kernel *kernel = work->step->host_kernel;
    Call call = make_call(work, false);
    if (work->sized_by_data || !takes(kernel, &call))
        kernel = NULL;
    warn_of_host_work(planner, work->step, inputs_of(work), work->out, !kernel);
    profile_planning(planner->profile);
    if (!kernel)
        TRY(run_reference(work));
    else if (run_kernel(work, kernel, &call, false) != OK)
        return blame_node(node, planner->err);

    if (planner->notes.options.kernel_info && node_is_attention(node))
        note_attention_kernel(&planner->notes, node, work->in[0]->dtype, ATTENTION_MATH);
    profile_host(planner->profile, node, kernel ? kernel->name : "reference");
    return OK;
}

static Status compute(const Work *work)
{
    bool is_on_device = work->sequences ? work->planner->device.state != NULL
                                        : belongs_on_device(work->planner, work->step, inputs_of(work), work->out);
    if (work->sized_by_data || !is_on_device)
        return run_on_host(work);
    Call call = make_call(work, true);
    if (!takes(work->step->device_kernel, &call))
        return run_on_host(work);
    Status status = run_kernel(work, work->step->device_kernel, &call, true);
    return status == OK ? OK : blame_node(work->node, call.err);
}

/* The axes of an elementwise step's output along which no input varies. */
static unsigned find_repeats(const Work *work)
{
    const View *output = work->out;
    unsigned repeats = 0;
    for (int axis = 0; axis < output->rank; axis++)
        repeats |= (unsigned)(output->dims[axis] > 1) << axis;
    for (int i = 0; i < work->node->input_count && repeats; i++) {
        const View *input = work->in[i];
        for (int axis = 0; input && axis < input->rank && input->rank <= output->rank; axis++)
            if (input->dims[axis] > 1 && input->strides[axis] != 0)
                repeats &= ~(1U << (output->rank - input->rank + axis));
    }
    return view_count(output) > 0 ? repeats : 0;
}

/* What is made of broadcasts is computed once, and stays a broadcast. */
static Status compute_without_repeats(Work *work, unsigned repeats)
{
    Planner *planner = work->planner;
    View whole = *work->out;
    work->is_partial = true;
    for (int i = 0; i < work->node->input_count; i++) {
        if (!work->in[i])
            continue;
        View part = view_retain(work->in[i]);
        for (int axis = 0; axis < part.rank; axis++)
            part.dims[axis] =
                part.dims[axis] > 1 && repeats >> (whole.rank - part.rank + axis) & 1 ? 1 : part.dims[axis];
        work->in[i] = arena_copy(planner->scratch, &part, sizeof part);
    }
    for (int axis = 0; axis < whole.rank; axis++)
        work->out->dims[axis] = repeats >> axis & 1 ? 1 : whole.dims[axis];
    *work->out = view_dense(whole.dtype, whole.rank, work->out->dims);
    TRY(compute(work));
    for (int i = 0; i < work->node->input_count; i++)
        if (work->in[i])
            memory_release(&planner->memory, work->in[i]);
    *work->out = view_expanded(work->out, whole.rank, whole.dims);
    return OK;
}

static Status run_step(Planner *planner, Step *step)
{
    const Node *node = step->node;
    Queue *queue = planner->memory.queue;
    if (queue) {
        TRY(queue_make_room(queue, planner->err));
        queue->node = node;
    }
    Work work = {planner, step, node, NEW_ARRAY(planner->scratch, View *, node->input_count),
                 NEW_ARRAY(planner->scratch, View, node->output_count)};
    TRY(infer_outputs(&work));
    if (node->op->traits & OP_CONTROL_FLOW)
        return run_control_flow(planner, step);

    bool done = false;
    if (step->shortcut && !work.sized_by_data && step->shortcut(planner, step, inputs_of(&work), work.out, &done) != OK)
        return blame_node(node, planner->err);
    if (done)
        return OK;
    unsigned repeats = (node->op->traits & OP_ELEMENTWISE) && node->outputs[0] && dtype_size(work.out->dtype)
                           ? find_repeats(&work)
                           : 0;
    TRY(repeats ? compute_without_repeats(&work, repeats) : compute(&work));
    for (int i = 0; i < node->output_count; i++)
        planner_set(planner, node->outputs[i], work.out[i]);
    return OK;
}

Status planner_take_step(Planner *planner, Step *step)
{
    bool is_once = cache_runs_once(planner->cache, step->node);
    if (is_once && planner->cache->has_run) {
        cache_recall(planner->cache, step->node);
        return OK;
    }
    TRY(run_step(planner, step));
    return is_once ? cache_keep(planner->cache, step->node) : OK;
}

void planner_leave_step(Planner *planner, const Step *step)
{
    arena_reset(planner->scratch);
    memory_end_step(&planner->memory);
    for (size_t use = 0; use < step->last_uses.count; use++)
        memory_release(&planner->memory, &planner->values[step->last_uses.items[use]->id]);
}

Status planner_run(Planner *planner, Program *program)
{
    for (size_t i = 0; i < program->steps.count; i++) {
        TRY(planner_take_step(planner, &program->steps.items[i]));
        planner_leave_step(planner, &program->steps.items[i]);
    }
    return OK;
}
