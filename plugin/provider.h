#ifndef PLUGIN_PROVIDER_H
#define PLUGIN_PROVIDER_H

/* One session of the host's. */

#include "api/options.h"
#include "graph/table.h"
#include "plugin/gpu_memory.h"

#define PROVIDER_NAME "OnnxFuseExecutionProvider"

typedef struct {
    OrtEp base;
    Arena *arena;
    const OrtLogger *logger;
    int gpu; /* where the host puts its tensors; may be ON_HOST */
    OnnxFuseOptions *options;
    const char *report; /* a path; may be NULL */
    int compiled;       /* parts so far */
    Table shared;       /* the names of the values that go between a part and the rest of the graph */
} Provider;

/* options.c: from the entries named ep.onnxfuseexecutionprovider.KEY. */
Status read_provider_options(Provider *provider, const OrtSessionOptions *session_options, Error *err);
/* claim.c: offers the host the parts of its graph that the executor runs. */
Status claim_parts(Provider *provider, const OrtGraph *graph, OrtEpGraphSupportInfo *support, Error *err);
/* part.c: fuses one, and opens a session for it. */
OrtStatus *compile_part(Provider *provider, const OrtGraph *graph, const OrtNode *fused, OrtNodeComputeInfo **info);
void release_part(OrtNodeComputeInfo *info);

#endif
