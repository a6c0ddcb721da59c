#ifndef CLI_PROGRESS_H
#define CLI_PROGRESS_H

#include "onnxfuse.h"

#include <stdbool.h>

/* A bar on standard error, drawn only on a terminal, and only once the work has lasted long enough to be noticed. */
typedef struct {
    double next_drawing; /* in seconds of the monotonic clock */
    bool visible;
} ProgressBar;

void progress_attach(ProgressBar *bar, OnnxFuseOptions *options);
void progress_erase(ProgressBar *bar);

/* False for a pipe or file, and for a terminal that understands no escape codes. */
bool is_capable_terminal(int descriptor);

#endif
