#ifndef OPTIMIZER_ODD_NODES_H
#define OPTIMIZER_ODD_NODES_H

#include "optimizer/rewrite.h"

/* Notes in the report which nodes of our own operators passed through, and what keeps onnx-run from the result. */
void note_odd_nodes(Rewrite *rw);

#endif
