#ifndef RUNTIME_PROGRAM_H
#define RUNTIME_PROGRAM_H

/* What is decided about a graph once, before any shape is known. */

#include "runtime/backend.h"

typedef struct Planner Planner;
typedef struct Program Program;
typedef struct Step Step;

/* Runs a step without a kernel, and sets its outputs. `shapes` are theirs, with no buffers. */
typedef Status Shortcut(Planner *planner, const Step *step, const View *const *in, const View *shapes, bool *done);

struct Step {
    const Node *node;
    int64_t opset;
    Shortcut *shortcut; /* for a layout operator */
    const Kernel *host_kernel, *device_kernel;
    void *host_prepared, *device_prepared;
    bool feeds_planning; /* an output decides a shape, a branch or a launch, and needs no weight */
    Program *subprograms[2];
    VECTOR(const Value *) last_uses;
    bool is_classified;    /* by the first run with several lanes, which sets the next */
    uint32_t token_inputs; /* those that it takes token by token, if lanes can take it together; otherwise 0 */
};

struct Program {
    const Graph *graph;
    VECTOR(Step) steps;
};

/* By value id. */
typedef struct {
    bool *needs_weights;   /* computed from a float constant that is more than a number */
    bool *feeds_planning;  /* the host will read it, or something computed from it without weights */
    bool *feeds_attention; /* attention reads it, or something computed from it without weights, such as a mask */
} ValueFacts;

/* The result has one entry for each of the model's values so far. */
bool *find_weighted_values(Arena *arena, const Model *model);

/* `device` may be NULL. */
Program *program_compile(Arena *arena, const Model *model, const Backend *host, const Backend *device,
                         ValueFacts *facts);

/* The executor's own operators. */
#define DOMAIN_RUNTIME "onnx_fuse.runtime"
/* A node of such an operator that stands where `replaced` does, and takes over the readers of its output `index`. */
Node *replace_by_private(Node *replaced, int index, const OpDef *op);

/* NULL for a value that is not constant. */
const Tensor *value_constant(const Value *value);
/* The same for each of a node's inputs. */
const Tensor *const *constant_inputs(Arena *arena, const Node *node);

#endif
