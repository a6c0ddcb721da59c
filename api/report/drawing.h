#ifndef API_REPORT_DRAWING_H
#define API_REPORT_DRAWING_H

#include "api/report/document.h"
#include "api/report/text.h"

/* Appends an SVG of one side of a drawing. `names` are those of `block`'s nodes; the declined ones are marked. */
void draw_nodes(Text *page, const json_t *nodes, const json_t *names, const json_t *block);

#endif
