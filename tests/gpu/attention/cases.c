#include "tests/gpu/attention/cases.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

int draw_length(Random *random, int most)
{
    const int edge = PICK(random, 0, 16, 32, 64, 64, 128, 128, 192, 256, 384) + random_between(random, -1, 1);
    if (random_chance(random, 4))
        return most;
    return edge >= 0 && edge <= most && random_chance(random, 2) ? edge : random_between(random, 0, most);
}

static void draw_heads(Random *random, Family family, AttentionArgs *shape)
{
    shape->batch = random_between(random, 1, 3);
    shape->kv_heads = random_between(random, 1, 2);
    shape->heads =
        shape->kv_heads * (family == FAMILY_DECODE ? PICK(random, 1, 2, 4, 4, 7, 20) : PICK(random, 1, 2, 3));
    shape->head_size = shape->value_size = PICK(random, 32, 64, 64, 80, 96, 128, 128, 256);
    if (family != FAMILY_PLAIN && random_chance(random, 6)) {
        shape->head_size = PICK(random, 8, 40, 64, 136, 192);
        shape->value_size = PICK(random, 8, 24, 72, 128, 256);
    }
    if (family != FAMILY_PLAIN && random_chance(random, 10)) {
        shape->head_size = 192;
        shape->value_size = 128;
    }
    if (family == FAMILY_ODD) {
        shape->head_size = PICK(random, 1, 2, 7, 20, 63, 65, 130, 255);
        shape->value_size = PICK(random, 1, 5, 20, 63, 65, 129, 256);
    }
    if (family == FAMILY_BANDED)
        shape->head_size = shape->value_size = PICK(random, 32, 64, 64);
    if (family == FAMILY_CROWDED) {
        shape->batch = PICK(random, 31, 32, 33, 70);
        shape->heads = shape->kv_heads * 3;
        shape->head_size = shape->value_size = PICK(random, 32, 64, 72, 136);
    }
}

static void draw_sizes(Random *random, Family family, Case *test)
{
    AttentionArgs *shape = &test->shape;
    const bool few = family == FAMILY_DECODE || (family >= FAMILY_CROWDED && random_chance(random, 4));
    const int longest = family == FAMILY_DECODE ? PICK(random, 40, 300, 1100, 4200) : PICK(random, 140, 270, 520);
    const int most = family == FAMILY_CROWDED ? PICK(random, 130, 270) : longest;
    shape->queries = shape->keys = few ? PICK(random, 1, 1, 1, 2, 3, 5, 16) : draw_length(random, most);
    if (family == FAMILY_BANDED)
        shape->queries = shape->keys = 257 + draw_length(random, 500);
    if (family == FAMILY_BLOCKED)
        shape->queries = shape->keys = 513 + draw_length(random, 200);
    test->packed = random_chance(random, family == FAMILY_CROWDED ? 2 : 4);
    test->cached = few ? !random_chance(random, 4) : random_chance(random, 3);
    test->has_past = test->cached ? few || !random_chance(random, 3) : random_chance(random, 4);
    if (!test->packed && shape->rotary.pairs == 0 && random_chance(random, test->cached ? 6 : 2))
        shape->keys = draw_length(random, most);
    if (test->cached)
        shape->cache.capacity = shape->keys + draw_length(random, most);
    if (test->packed)
        shape->packed_tokens = shape->batch * shape->queries;
    test->layout =
        random_between(random, LAYOUT_TOKENS_FIRST, shape->queries == shape->keys ? LAYOUT_JOINED : LAYOUT_HEADS_FIRST);
}

static void draw_rotary(Random *random, Case *test)
{
    RotaryTables *rotary = &test->shape.rotary;
    const int most = test->shape.head_size / 2;
    if (most == 0 || random_chance(random, 2))
        return;
    rotary->pairs =
        PICK(random, most, most, most, most >= 16 ? 16 : most, most >= 8 ? 8 : 1, random_between(random, 1, most));
    rotary->interleaved = random_chance(random, 3);
    test->positions = random_between(random, POSITIONS_SLOTS, POSITIONS_STARTS);
}

