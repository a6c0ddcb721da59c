#ifndef OPS_ATTENTION_ROTARY_H
#define OPS_ATTENTION_ROTARY_H

/* Both RotaryEmbedding operators, and the rotation inside GroupQueryAttention, as one description. */

#include "ops/attention/heads.h"
#include "ops/op.h"

/* Turns the first 2 * pairs channels of each head. */
typedef struct {
    int cos, sin; /* the inputs that hold the [rows, pairs] tables; ABSENT for no rotation */
    int64_t rows, pairs;
    bool interleaved; /* channel 2i pairs with 2i + 1, rather than i with i + pairs */
    /*
     * Token s of row b is at element b * position_batch_stride + s of this int64 input. If it is ABSENT, a token's
     * position is b * position_batch_stride plus its slot.
     */
    int positions;
    int64_t position_batch_stride;
    bool positions_are_starts; /* token s is at element b * position_batch_stride, plus s */
} Rotation;

typedef struct {
    DType dtype;
    int64_t batch, tokens, heads, head_size;
    HeadView view; /* of the input and of the output */
    Rotation rotation;
} RotaryDescription;

/* Takes types with constant sizes that op_infer has accepted. */
Status rotary_describe(const Node *node, const Type *const *in, Arena *scratch, RotaryDescription *description,
                       Error *err);

/* `positions` is that input's resident tensor, or NULL. The row's first token stands at `first_slot`. */
int64_t rotation_position(const Rotation *rotation, const Tensor *positions, int64_t row, int64_t first_slot,
                          int64_t token);
/* Fails if one of a row's tokens lies outside the tables. */
Status rotation_check_row(const Rotation *rotation, const Tensor *positions, int64_t row, int64_t first_slot,
                          int64_t tokens, Error *err);
/* `in` holds the node's resident inputs. */
void rotate_head(const Rotation *rotation, const Tensor *const *in, int64_t position, float *head);

#endif
