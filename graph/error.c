#include "graph/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { ASCII_DELETE = 0x7f, UTF8_C1_LEAD = 0xc2, UTF8_C1_FIRST = 0x80, UTF8_C1_LAST = 0x9f };

static void mask_control_characters(char *text)
{
    for (unsigned char *c = (unsigned char *)text; *c; c++) {
        if (*c < ' ' || *c == ASCII_DELETE)
            *c = '?';
        else if (*c == UTF8_C1_LEAD && c[1] >= UTF8_C1_FIRST && c[1] <= UTF8_C1_LAST)
            c[0] = c[1] = '?';
    }
}

void error_set(Error *err, Status status, const char *format, ...)
{
    char text[ERROR_CAPACITY]; /* an argument may be the earlier message */
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    mask_control_characters(text);
    memcpy(err->message, text, strlen(text) + 1);
    err->status = status;
}

Status add_context(Error *err, const char *format, ...)
{
    char context[ERROR_CAPACITY / 4]; /* a long name must not push the cause out */
    va_list args;
    va_start(args, format);
    vsnprintf(context, sizeof context, format, args);
    va_end(args);
    error_set(err, err->status, "%s: %s", context, err->message);
    return err->status;
}
