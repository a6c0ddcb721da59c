#ifndef API_REPORT_RENDER_H
#define API_REPORT_RENDER_H

#include "api/report/document.h"

const char *render_terminal(Arena *arena, const json_t *document, bool coloured);
/* One page that needs no other file. */
const char *render_page(Arena *arena, const json_t *document);

#endif
