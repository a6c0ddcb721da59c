#ifndef RUNTIME_GENERATION_ENGINE_H
#define RUNTIME_GENERATION_ENGINE_H

/* Requests that come and go, and the steps that give them tokens. Call these under arena_guard. */

#include "runtime/generation/decoder.h"

typedef struct Engine Engine;

typedef struct {
    const int64_t *tokens;
    size_t count;
} TokenList;

typedef struct {
    Session *session; /* NULL if there is no such model */
    const Decoder *decoder;
} DecoderModel;

/* Each but the first is what that one comes to for some models on some device. */
typedef enum {
    SCHEDULE_BEST,
    SCHEDULE_LANES,        /* see lane_steps.c */
    SCHEDULE_PACKED,       /* see packed_steps.c */
    SCHEDULE_PACKED_AHEAD, /* the same, and a run starts before the last one's tokens have come */
    SCHEDULE_RECTANGLES,   /* see rectangles.c */
} Schedule;

typedef struct {
    DecoderModel main;
    DecoderModel first_step; /* takes the prompt, where the main one needs a past */
    Session *encoder;        /* may be NULL */
    const Roles *encoder_roles;
    int64_t cache_tokens; /* 0 for a limit that follows from the machine's memory */
    Schedule schedule;
} EngineParts;

typedef struct {
    int64_t max_tokens; /* new ones */
    TokenList stop;     /* the last token is the first of these that comes */
    float temperature;  /* these three as in TokenRule: 0, 0 and 1 take the likeliest token */
    int top_k;
    float top_p;
    uint64_t seed;            /* the draws depend on it and on the prompt, but not on other requests */
    float repetition_penalty; /* 0 and 1 are none */
    bool log_probabilities;
    /* Further inputs on the host, for the encoder or else for the decoder. */
    const NamedTensor *inputs;
    size_t input_count;
    TokenList source; /* the encoder's token ids, if they are not among those */
} RequestOptions;

typedef enum { GOES_ON, ENDED_BY_STOP, ENDED_BY_LIMIT, ENDED_BY_ERROR } Ending;

typedef struct {
    uint64_t request;
    int64_t token;         /* -1 with an error */
    float log_probability; /* by the model's own logits; NaN unless it was asked for */
    Ending ending;
    const Error *err; /* NULL without one */
} Event;

typedef struct {
    int64_t waiting, running;
    int64_t tokens_held, tokens_kept, token_limit; /* whole pages: in use, idle for reuse, and the most */
    int64_t tokens_computed, tokens_reused;        /* so far */
} EngineState;

/* It lives in a child of `arena`, and must be closed before its sessions. */
Status engine_open(Arena *arena, const EngineParts *parts, Engine **opened, Error *err);
void engine_close(Engine *engine);

/* Copies all that it is given. Requests that differ only in `variant` draw differently. Ids count from 1. */
Status engine_add(Engine *engine, TokenList prompt, const RequestOptions *options, uint64_t variant, uint64_t *id,
                  Error *err);
/* False if no such request waits or runs. */
bool engine_cancel(Engine *engine, uint64_t id);
/* One run of the model. A request that fails ends with an event. The events are valid until the next step. */
const Event *engine_step(Engine *engine, size_t *count);

EngineState engine_state(const Engine *engine);
/* Frees the pages that were kept for reuse. */
void engine_trim(Engine *engine);

#endif
