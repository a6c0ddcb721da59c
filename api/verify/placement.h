#ifndef API_VERIFY_PLACEMENT_H
#define API_VERIFY_PLACEMENT_H

/* Where the rows and slots of a mask lie in another tensor, as far as the original's symbolic shapes tell. */

#include "api/verify/subject.h"

/* A run of a mask's slots that an axis may follow: all of them, the new ones or the past ones. */
typedef struct {
    Dim size;
    int64_t length, first_slot;
} Span;

/* What one mask marks in one set of inputs. */
typedef struct {
    int64_t rows, slots;
    const bool *is_padding; /* [rows, slots] */
    Dim row_size;
    Span spans[3];
    int span_count;
    bool is_tied; /* some other input is known to be as long as a span, so the symbols can be trusted */
} Padding;

/* The element at flat index i is of row i / row_stride % rows, and of slot i / token_stride % length + first_slot. */
typedef struct {
    int64_t row_stride, token_stride, length, first_slot;
    int token_axis;
    bool is_proved; /* the token axis is as long as a span for all inputs, and not only for these */
    bool is_free;   /* it follows an input's size, so it is no width that equals the length by chance */
} Placement;

typedef VECTOR(Placement) Placements;

/* False if the mask is not fed, or marks nothing. */
bool find_padding(const Subject *subject, const InputRole *mask, const Feed *feed, Arena *arena, Padding *padding);

/* All that the shapes allow, the usual ones first. `value` is the tensor's in the subject's graph, or NULL. */
Placements find_placements(const Padding *padding, const Value *value, const Tensor *tensor, Arena *arena);
/* For a tensor without tokens. 0 if it has no axis of rows. */
int64_t find_row_stride(const Padding *padding, const Value *value, const Tensor *tensor);

bool is_at_padding(const Padding *padding, const Placement *placement, int64_t index);
int64_t count_padding_in_row(const Padding *padding, int64_t row);

#endif
