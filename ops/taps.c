#include "ops/taps.h"

Taps taps_create(Arena *arena, TapKind kind, int64_t positions, int64_t count)
{
    Taps taps = {kind, count, NEW_ARRAY(arena, int32_t, positions * count), NEW_ARRAY(arena, float, positions *count)};
    for (int64_t i = 0; i < positions * count; i++)
        taps.sources[i] = NO_SOURCE;
    return taps;
}

Taps taps_unchanged(Arena *arena, int64_t positions)
{
    Taps taps = taps_create(arena, TAPS_COPY, positions, 1);
    for (int32_t position = 0; position < positions; position++)
        taps.sources[position] = position;
    return taps;
}
