#ifndef PROTO_LIMITS_H
#define PROTO_LIMITS_H

/* What a file may ask of us. docs/limits.md lists these for users. */

#include <stdint.h>

enum {
    MAX_MESSAGE_DEPTH = 100, /* as in protobuf's own parsers; a subgraph takes three levels */
    MAX_FILE_NODES = 1000000,
    MAX_FILE_RECORDS = 40000000, /* messages and names */
    MAX_ATTRIBUTES = 1024,       /* of one node */
    MAX_OPSETS = 1024,
    MAX_PROTOBUF_BYTES = INT32_MAX,
    MAX_WRITTEN_BYTES = MAX_PROTOBUF_BYTES - (1 << 20), /* parsers give up a little short of the limit */
};

/* Of all the sparse tensors of a model together, once they are dense. */
#define MAX_DENSIFIED_BYTES (UINT64_C(8) << 30)

#endif
