#ifndef API_SESSION_H
#define API_SESSION_H

#include "onnxfuse.h"
#include "runtime/inputs/roles.h"
#include "runtime/session.h"

typedef VECTOR(OnnxFusePort) PublicPorts;

struct OnnxFuseSession {
    Arena *arena;   /* holds the model, the session and this struct */
    Arena *scratch; /* holds what the last run gave */
    const Model *model;
    Session *session;
    Roles roles;
    int gpu;
    bool profiles, is_warm;
    const char *device;
    PublicPorts inputs, outputs;
    const OnnxFuseTensor *results; /* one for each output, or NULL */
};

/* As `enter`, for work that reads the model's files: it fails if they change before or during that. */
OnnxFuseStatus enter_session(OnnxFuseSession *session, Status (*work)(void *context, Error *err), void *context,
                             OnnxFuseError *error);
/* Forgets the last run's results. */
void session_forget_results(OnnxFuseSession *session);

#endif
