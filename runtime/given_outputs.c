#include "runtime/given_outputs.h"

#include "runtime/cache.h"
#include "runtime/real_tokens.h"

#include <string.h>

enum { HOST_ALIGNMENT = 16 };

static const Use *use_as_output(const Value *value)
{
    const Use *use = value->graph->owner ? NULL : value->uses;
    while (use && use->node != value->graph->sink)
        use = use->next;
    return use;
}

static bool overlap(const Tensor *a, const Tensor *b)
{
    return (uintptr_t)a->data < (uintptr_t)b->data + tensor_bytes(b) &&
           (uintptr_t)b->data < (uintptr_t)a->data + tensor_bytes(a);
}

static bool may_grow_in(const NamedTensor *input, const Value *past, const Tensor *output)
{
    const Tensor *given = &input->tensor;
    return past && !past->producer && strcmp(input->name, past->name) == 0 && only_reading_use(past) &&
           given->data == output->data && given->dtype == output->dtype && tensor_same_shape(given, output);
}

static Status use_given_output(Planner *planner, const Value *value, const Value *past, bool on_device, View *view)
{
    const Run *run = planner->run;
    const Use *use = value && run->find_output ? use_as_output(after_idle_unpacking(planner, value)) : NULL;
    if (!use || on_device != (planner->device.state != NULL) || view_bytes(view) == 0)
        return OK;
    Tensor output = view_tensor(view);
    TRY(run->find_output(run->context, (size_t)use->index, &output, planner->err));
    if (!output.data || (uintptr_t)output.data % (on_device ? DEVICE_ALIGNMENT : HOST_ALIGNMENT))
        return OK;
    for (size_t i = 0; i < run->input_count; i++)
        if (overlap(&run->inputs[i].tensor, &output) && !may_grow_in(&run->inputs[i], past, &output))
            return OK;
    view->buffer = memory_borrow(&planner->memory, output.data, view_bytes(view), on_device);
    view->buffer->kind = on_device ? BUFFER_DEVICE : BUFFER_HOST;
    return OK;
}

Status allocate_result(Planner *planner, const Value *value, const Value *past, bool on_device, View *view)
{
    view->buffer = NULL;
    TRY(use_given_output(planner, value, past, on_device, view));
    return view->buffer ? OK : memory_allocate(&planner->memory, view, on_device, planner->err);
}
