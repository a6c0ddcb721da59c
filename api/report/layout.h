#ifndef API_REPORT_LAYOUT_H
#define API_REPORT_LAYOUT_H

/* Places the nodes of a drawing in rows, from the inputs down, with few crossings. Sizes are in pixels. */

#include "api/report/document.h"

typedef struct Vertex Vertex;
typedef VECTOR(Vertex *) Vertices;

/* A node's box, or a point at which a long edge passes a row. */
struct Vertex {
    bool is_node;
    int row, width;
    double x;          /* of its middle */
    double wanted_x;   /* while it is being placed */
    size_t serial;     /* decides ties */
    Vertices up, down; /* its neighbours in the rows above and below */
};

typedef struct {
    Vertices vertices; /* the drawing's nodes in their order, then the points */
    int rows, width;
} Layout;

/* False if the drawing is too large to be of use. */
bool lay_out(Arena *arena, const json_t *nodes, int (*width_of)(const json_t *node), Layout *layout);

#endif
