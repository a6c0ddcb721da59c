#ifndef API_VERIFY_PROBE_H
#define API_VERIFY_PROBE_H

/* Nodes of our own in a model under test, which read or change a value each time that it is computed. */

#include "graph/graph.h"

/* Gets a copy of the value, if that is of floats. Its readers get what it leaves there. */
typedef void ProbeAction(void *context, Tensor *tensor);

/* Before all of the value's readers. */
void probe_result(Value *value, ProbeAction *action, void *context);
/* Before this one reader. */
void probe_operand(Node *reader, int index, ProbeAction *action, void *context);

typedef enum {
    FROM_WEIGHTS = 1 << 0,
    FROM_INPUTS = 1 << 1,
    ACTIVATION = FROM_WEIGHTS | FROM_INPUTS, /* unlike positions, masks and sizes */
} Source;

/* Inlines and sorts the model, and gives the Source bits of each value by its id. Probes made later have no entry. */
Status find_sources(Model *model, const unsigned char **sources, Error *err);
/* Of two axes or more that are longer than 1. Takes NULL. */
bool is_matrix(const Tensor *tensor);
/* Whether it makes new numbers, rather than moving or measuring those that it reads. */
bool computes(const Node *node);

#endif
