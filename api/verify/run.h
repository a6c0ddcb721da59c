#ifndef API_VERIFY_RUN_H
#define API_VERIFY_RUN_H

/* Lets two models with one interface take the same inputs. */

#include "api/verify/verify.h"
#include "runtime/inputs/made_up.h"

/* BAD_INPUT unless they have the same inputs and outputs, but for their order and the width of their types. */
Status check_interfaces(const VerifyOptions *options, const Graph *original, const Graph *other, Error *err);

/* Floats take the type of the model's input. The outputs are copied into `arena`. */
Status run_feed(Session *session, const Feed *given, Arena *arena, const Tensor **outputs, Error *err);

/* Among the results of its nodes, those of subgraphs aside. NULL if there is none. */
Value *find_value(const Graph *graph, const char *name);

#endif
