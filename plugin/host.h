#ifndef PLUGIN_HOST_H
#define PLUGIN_HOST_H

/* ONNX Runtime, as the host of this plug-in, and the border between its statuses and ours. */

#include "graph/arena.h"

#include <onnxruntime_c_api.h>

/* The first release with all that is used here. Later headers and hosts still serve it. */
enum { HOST_VERSION = 24 };

/* Set once, when the library is registered. */
extern const OrtApi *ort;

/* Takes over the host's status. */
Status from_host(OrtStatus *status, Error *err);
OrtStatus *to_host(Error *err);
/* Runs `work` under the arena's guard. An arena of NULL is one that could not be created. */
OrtStatus *enter_from_host(Arena *arena, Status (*work)(void *context, Error *err), void *context);
void log_to_host(const OrtLogger *logger, OrtLoggingLevel level, const char *line);

/* In a function that has `err`. */
#define TRY_HOST(call) TRY(from_host(ort->call, err))

/* Declares `list` and `list_count`, from the host's pair of functions that count and fill. */
// NOLINTBEGIN(bugprone-macro-parentheses): `list` is being declared, and `type` is a type
#define LIST_FROM_HOST(arena, type, list, count, fill, owner)                                                          \
    size_t list##_count = 0;                                                                                           \
    TRY_HOST(count(owner, &list##_count));                                                                             \
    const type **list = NEW_ARRAY(arena, const type *, list##_count);                                                  \
    TRY_HOST(fill(owner, list, list##_count))
// NOLINTEND(bugprone-macro-parentheses)

#endif
