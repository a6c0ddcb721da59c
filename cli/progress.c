#include "cli/progress.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { BAR_WIDTH = 40, PERCENT = 100 };
static const double FIRST_DELAY = 0.2, REDRAW_INTERVAL = 0.1, NANOSECOND = 1e-9;
static const char ERASE_LINE[] = "\r\033[K";

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * NANOSECOND;
}

static void draw(void *context, const char *stage, uint64_t done, uint64_t total)
{
    ProgressBar *bar = context;
    double now = seconds_now();
    if (now < bar->next_drawing)
        return;
    bar->next_drawing = now + REDRAW_INTERVAL;
    bar->visible = true;
    double share = done < total ? (double)done / (double)total : 1;
    char cells[BAR_WIDTH + 1] = {0};
    memset(cells, '#', (size_t)(share * BAR_WIDTH));
    fprintf(stderr, "%s%s [%-*s] %3d%%", ERASE_LINE, stage, BAR_WIDTH, cells, (int)(share * PERCENT));
}

bool is_capable_terminal(int descriptor)
{
    const char *kind = getenv("TERM");
    return isatty(descriptor) && !(kind && strcmp(kind, "dumb") == 0);
}

void progress_attach(ProgressBar *bar, OnnxFuseOptions *options)
{
    *bar = (ProgressBar){.next_drawing = seconds_now() + FIRST_DELAY};
    if (is_capable_terminal(STDERR_FILENO))
        onnxfuse_options_on_progress(options, draw, bar);
}

void progress_erase(ProgressBar *bar)
{
    if (bar->visible)
        fputs(ERASE_LINE, stderr);
    bar->visible = false;
}
