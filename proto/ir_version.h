#ifndef PROTO_IR_VERSION_H
#define PROTO_IR_VERSION_H

#include "graph/graph.h"

/* The newest that proto/onnx.proto describes. What later ones add passes through. */
enum { NEWEST_KNOWN_IR_VERSION = 14 };

/* The model's own, raised only for what was changed or added: a runtime refuses any version newer than itself. */
int64_t ir_version_to_write(const Model *model);

#endif
