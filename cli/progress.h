#ifndef CLI_PROGRESS_H
#define CLI_PROGRESS_H

#include "onnxfuse.h"

#include <stdbool.h>

/* A bar on standard error, drawn only on a terminal and only for long work. */
typedef struct {
    int percent; /* as last drawn */
    bool visible;
} ProgressBar;

void progress_attach(ProgressBar *bar, OnnxFuseOptions *options);
void progress_erase(const ProgressBar *bar);

/* False for a pipe or file, and for a terminal that understands no escape codes. */
bool is_capable_terminal(int descriptor);

#endif
