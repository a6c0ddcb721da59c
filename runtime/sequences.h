#ifndef RUNTIME_SEQUENCES_H
#define RUNTIME_SEQUENCES_H

/* Several texts whose tokens lie end to end in one row. Only attention needs to tell them apart. */

#include <stddef.h>
#include <stdint.h>

typedef struct {
    int64_t first, length; /* its tokens in the row; never empty */
    int64_t past;          /* the tokens before them: those in its pages, or else the padding of its own row */
    void *const *pages;    /* with room for all; NULL if it is a row of a padded batch */
} Sequence;

typedef struct {
    const Sequence *items; /* in the order of their tokens */
    size_t count;
    int64_t padded_length; /* of the batch whose real tokens they are; 0 if they have pages */
    /* The first `continued` have one token each, which the last sampled run chose in these of its rows. */
    size_t continued;
    const int32_t *earlier_rows;
    size_t tokens_input; /* the graph's input for those: int64 */
} Sequences;

static inline int64_t sequences_tokens(const Sequences *sequences)
{
    const Sequence *last = &sequences->items[sequences->count - 1];
    return last->first + last->length;
}

#endif
