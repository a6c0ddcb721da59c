#ifndef RUNTIME_GENERATION_GENERATE_H
#define RUNTIME_GENERATION_GENERATE_H

/* Continues prompts token by token, with the cache and the choice of tokens on the session's device. */

#include "runtime/inputs/roles.h"
#include "runtime/session.h"

typedef struct {
    const int64_t *tokens;
    size_t count;
} TokenList;

typedef struct {
    const TokenList *prompts;
    size_t prompt_count;
    int64_t max_tokens; /* new ones for each prompt */
    TokenList stop;     /* a prompt's last token is the first of these that it gets */
    float temperature;  /* these three as in Sampling: 0, 0 and 1 take the likeliest token */
    int top_k;
    float top_p;
    uint64_t seed; /* a prompt's draws depend on it and on the prompt, but not on the rest of the batch */
    /* Gets each token as it comes, and returns false to end all generation. May be NULL. */
    bool (*on_token)(void *context, size_t prompt, int64_t token);
    void *context;
} GenerateOptions;

typedef struct {
    int64_t tokens; /* of all prompts */
    double first_token_seconds;
    double tokens_per_second; /* of all prompts, after their first tokens; 0 if there were no more */
} GenerateResult;

/* Call it under arena_guard. It frees what it takes from `arena`. */
Status generate_run(Session *session, const Roles *roles, const GenerateOptions *options, Arena *arena,
                    GenerateResult *result, Error *err);

#endif
