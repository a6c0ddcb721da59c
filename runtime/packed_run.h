#ifndef RUNTIME_PACKED_RUN_H
#define RUNTIME_PACKED_RUN_H

/* What the planner does differently where a row holds several sequences. Their attention is GroupQueryAttention. */

#include "runtime/planner.h"

/* Those that this node attends within, or NULL. */
const Sequences *sequences_of_step(const Planner *planner, const Node *node, const View *const *in);
/* Gives the node's tokens the sizes of the padded batch, which its other inputs have. Takes NULL. */
void restore_padded_sizes(const Sequences *sequences, const Node *node, Type *in);
/* Calls a host kernel for one sequence in pages after another. */
Status attend_to_each_sequence(const Kernel *kernel, const Call *call);

/* Whether it is [1, ..., all tokens, channels], and some sequence has more than one. */
bool is_longer_than_last_tokens(const Sequences *sequences, const View *view);
/* Of such a view, the last token of each of the run's sequences, with one reference. */
Status take_last_tokens(Planner *planner, const View *view, View *last);

#endif
