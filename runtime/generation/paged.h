#ifndef RUNTIME_GENERATION_PAGED_H
#define RUNTIME_GENERATION_PAGED_H

/* Which requests in pages take part in the next run. */

#include "runtime/generation/engine_state.h"

enum { MOST_RUNNING = 128 };

typedef struct {
    Request *request;
    int64_t length; /* its tokens after those that are held */
} PlanPart;

typedef struct {
    PlanPart parts[MOST_RUNNING];
    size_t count;
} Plan;

/* While tokens are pending, call it only if has_room_to_go_on. */
void make_plan(Engine *engine, size_t most_parts, Plan *plan);
/* Gives each running request room for its next token. False if one would have to make way, or to end. */
bool has_room_to_go_on(Engine *engine);

/* Those of its text and its pending tokens that no run has taken. */
int64_t tokens_left(const Request *request);
/* Lets later prompts reuse that many, whose runs have ended. */
void publish_pages(Engine *engine, const Request *request, int64_t tokens);
void end_with_error(Engine *engine, Request *request, const Error *err);

#endif
