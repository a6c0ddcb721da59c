#ifndef RUNTIME_GENERATION_DECODER_H
#define RUNTIME_GENERATION_DECODER_H

/*
 * What each port of a decoder is for. What reads it decides. Where that leaves a choice, the usual names of exports
 * count as a declaration, and so does the caller's word, which comes first. Nothing else is assumed.
 */

#include "runtime/inputs/roles.h"
#include "runtime/session.h"

typedef struct {
    const char *port;
    const char *role; /* one of the words in decoder.c, or the output that continues this input */
} PortRole;

typedef VECTOR(PortRole) PortRoles;

typedef struct {
    /* ROLE_DATA is what a request must give, and ROLE_CACHE all that goes from run to run. */
    Roles roles;
    const CacheKind *kinds; /* by input; never paged */
    const InputRole *tokens;
    size_t logits;
    int64_t most_slots; /* that a mask of fixed length allows */
    /* NULL if a text gives the same results however it is cut into runs; otherwise what stands against that. */
    const char *why_whole;
    const char *why_unpacked; /* the same for texts that lie end to end in one row */
    Error refusal;            /* its status is OK for a model that can generate, given that it has a cache */
} Decoder;

/* Has session_open fill in `decoder`, when it is given these options. */
void decoder_read_on_opening(Arena *arena, PortRoles declared, Decoder *decoder, SessionOptions *options);

/* The output that continues this input by the usual names, past_key_values.0.key and present.0.key; or NO_OUTPUT. */
size_t find_present_by_convention(const Graph *graph, const char *input);

#endif
