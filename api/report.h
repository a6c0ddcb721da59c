#ifndef API_REPORT_H
#define API_REPORT_H

#include "api/report/document.h"
#include "onnxfuse.h"

struct OnnxFuseReport {
    Arena *arena; /* a root of its own, which holds this struct too */
    json_t *document;
    bool was_stored;
};

/* A report with no document yet; NULL if there is no memory. */
OnnxFuseReport *report_create(void);

#endif
