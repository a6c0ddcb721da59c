#ifndef API_SESSION_H
#define API_SESSION_H

#include "onnxfuse.h"
#include "runtime/generation/engine.h"

#include <stdatomic.h>

typedef VECTOR(OnnxFusePort) PublicPorts;

/* All is zero for one that the options did not name. */
typedef struct {
    const Model *model;
    Session *session;
    Roles roles;
    Decoder decoder;
} OpenModel;

struct OnnxFuseSession {
    Arena *arena;            /* holds the models, their sessions and this struct */
    Arena *scratch;          /* holds what the last run gave */
    OnnxFuseSession *origin; /* whose model it shares; NULL if it has its own */
    atomic_int handles;      /* of an origin: itself, and those that share with it */
    OpenModel main, encoder, first_step;
    int gpu;
    bool profiles, is_warm;
    const char *device;
    PublicPorts inputs, outputs;
    const OnnxFuseTensor *results; /* one for each output, or NULL */

    int64_t cache_tokens;
    Engine *engine; /* NULL until the first request */
    VECTOR(OnnxFuseEvent) events;
    OnnxFuseRequests requests;
};

/* As `enter`, for work that reads the model's files: it fails if they change before or during that. */
OnnxFuseStatus enter_session(OnnxFuseSession *session, Status (*work)(void *context, Error *err), void *context,
                             OnnxFuseError *error);
/* Forgets the last run's results. */
void session_forget_results(OnnxFuseSession *session);

#endif
