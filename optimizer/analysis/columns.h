#ifndef OPTIMIZER_ANALYSIS_COLUMNS_H
#define OPTIMIZER_ANALYSIS_COLUMNS_H

/*
 * Where the heads of a token lie in some value. Rows and positions have any size, so they are proved symbolically;
 * heads and channels are few, so each is worked out. However a graph splits, repeats or reorders heads, the result is
 * a list of columns.
 */

#include "optimizer/analysis/term.h"
#include "simplify/builder.h"

/* Beyond this many channels in all heads, a block is left alone. */
enum { MAX_COLUMNS = 1 << 18 };

typedef enum { INDEX_ROW, INDEX_POSITION, INDEX_KEY, INDEX_GROUP, INDEX_MEMBER, INDEX_CHANNEL } IndexLabel;

/* A [batch, heads, length, size] tensor and an index into it. An index along an axis of size 1 is the constant 0. */
typedef struct {
    Tracer *tracer;
    Dim batch, length;
    int64_t heads, group_size, size;
    Dim row, position, channel;
    Dim group, member; /* the head is group * group_size + member, for graphs that keep the two apart */
} Frame;

Frame frame_create(Tracer *tracer, Dim batch, Dim length, int64_t heads, int64_t group_size, int64_t size);
Dim frame_head(const Frame *frame);
/* The number that an index is for one head and channel. False if it depends on more. A head of -1 is not known. */
bool frame_evaluate(const Frame *frame, Dim index, int64_t head, int64_t channel, int64_t *number);
bool frame_evaluate_term(const Frame *frame, const Term *term, int64_t head, int64_t channel, double *number);
/* Follows the Selects at the top of a term as they fall for one channel. */
const Term *frame_choose(const Frame *frame, const Term *term, int64_t channel);

/* How a value holds `width` numbers for each token: as [batch, width / inner, length, inner], or [length, batch,
 * width]. */
typedef struct {
    Value *source;
    Dim batch, length;
    int64_t width, inner;
    bool length_first;
} TokenLayout;

typedef struct {
    TokenLayout layout;
    int64_t *items; /* for each head and channel, its place among the token's numbers */
    int64_t count;
} Columns;

/* Finds the layout in which an element belongs to the frame's token, and the element's column as a formula. */
bool locate_column(const Frame *frame, const Element *element, TokenLayout *layout, Dim *column);
bool locate_columns(const Frame *frame, const Element *element, Columns *columns);

bool same_layout(const TokenLayout *a, const TokenLayout *b);
/* True if the columns are first, first + 1, and so on. */
bool columns_are_run(const Columns *columns, int64_t first);
/* The given heads, of `size` channels each. */
Columns columns_of_heads(Arena *arena, const Columns *columns, int64_t size, const int64_t *heads, int64_t count);

/* The whole source, or the columns alone, as [batch, length, count]. */
Value *build_tokens(Builder *build, const TokenLayout *layout);
Value *build_columns(Builder *build, const Columns *columns);

#endif
