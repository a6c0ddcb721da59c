#ifndef RUNTIME_INPUTS_MADE_UP_H
#define RUNTIME_INPUTS_MADE_UP_H

/* Valid inputs for any model, and a cache to go with them. */

#include "runtime/inputs/roles.h"
#include "runtime/session.h"

typedef struct {
    int64_t batch, length, past; /* rows; new tokens and past ones in each, padding included */
    const int64_t *padding;      /* how many of each row's slots are padding; NULL for none */
    bool pads_left;
    bool has_session_cache; /* a Cache feeds the past, so it is not made up */
    uint64_t seed;
    int64_t patches;       /* along each free side of an image or a sound; 0 for a usual number */
    bool fills_from_start; /* a mask of fixed length hides the slots after the new tokens */
    bool staggers_masks;   /* each further mask takes its padding from one row further on */
} Batch;

typedef VECTOR(NamedTensor) Feed;

/* NULL if the input is NULL or not fed. */
Tensor *feed_find(const Feed *feed, const InputRole *input);

/* Replaces the sizes that the model fixes, and drops the past if it takes none. */
void batch_fit(const Roles *roles, Batch *batch);
/* Without data. */
Tensor made_up_shape(const InputRole *input, const Batch *batch);
/* The element of a mask that marks a token as real or as padding. */
double mask_element(const InputRole *mask, bool is_real);
/* On the host. Positions count each row's real tokens. The same seed gives the same values. */
Status make_up_inputs(const Roles *roles, const Batch *batch, Arena *arena, Feed *feed, Error *err);
Status make_up_input(const Roles *roles, const InputRole *input, const Batch *batch, Arena *arena, Tensor *tensor,
                     Error *err);
/* One short row. */
Status make_up_default_inputs(const Roles *roles, Arena *arena, Feed *feed, Error *err);

/* Holds every ROLE_CACHE input. It is closed with `arena`, which must end before the session does. */
Status open_cache_for(Session *session, const Roles *roles, int64_t rows, int64_t capacity, Arena *arena, Cache **cache,
                      Error *err);

#endif
