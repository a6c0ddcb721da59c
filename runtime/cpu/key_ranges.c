#include "runtime/cpu/key_ranges.h"

#include <math.h>

enum { TASK_QUERIES = 64, STRETCH = 256 };

/* Scores reach tens of thousands in some models, so a term of -10000 is added like any other. */
static const double outweighs_any_score = -1e9;

typedef struct {
    const AttentionCall *attention;
    SeenKeys *ranges;
    int64_t parts; /* tasks for each row */
} Search;

typedef struct {
    int32_t plain, hidden;
} TermCounts;

/* Of a whole stretch, so that the loop is a vector one. */
static TermCounts count_terms(const float terms[STRETCH], float hiding)
{
    TermCounts counts = {0};
    for (int i = 0; i < STRETCH; i++) {
        counts.plain += terms[i] == 0;
        counts.hidden += terms[i] <= hiding;
    }
    return counts;
}

/* A query that has no key without a term may still weigh the hidden ones. */
static SeenKeys narrow(const AttentionCall *attention, int64_t row, int64_t query, SlotRange visible)
{
    const float hiding = (float)fmax(outweighs_any_score, -dtype_max(attention->description.dtype));
    float terms[STRETCH];
    SlotRange shown = {0, 0};
    int64_t plain = 0;
    for (int64_t slot = visible.begin; slot < visible.end; slot += STRETCH) {
        int64_t first = 0, end = part_at(slot, visible.end, STRETCH);
        attention_read_terms(attention, row, query, 0, (SlotRange){slot, slot + end}, terms);
        for (int64_t i = end; i < STRETCH; i++)
            terms[i] = hiding;
        TermCounts counts = count_terms(terms, hiding);
        if (counts.hidden == STRETCH)
            continue;
        while (terms[first] <= hiding)
            first++;
        while (terms[end - 1] <= hiding)
            end--;
        shown = (SlotRange){shown.end ? shown.begin : slot + first, slot + end};
        plain += counts.plain;
    }
    return plain ? (SeenKeys){shown, plain < shown.end - shown.begin} : (SeenKeys){visible, true};
}

static void search_part(const void *context, int64_t index, int worker)
{
    const Search *search = context;
    const AttentionDescription *d = &search->attention->description;
    int64_t row = index / search->parts, first = index % search->parts * TASK_QUERIES;
    const AttentionRow *r = &search->attention->rows[row];
    SeenKeys *ranges = search->ranges + row * d->queries;
    bool rows_are_alike = !d->bias.query_stride && !d->mask.query_stride;
    SlotRange before = {0, 0};
    for (int64_t query = first; query < first + part_at(first, r->queries, TASK_QUERIES); query++) {
        SlotRange visible = attention_visible_slots(d, r, query);
        bool repeats = rows_are_alike && query > first && visible.begin == before.begin && visible.end == before.end;
        ranges[query] = repeats ? ranges[query - 1] : narrow(search->attention, row, query, visible);
        before = visible;
    }
    (void)worker;
}

Status find_key_ranges(const Call *call, const AttentionCall *attention, const SeenKeys **ranges)
{
    const Cpu *cpu = call->backend;
    const AttentionDescription *d = &attention->description;
    bool has_terms = false;
    for (int64_t row = 0; row < d->batch; row++)
        has_terms |= attention_has_terms(attention, row);
    *ranges = NULL;
    if (!has_terms || d->bias.head_stride || d->mask.head_stride)
        return OK;
    int64_t count = d->batch * d->queries;
    Search search = {attention, (SeenKeys *)cpu_take(call, count * (int64_t)(sizeof(SeenKeys) / sizeof(float))),
                     parts_of(d->queries, TASK_QUERIES)};
    if (!search.ranges)
        return OUT_OF_MEMORY;
    thread_pool_run(cpu->threads, d->batch * search.parts, (double)count * (double)d->slots, search_part, &search);
    *ranges = search.ranges;
    return OK;
}

SeenKeys keys_seen_by(const AttentionCall *attention, const SeenKeys *ranges, int64_t row, int64_t query)
{
    const AttentionDescription *d = &attention->description;
    if (ranges)
        return ranges[row * d->queries + query];
    return (SeenKeys){attention_visible_slots(d, &attention->rows[row], query), attention_has_terms(attention, row)};
}
