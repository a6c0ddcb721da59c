#ifndef RUNTIME_BACKEND_H
#define RUNTIME_BACKEND_H

/*
 * What the planner asks of a back end. For each node the planner infers the shapes, turns layout operators into
 * views, allocates the outputs and calls a kernel. A node that no kernel takes runs as the operator's reference.
 */

#include "ops/op.h"
#include "runtime/options.h"
#include "runtime/sequences.h"
#include "runtime/view.h"

typedef struct {
    void *backend; /* Backend.state */
    const Node *node;
    int64_t opset;
    /* As many as the node has, NULL for one left out. The operator's `infer` has accepted the inputs. */
    const View *const *in;
    const View *const *out; /* dense and not cleared; never all empty */
    void **prepared;        /* the node's own slot, NULL at first: for packed weights, parsed attributes and such */
    Arena *lasting;         /* as long as the session, for what `prepared` points to */
    Arena *scratch;         /* reset after the call */
    Error *err;             /* the planner adds the node's name */
    /* For attention on a device: its first three inputs and its first output hold these end to end. May be NULL. */
    const Sequences *sequences;
} Call;

/* NULL past the end. */
static inline const View *call_input(const Call *call, int index)
{
    return index < call->node->input_count ? call->in[index] : NULL;
}

static inline const View *call_output(const Call *call, int index)
{
    return index < call->node->output_count ? call->out[index] : NULL;
}

#define INPUT_BIT(index) (UINT32_C(1) << (index))

/* Inputs past the last bit share it. */
static inline bool has_input_bit(uint32_t bits, int index)
{
    enum { LAST_BIT = 31 };
    return bits & INPUT_BIT(index < LAST_BIT ? index : LAST_BIT);
}

typedef struct {
    const char *name;        /* in profiles */
    uint32_t strided_inputs; /* these may have any strides; the planner makes the others dense */
    uint32_t host_inputs;    /* of a device's kernel: these are brought to the host, even if that takes a wait */
    /*
     * For attention with outputs 1 and 2, [batch, head, slot, channel]. They then already hold the past, followed by
     * zeros or stale tokens, and the kernel writes only the new tokens. They may be the past's own memory, so their
     * strides (but for the channel's, which is 1) are not dense. The kernel must not read the past inputs' elements.
     */
    bool appends_to_cache;
    /* NULL to take everything. It sees types and shapes only: strides may yet change, and outputs have no buffer. */
    bool (*accepts)(const Call *call);
    Status (*run)(const Call *call);
    /* Of a host kernel that keeps weights in a form of its own: a constant among these may have no copy on the host. */
    uint32_t unloaded_constants;
    uint32_t row_inputs; /* of the strided ones: the planner makes their last axis adjacent, unless it is broadcast */
} Kernel;

/* Only `state` and `find_kernel` are required. */
typedef struct {
    void *state;
    /* Called once for each node. NULL if there is none. */
    const Kernel *(*find_kernel)(void *state, const Node *node);
    /* Rewrites one graph once its constants are folded: the fusions that no ONNX operator expresses. */
    Status (*prepare)(void *state, Graph *graph, Error *err);
    /* Between views of one type and shape, with any strides. view_copy stands in for it on the host. */
    Status (*copy)(void *state, const View *source, const View *target, Error *err);
    /*
     * `logits` is [batch, vocabulary] with any row stride. `chosen` gets the batch's tokens as int64, and after them
     * their scores as float32.
     */
    Status (*sample)(void *state, const View *logits, const TokenRule *rules, const View *chosen, Error *err);
    /* Of a device: copies these rows of a dense source, along the last axis but one, to a dense target. */
    Status (*take_rows)(void *state, const View *source, const int32_t *rows, const View *target, Error *err);
} Backend;

#endif
