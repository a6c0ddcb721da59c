#ifndef RUNTIME_GENERATION_ENGINE_STATE_H
#define RUNTIME_GENERATION_ENGINE_STATE_H

/* Shared by the files that implement engine.h. */

#include "runtime/generation/engine.h"
#include "runtime/generation/pages.h"
#include "runtime/inputs/made_up.h"
#include "runtime/inputs/random.h"

typedef struct Rectangle Rectangle;
typedef struct PackedSteps PackedSteps;

typedef struct {
    Arena *arena;
    uint64_t id;
    RequestOptions options; /* without its inputs */
    VECTOR(int64_t) text;   /* the prompt, then the new tokens */
    int64_t prompt_length;
    Random random;   /* as after the draws for those */
    int64_t pending; /* further tokens that runs have been asked for */
    Feed for_encoder, for_decoder;
    bool gave_decoder_inputs; /* otherwise all of those come from the encoder */
    bool is_encoded, has_ended;

    /* While it runs in pages. */
    bool is_running;
    Cache *cache; /* of its lane */
    PageList pages;
    int64_t held; /* tokens that the cache has once all runs have ended */
} Request;

struct Engine {
    Arena *arena, *step_arena;
    EngineParts parts;
    VECTOR(CacheEntry) states; /* without their sizes */
    const bool *once;
    const char *why_whole;   /* as the decoder's, or why some state lies outside the pages */
    VECTOR(Request *) queue; /* in the order of arrival */
    PagePool pool;
    PackedSteps *packed;  /* NULL before the first such step */
    Rectangle *rectangle; /* NULL unless one runs */
    bool refuses_padding;
    VECTOR(Event) events;
    VECTOR(float) logits; /* one row, then the sampler's scratch memory */
    uint64_t last_id;
    int64_t tokens_computed, tokens_reused;
};

/* One for each schedule. They leave requests that have ended in the queue. */
void step_in_lanes(Engine *engine);
void step_packed(Engine *engine);
void step_in_rectangle(Engine *engine);
/* Each gives back what a request holds. It may start again later. */
void leave_pages(Engine *engine, Request *request);
void leave_rectangle(Engine *engine, Request *request);
/* Forgets what the runs under way will give the request; the second, once none is left, all that they hold. */
void leave_packed_runs(Engine *engine, const Request *request);
void close_packed_steps(Engine *engine);
/* The requests in it, and the tokens that it has room for. */
int64_t rectangle_rows(const Rectangle *rectangle);
int64_t rectangle_slots(const Rectangle *rectangle);

/* tokens.c: these three add an event. The second takes the first pending token. */
void choose_token(Engine *engine, Request *request, const Tensor *logits, int64_t row);
void accept_token(Engine *engine, Request *request, ChosenToken chosen);
void fail_request(Engine *engine, Request *request, const Error *err);
/* For the token after the pending ones, of which a request with a penalty must have none. */
TokenRule next_rule(const Request *request);
bool has_penalty(const RequestOptions *options);

/* states.c */
/* Also settles the schedule, `once` and the size of a page. Returns the bytes of a page's tokens in all that grows. */
size_t lay_out_states(Engine *engine);
/* For the first row's request. */
Status open_states(Engine *engine, const Request *request, int64_t rows, int64_t room, Cache **cache, Error *err);
/* Fails if a text of that length can never be held. */
Status check_room(const Engine *engine, int64_t tokens, Error *err);

/* feed.c */
/* Sorts the further inputs, and fails if one is missing. */
Status take_inputs(const Engine *engine, Request *request, const RequestOptions *options, Error *err);
/* Does nothing without an encoder, or a second time. */
Status encode(const Engine *engine, Request *request, Error *err);
/* Whether the second's inputs for the decoder can be further rows of the first's. It may encode the second. */
bool can_stack_inputs(const Engine *engine, const Request *first, Request *other);
/* A stand-in for such requests, which has only those rows. */
const Request *stack_inputs(Arena *arena, Request *const *requests, size_t count);
/* All but the states, in the step's arena. `ids` is among them, and left for the caller to fill. */
Status feed_step(const Engine *engine, const Decoder *decoder, const Request *request, const Batch *batch, Feed *feed,
                 NamedTensor **ids, Error *err);
/* Gives the prompt to the model for the first step, and its presents to the cache. */
Status run_first_step(Engine *engine, const Request *request, Cache *cache, Tensor *logits, Error *err);
/* NULL if it is not there. */
const Tensor *find_fed(const Feed *feed, const char *name);

#endif
