#ifndef RUNTIME_SESSION_STATE_H
#define RUNTIME_SESSION_STATE_H

/* Shared by the files that implement session.h. */

#include "runtime/planner.h"
#include "runtime/session.h"

/* The tokens of sampled runs, on their way to the caller. */
typedef struct {
    void *latest;                         /* on the session's device, as Backend.sample writes it */
    int64_t room;                         /* rows of `latest` and of each of `waiting` */
    int64_t *waiting[MAX_PENDING_TOKENS]; /* on the host */
    int64_t rows[MAX_PENDING_TOKENS];
    int first, count;
} Tokens;

struct Session {
    Arena *arena;
    const Model *model;
    Store *store;
    SessionOptions options;
    Device device; /* `state` is NULL on the CPU */
    const char *why_no_gpu;
    Queue queue;
    Planner planner;
    Program *program;
    ValueFacts facts;
    View *defaults;             /* of the inputs; without a buffer where there is none */
    VECTOR(uint32_t) variables; /* the ids of all values but the constants */
    VECTOR(View *) lane_values; /* a copy of the planner's values for each lane so far */
    Profile profile;
    Tokens tokens;
};

/* Opens a session on a device of the caller's, such as one that only records. It takes the device over. */
Status session_open_on(Model *model, const SessionOptions *options, const Device *device, Session **opened, Error *err);
Status session_share_on(const Session *origin, Arena *arena, const Device *device, Session **opened, Error *err);

/* The last position of an output, as [batch, vocabulary] with adjacent channels. The view has a reference. */
Status last_logits(Session *session, size_t output, View *logits);
/* Puts the last sampled run's tokens into the sequences that continue them. */
Status feed_chosen_tokens(Session *session, const Sequences *sequences);
/* Queues the choice of a token for each row of the logits. */
Status sample_tokens(Session *session, const Sampling *sampling, NamedTensor *tokens);
/* Starts them on their way to the host, once the run is submitted. */
Status send_tokens(Session *session, const NamedTensor *tokens);

#endif
