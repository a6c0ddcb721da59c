#include "cli/progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BAR_WIDTH = 40, PERCENT = 100, NOT_DRAWN = -1 };
/* Fewer bytes are written before anyone could read a bar. */
static const uint64_t LEAST_BYTES = 32 << 20;
static const char ERASE_LINE[] = "\r\033[K";

static void draw(void *context, const char *stage, uint64_t done, uint64_t total)
{
    ProgressBar *bar = context;
    if (total == 0) {
        fprintf(stderr, "%s%s ...", ERASE_LINE, stage);
        *bar = (ProgressBar){NOT_DRAWN, true};
        return;
    }
    int percent = done < total ? (int)(PERCENT * (double)done / (double)total) : PERCENT;
    if (total < LEAST_BYTES || percent == bar->percent)
        return;
    char cells[BAR_WIDTH + 1] = {0};
    memset(cells, '#', (size_t)percent * BAR_WIDTH / PERCENT);
    fprintf(stderr, "%s%s [%-*s] %3d%%", ERASE_LINE, stage, BAR_WIDTH, cells, percent);
    *bar = (ProgressBar){percent, true};
}

bool is_capable_terminal(int descriptor)
{
    const char *kind = getenv("TERM");
    return isatty(descriptor) && !(kind && strcmp(kind, "dumb") == 0);
}

void progress_attach(ProgressBar *bar, OnnxFuseOptions *options)
{
    *bar = (ProgressBar){NOT_DRAWN};
    if (is_capable_terminal(STDERR_FILENO))
        onnxfuse_options_on_progress(options, draw, bar);
}

void progress_erase(const ProgressBar *bar)
{
    if (bar->visible)
        fputs(ERASE_LINE, stderr);
}
