#ifndef RUNTIME_VIEW_H
#define RUNTIME_VIEW_H

/* A tensor during a run: strides over a buffer, so that reshaping, slicing and broadcasting move nothing. */

#include "graph/graph.h"

typedef enum {
    BUFFER_HOST,     /* made by this run on the host */
    BUFFER_DEVICE,   /* made by this run on the device */
    BUFFER_BORROWED, /* an input, a cache, or part of the session */
    BUFFER_CONSTANT,
} BufferKind;

/* The same bytes may lie on the host, on the device, or on both. */
typedef struct Buffer {
    BufferKind kind;
    size_t bytes;
    void *host, *device;    /* NULL where it has no copy */
    const Tensor *constant; /* read only when some side needs it */
    uint64_t serial;        /* tells it from every earlier buffer of the session; 0 for a constant */
    int references;
    bool made_on_device;
    bool owns_host, owns_device;    /* the copy goes back to its pool with the last reference */
    uint64_t staged_in;             /* if not 0, `device` holds only during this round of uploads */
    const struct CacheSlot *cache;  /* the one that it is, or NULL */
    const struct PagedHeads *paged; /* of such a cache: where its elements lie, if not here */
    struct Buffer *next_unused;
} Buffer;

typedef struct {
    DType dtype;
    int rank;
    int64_t dims[MAX_RANK];
    int64_t strides[MAX_RANK]; /* in elements: 0 for a broadcast axis; negative only in a copy's source */
    int64_t offset;            /* of the first element in the buffer */
    Buffer *buffer;
} View;

/* A row-major view with no buffer yet. */
View view_dense(DType dtype, int rank, const int64_t *dims);
int64_t view_count(const View *view);
/* Of a dense copy. */
size_t view_bytes(const View *view);
bool view_is_dense(const View *view);
bool view_same_shape(const View *a, const View *b);

/* Its first element on the host, or NULL if there is no copy there. */
void *view_data(const View *view);
/* A dense view on the host, as a tensor. */
Tensor view_tensor(const View *view);
/* Its element type and shape. The second also has the elements of a dense view on the host. */
Type view_type(const View *view);
Type view_constant_type(const View *view, Arena *arena);

/* Elements [first, first + count) of an axis. */
View view_narrowed(const View *view, int axis, int64_t first, int64_t count);
/* Broadcast to a shape that it fits. */
View view_expanded(const View *view, int rank, const int64_t *dims);
View view_transposed(const View *view, const int64_t *permutation);
/* The same elements in the same order under another shape. False if no strides express that. */
bool view_reshape(const View *view, int rank, const int64_t *dims, View *reshaped);

/* Gives views of one shape the fewest axes, at least one, that still walk their elements in step. */
void views_merge_axes(View *views, size_t count);

/* Between host views of one type and shape. */
void view_copy(const View *source, const View *target);

#endif
