#ifndef RUNTIME_GENERATION_GENERATE_H
#define RUNTIME_GENERATION_GENERATE_H

/* Continues a batch of prompts to their ends, as requests to an engine that has no others. */

#include "runtime/generation/engine.h"

typedef struct {
    const TokenList *prompts;
    size_t prompt_count;
    RequestOptions request; /* for each */
    /* Gets each token as it comes, and returns false to end all generation. May be NULL. */
    bool (*on_token)(void *context, size_t prompt, const Event *event);
    void *context;
} GenerateOptions;

typedef struct {
    int64_t tokens; /* of all prompts */
    double first_token_seconds;
    double tokens_per_second; /* of all prompts, after their first tokens; 0 if there were no more */
} GenerateResult;

/* Call it under arena_guard. A prompt that fails lets the others finish, and the first failure is the result. */
Status generate_run(Engine *engine, const GenerateOptions *options, Arena *arena, GenerateResult *result, Error *err);

#endif