static int draw_score_axes(Random *random)
{
    if (!random_chance(random, 4))
        return 0;
    return random_between(random, 1, BIAS_BATCH | BIAS_HEAD | BIAS_QUERY | BIAS_KEY) | PICK(random, 0, BIAS_KEY);
}

static void draw_scoring(Random *random, Case *test)
{
    AttentionArgs *shape = &test->shape;
    test->overflows = random_chance(random, 4);
    test->has_ranges = random_chance(random, 3);
    if (random_chance(random, 4))
        shape->window = 1 + draw_length(random, 300);
    if (random_chance(random, 6))
        shape->softcap = PICK(random, 2, 50);
    if (shape->causal && random_chance(random, 3))
        shape->lookahead = draw_length(random, 150);
    test->bias_axes = draw_score_axes(random);
    shape->bias_is_float32 = random_chance(random, 4);
    test->mask_axes = draw_score_axes(random);
    shape->mask_value = (const float[]){-INFINITY, -FLT_MAX, -2}[random_between(random, 0, 2)];
    test->has_sinks = random_chance(random, 5);
    if (random_chance(random, 12))
        shape->scale *= PICK(random, -1, 0);
}

static void draw_band(Random *random, Case *test)
{
    AttentionArgs *shape = &test->shape;
    shape->causal = true;
    shape->window = 1 + draw_length(random, 150);
    shape->lookahead = random_chance(random, 2) ? 0 : draw_length(random, 100);
    shape->softcap = 0;
    test->bias_axes = test->mask_axes = 0;
}

static void draw_blocks(Random *random, Case *test)
{
    const int square = BIAS_QUERY | BIAS_KEY;
    test->block = PICK(random, 1, 64, 100, 300);
    test->bias_axes = PICK(random, 0, square, square, square | BIAS_BATCH);
    test->mask_axes = test->bias_axes ? PICK(random, 0, 0, BIAS_KEY | BIAS_BATCH, square) : square;
}

Case draw_case(Random *random, Family family, bool with_float32)
{
    Case test = {.spread = PICK(random, 1, 3, 3, 10)};
    AttentionArgs *shape = &test.shape;
    shape->type = random_between(random, with_float32 ? ATTENTION_FLOAT32 : ATTENTION_FLOAT16, ATTENTION_BFLOAT16);
    draw_heads(random, family, shape);
    draw_rotary(random, &test);
    draw_sizes(random, family, &test);
    shape->scale = random_chance(random, 4) ? 1 : 1 / sqrtf(shape->head_size);
    shape->causal = random_chance(random, 2);
    shape->overlap_launch = random_chance(random, 2);
    test.misaligned = family == FAMILY_ODD && random_chance(random, 2);
    if (family != FAMILY_PLAIN)
        draw_scoring(random, &test);
    if (family == FAMILY_BANDED)
        draw_band(random, &test);
    if (family == FAMILY_BLOCKED)
        draw_blocks(random, &test);
    test.paged = family != FAMILY_PLAIN && test.cached && !test.has_ranges && random_chance(random, 2);
    if (test.paged)
        shape->cache.capacity += SLOTS_IN_PAGE - shape->cache.capacity % SLOTS_IN_PAGE;
    return test;
}

void describe_case(const Case *test, char *text, size_t size)
{
    const AttentionArgs *shape = &test->shape;
    snprintf(
        text, size,
        "type %d, batch %d, heads %d/%d of %d/%d, queries %d, keys %d, layout %d, packed %d, cache %d of %d, past %d, "
        "ranges %d, rotary %d (interleaved %d, positions %d), causal %d, window %d, softcap %g, bias %d, scale %g, "
        "spread %d, lookahead %d, float32 bias %d, mask %d of %g, sinks %d, paged %d",
        shape->type, shape->batch, shape->heads, shape->kv_heads, shape->head_size, shape->value_size, shape->queries,
        shape->keys, test->layout, test->packed, test->cached, shape->cache.capacity, test->has_past, test->has_ranges,
        shape->rotary.pairs, shape->rotary.interleaved, test->positions, shape->causal, shape->window, shape->softcap,
        test->bias_axes, shape->scale, test->spread, shape->lookahead, shape->bias_is_float32, test->mask_axes,
        shape->mask_value, test->has_sinks, test->paged);
}
