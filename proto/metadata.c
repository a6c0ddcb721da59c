#include "proto/metadata.h"

#include <string.h>

static bool starts_with(Span text, const char *start)
{
    return text.size >= strlen(start) && memcmp(text.bytes, start, strlen(start)) == 0;
}

static bool stays_in_source(Wire *wire, Span entry, uint32_t number)
{
    FOR_EACH_FIELD (field, wire, entry) {
        bool is_note = number == NODE_METADATA && field.number == ENTRY_KEY &&
                       (starts_with(field.payload, "pkg.") || starts_with(field.payload, "namespace"));
        if (is_note || field.number > ENTRY_VALUE || memchr(field.payload.bytes, 0, field.payload.size))
            return true;
    }
    return false;
}

void load_metadata(Source *source, Span message, uint32_t number, Properties *properties)
{
    Wire *wire = &source->wire;
    FOR_EACH_NUMBERED (entry, wire, message, number) {
        if (stays_in_source(wire, entry.payload, number))
            continue;
        Property property = {wire_text(source->arena, wire, entry.payload, ENTRY_KEY),
                             wire_text(source->arena, wire, entry.payload, ENTRY_VALUE)};
        VECTOR_PUSH(source->arena, *properties, property);
    }
}

void save_metadata(Encoder *encoder, uint32_t number, const Properties *properties, const Extras *extras)
{
    for (size_t i = 0; i < properties->count; i++)
        encode_entry(encoder, number, properties->items[i].key, properties->items[i].value);
    if (!extras)
        return;
    Wire *wire = &extras->source->wire;
    FOR_EACH_NUMBERED (entry, wire, extras->message, number)
        if (stays_in_source(wire, entry.payload, number))
            encode_copy(encoder, wire, entry.whole);
}
