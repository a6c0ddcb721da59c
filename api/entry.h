#ifndef API_ENTRY_H
#define API_ENTRY_H

/* The border between the public interface and the library's own statuses and arenas. */

#include "graph/arena.h"
#include "onnxfuse.h"

/* Hands a status, and its message unless it is OK, to the caller. */
OnnxFuseStatus publish(Status status, const Error *err, OnnxFuseError *error);
/* Runs `work` under the arena's guard and publishes the result. An arena of NULL is one that could not be created. */
OnnxFuseStatus enter(Arena *arena, Status (*work)(void *context, Error *err), void *context, OnnxFuseError *error);

OnnxFuseStatus refuse_null(const char *function, const char *argument, OnnxFuseError *error);

/* Returns from a public function whose argument is NULL. */
#define REQUIRE_ARGUMENT(argument, error)                                                                              \
    do {                                                                                                               \
        if (!(argument))                                                                                               \
            return refuse_null(__func__, #argument, error);                                                            \
    } while (0)

#endif
