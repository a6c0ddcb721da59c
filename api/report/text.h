#ifndef API_REPORT_TEXT_H
#define API_REPORT_TEXT_H

#include "graph/arena.h"

/* A string that grows: `Text text = {.arena = arena};`. */
typedef struct {
    Arena *arena;
    VECTOR(char) bytes;
} Text;

void text_append(Text *text, const char *string);
void text_printf(Text *text, const char *format, ...) PRINTF_LIKE(2);
/* Appends one item of a list, after the separator unless it is the first. */
void text_append_item(Text *text, const char *separator, const char *item);
/* Ends the string. Nothing may be appended afterwards. */
const char *text_finish(Text *text);

/* A copy with '?' for each control character, and for each mark that reorders the text around it. */
const char *printable(Arena *arena, const char *string);
/* A printable copy that is plain text in HTML, in an element or a quoted attribute. */
const char *html_escaped(Arena *arena, const char *string);
/* The number of characters in a UTF-8 string. */
size_t character_count(const char *string);
/* "1 block", "2 blocks". */
const char *counted(Arena *arena, long long count, const char *noun);

#endif
