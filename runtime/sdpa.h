#ifndef RUNTIME_SDPA_H
#define RUNTIME_SDPA_H

/* Which attention kernels a session may use, and the notes that tell its caller what ran. */

#include "graph/graph.h"
#include "graph/table.h"
#include "kernels/attention/arguments.h"
#include "runtime/options.h"

typedef struct {
    SessionOptions options;
    unsigned allowed; /* bits of AttentionKernel */
    Table said;
} Notes;

/* Reads the environment where the options leave a choice open, and gives the AttentionKernelOptions line. */
void notes_open(Notes *notes, Arena *arena, const SessionOptions *options);
/* Each distinct warning is given once. */
void note_warning(Notes *notes, const char *format, ...) PRINTF_LIKE(2);
/* With kernel info on, says so the first time that this kernel serves this node. */
void note_attention_kernel(Notes *notes, const Node *node, DType dtype, AttentionKernel kernel);

/* "flash" and so on. */
const char *sdpa_kernel_name(AttentionKernel kernel);

#endif
