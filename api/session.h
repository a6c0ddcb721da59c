#ifndef API_SESSION_H
#define API_SESSION_H

#include "onnxfuse.h"
#include "runtime/inputs/roles.h"
#include "runtime/session.h"

typedef VECTOR(OnnxFusePort) PublicPorts;

struct OnnxFuseSession {
    Arena *arena;   /* holds the model, the session and this struct */
    Arena *scratch; /* holds what the last run gave */
    Session *session;
    Roles roles;
    int gpu;
    bool profiles;
    const char *device;
    PublicPorts inputs, outputs;
    const OnnxFuseTensor *results; /* one for each output, or NULL */
};

/* Forgets the last run's results. */
void session_forget_results(OnnxFuseSession *session);

#endif
