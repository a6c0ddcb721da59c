#include "api/report/text.h"

#include <stdbool.h>
#include <stdint.h>

enum { UTF8_TAIL_MASK = 0xc0, UTF8_TAIL = 0x80, UTF8_TAIL_PAYLOAD = 0x3f, UTF8_TAIL_BITS = 6, UTF8_MAX_TAILS = 3 };

void text_append(Text *text, const char *string)
{
    for (; *string; string++)
        VECTOR_PUSH(text->arena, text->bytes, *string);
}

void text_printf(Text *text, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const char *string = arena_vprintf(text->arena, format, args);
    va_end(args);
    text_append(text, string);
}

void text_append_item(Text *text, const char *separator, const char *item)
{
    if (text->bytes.count)
        text_append(text, separator);
    text_append(text, item);
}

const char *text_finish(Text *text)
{
    VECTOR_PUSH(text->arena, text->bytes, '\0');
    return text->bytes.items;
}

static bool is_tail(char byte)
{
    return (byte & UTF8_TAIL_MASK) == UTF8_TAIL;
}

/* Decodes the character at `start` and returns where the next one begins. Jansson has checked the encoding. */
static const char *decode(const char *start, uint32_t *character)
{
    int tails = 0;
    while (tails < UTF8_MAX_TAILS && is_tail(start[tails + 1]))
        tails++;
    *character = (unsigned char)start[0] & (tails ? UTF8_TAIL_PAYLOAD >> tails : UINT8_MAX);
    for (int i = 1; i <= tails; i++)
        *character = *character << UTF8_TAIL_BITS | (start[i] & UTF8_TAIL_PAYLOAD);
    return start + tails + 1;
}

static bool is_control(uint32_t character)
{
    static const struct {
        uint32_t first, last;
    } ranges[] = {{0, 0x1f}, {0x7f, 0x9f}, {0x2028, 0x202e}, {0x2066, 0x2069}};
    for (size_t i = 0; i < COUNT_OF(ranges); i++)
        if (character >= ranges[i].first && character <= ranges[i].last)
            return true;
    return false;
}

const char *printable(Arena *arena, const char *string)
{
    Text copy = {.arena = arena};
    while (*string) {
        uint32_t character;
        const char *next = decode(string, &character);
        if (is_control(character))
            text_append(&copy, "?");
        else
            for (; string < next; string++)
                VECTOR_PUSH(arena, copy.bytes, *string);
        string = next;
    }
    return text_finish(&copy);
}

const char *html_escaped(Arena *arena, const char *string)
{
    Text copy = {.arena = arena};
    for (const char *c = printable(arena, string); *c; c++) {
        if (*c == '&' || *c == '<' || *c == '>' || *c == '"' || *c == '\'')
            text_printf(&copy, "&#%d;", *c);
        else
            VECTOR_PUSH(arena, copy.bytes, *c);
    }
    return text_finish(&copy);
}

size_t character_count(const char *string)
{
    size_t count = 0;
    for (; *string; string++)
        count += !is_tail(*string);
    return count;
}

const char *counted(Arena *arena, long long count, const char *noun)
{
    return arena_printf(arena, "%lld %s%s", count, noun, count == 1 ? "" : "s");
}
