#ifndef API_REPORT_DIGEST_H
#define API_REPORT_DIGEST_H

/* What the terminal and the page both say of a document. Strings may quote the model, so each rendering escapes them.
 */

#include "api/report/document.h"

/* Blocks that are alike, or fusions that were declined for one reason. */
typedef struct {
    const json_t *first;
    size_t count;
    VECTOR(size_t) blocks; /* ascending */
} Group;

typedef VECTOR(Group *) Groups;

typedef enum {
    ALIKE_IN_RESULT,  /* the same features, and the same outcome of each fusion */
    ALIKE_IN_DRAWING, /* and the same wiring too */
} Likeness;

Groups group_blocks(Arena *arena, const json_t *document, Likeness likeness);
Groups group_declined(Arena *arena, const json_t *document);

/* "0-11", or "0,2,...,30". */
const char *describe_members(Arena *arena, const Group *group);
/* "Fused all 12 attention blocks". */
const char *describe_result(Arena *arena, const json_t *document);
/* "target bundled, fp16, opset 14, ONNX Runtime 1.22 or later". */
const char *describe_format(Arena *arena, const json_t *document);
/* "25 norms, 12 activations"; empty if nothing but attention was fused. */
const char *describe_other_fusions(Arena *arena, const json_t *document);
/* "32/8 x 64". */
const char *describe_heads(Arena *arena, const json_t *block);
/* "causal, cache, rotary 64". */
const char *describe_features(Arena *arena, const json_t *block);
const char *describe_became(const json_t *block);
/* "qkv in blocks 0-11". */
const char *describe_declined_place(Arena *arena, const Group *group);
/* "3.1e-06", or "NaN" for null. */
const char *describe_error(Arena *arena, const json_t *error);
/* "Verified on 6 sets of inputs". */
const char *describe_verification(Arena *arena, const json_t *verification);

/* "done", "declined", "skipped" or "absent", whatever the document says. */
const char *block_outcome(const json_t *block, Pass pass);
bool pass_concerns_a_block(const json_t *document, Pass pass);

#endif
