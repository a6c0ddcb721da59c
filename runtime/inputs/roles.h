#ifndef RUNTIME_INPUTS_ROLES_H
#define RUNTIME_INPUTS_ROLES_H

/* What each input of a model is for. What reads an input decides; its name only settles what that leaves open. */

#include "runtime/inputs/clues.h"
#include "runtime/inputs/mask_sense.h"

enum { FIRST_SPATIAL_AXIS = 2 };

typedef enum {
    ROLE_DATA,      /* numbers of no special meaning: pixels, sound, an encoder's states */
    ROLE_DEFAULTED, /* has an initializer, and need not be fed */
    ROLE_TOKENS,
    ROLE_SEGMENTS,
    ROLE_POSITIONS,
    ROLE_MASK,
    ROLE_CACHE,
    ROLE_CACHE_FLAG, /* chooses the branch of an If: true if there is a past */
    /* Only generation tells these apart. */
    ROLE_SOURCE_MASK, /* over an encoder's states */
    ROLE_PAST_LENGTH,
    ROLE_TOTAL_LENGTH,
    ROLE_LAST_SLOT,
} Role;

typedef struct {
    const Port *port;
    Role role;
    int64_t table_rows;      /* of the smallest table that it indexes; 0 if there is none */
    size_t present;          /* of a cache: the output that continues it */
    int token_axis;          /* of a cache or of data: the axis that follows the length; -1 if there is none */
    int64_t sizes[MAX_RANK]; /* those that the port or its readers fix; otherwise -1 */
    int64_t patch;           /* of an image or a sound of free size: the side that one patch covers; otherwise 0 */
    MaskSense sense;         /* of a mask; never unknown */
    bool gives_lengths;      /* of a mask: its sum says how far a cache is filled, so padding cannot come first */
    Marks marks;
} InputRole;

typedef struct {
    const InputRole *inputs; /* in the graph's order */
    size_t count;
    /* The sizes that the model fixes, or -1. */
    int64_t batch, length, past;
} Roles;

/* Call it before session_open rewrites the graph. The result points to the graph's ports, which stay. */
Roles roles_find(Arena *arena, const Graph *graph);
/* Once the graph is inferred: takes the sizes of a cache that its readers force and its port leaves open. */
void roles_learn_sizes(Arena *arena, Roles *roles);
/* Whether its name holds `part`, in any case. */
bool port_is_named(const Port *port, const char *part);
/* The last axis after the first whose size is free, or -1. */
int last_free_axis(const InputRole *input);
/* The first input in that role, or NULL. */
const InputRole *roles_first(const Roles *roles, Role role);
/* The cache that this output continues, or NULL. */
const InputRole *roles_cache_of_output(const Roles *roles, size_t output);

#endif
