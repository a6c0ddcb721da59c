#include "runtime/generation/pages.h"

#include <stdlib.h>
#include <string.h>

enum { FEWEST_TOKENS_WORTH_A_WAIT = 32 };

/* On a device one allocation takes as long as a step, so it brings several pages. */
enum { FEWEST_IN_SLAB = 4, GROWTH_DIVISOR = 4, MOST_SLAB_BYTES = 1 << 30 };

typedef struct {
    void *memory;
    int64_t pages, blank;
} Slab;

struct Page {
    Slab *slab;
    void *memory;
    int64_t users;
    int64_t filled; /* the published tokens; it is in the tree unless that is 0 */
    PageChildren children;
    LIST_ENTRY(Page) among_siblings;
    TAILQ_ENTRY(Page) among_idle;
    int64_t tokens[];
};

void pages_open(PagePool *pool, Session *session)
{
    *pool = (PagePool){session, .page_tokens = session_page_tokens(session)};
    TAILQ_INIT(&pool->by_age);
}

/* There, to free a page or to copy one is to wait for all that runs. */
static bool is_on_device(const PagePool *pool)
{
    return session_device(pool->session) != DEVICE_CPU;
}

static size_t page_size(const PagePool *pool)
{
    return sizeof(Page) + (size_t)pool->page_tokens * sizeof(int64_t);
}

/* A slab's pages follow it. */
static Page *page_in(const PagePool *pool, Slab *slab, int64_t index)
{
    return (Page *)((char *)(slab + 1) + (size_t)index * page_size(pool));
}

static void make_blank(PagePool *pool, Page *page)
{
    page->filled = 0;
    page->slab->blank++; // NOLINT(clang-analyzer-unix.Malloc): a slab is freed only once all its pages are blank
    LIST_INSERT_HEAD(&pool->blank, page, among_siblings);
}

static bool add_slab(PagePool *pool, int64_t count)
{
    Slab *slab = calloc(1, sizeof *slab + (size_t)count * page_size(pool));
    if (!slab || session_allocate(pool->session, (size_t)count * pool->page_bytes, &slab->memory, &(Error){0}) != OK) {
        free(slab);
        return false;
    }
    pool->allocated += slab->pages = count;
    while (count-- > 0) {
        Page *page = page_in(pool, slab, count);
        *page = (Page){slab, (char *)slab->memory + (size_t)count * pool->page_bytes};
        make_blank(pool, page);
    }
    return true;
}

static bool grow(PagePool *pool, int64_t wanted)
{
    int64_t count = wanted + pool->allocated / GROWTH_DIVISOR + FEWEST_IN_SLAB;
    int64_t fitting = MOST_SLAB_BYTES / (int64_t)(pool->page_bytes + 1), left = pool->limit - pool->allocated;
    count = count < fitting ? count : fitting;
    count = count < left ? count : left;
    return (is_on_device(pool) && count > 1 && add_slab(pool, count)) || (left > 0 && add_slab(pool, 1));
}

static void free_if_blank(PagePool *pool, Slab *slab)
{
    if (slab->blank < slab->pages)
        return;
    for (int64_t i = 0; i < slab->pages; i++)
        LIST_REMOVE(page_in(pool, slab, i), among_siblings);
    pool->allocated -= slab->pages;
    session_release(pool->session, slab->memory);
    free(slab);
}

static void destroy(PagePool *pool, Page *page)
{
    make_blank(pool, page);
    free_if_blank(pool, page->slab);
}

static Page *evict_oldest(PagePool *pool)
{
    Page *page = TAILQ_FIRST(&pool->by_age);
    TAILQ_REMOVE(&pool->by_age, page, among_idle);
    LIST_REMOVE(page, among_siblings);
    pool->idle--;
    return page;
}

static void keep_idle(PagePool *pool, int64_t count)
{
    while (pool->idle > count)
        destroy(pool, evict_oldest(pool)); // NOLINT(clang-analyzer-unix.Malloc): TAILQ_REMOVE moves the head
}

void pages_trim(PagePool *pool)
{
    keep_idle(pool, 0);
}

static void hold(PagePool *pool, Page *page)
{
    if (page->users++ > 0)
        return;
    pool->used++;
    if (page->filled > 0) {
        TAILQ_REMOVE(&pool->by_age, page, among_idle);
        pool->idle--;
    }
}

static void let_go(PagePool *pool, Page *page)
{
    if (--page->users > 0)
        return;
    pool->used--;
    if (page->filled == 0) {
        destroy(pool, page);
        return;
    }
    TAILQ_INSERT_TAIL(&pool->by_age, page, among_idle);
    pool->idle++;
}

/* First, so that a failed allocation of the arena loses no page. */
static void reserve_entry(PageList *list)
{
    VECTOR_PUSH(list->arena, list->pages, NULL);
    list->pages.count--;
    VECTOR_PUSH(list->arena, list->memory, NULL);
    list->memory.count--;
}

static void append(PagePool *pool, PageList *list, Page *page)
{
    hold(pool, page);
    list->pages.items[list->pages.count++] = page;
    list->memory.items[list->memory.count++] = page->memory;
}

/* `wanted` counts it and those that will follow at once. */
static Page *blank_page(PagePool *pool, int64_t wanted)
{
    if (LIST_EMPTY(&pool->blank) && (pool->idle > pool->idle_limit || !grow(pool, wanted)) && pool->idle > 0)
        make_blank(pool, evict_oldest(pool));
    Page *page = LIST_FIRST(&pool->blank);
    if (page) {
        LIST_REMOVE(page, among_siblings);
        page->slab->blank--;
    }
    return page;
}

bool pages_extend(PagePool *pool, PageList *list, int64_t tokens)
{
    if (pages_for(pool, tokens) - (int64_t)list->pages.count > pool->limit - pool->used)
        return false;
    while ((int64_t)list->pages.count < pages_for(pool, tokens)) {
        reserve_entry(list);
        Page *page = blank_page(pool, pages_for(pool, tokens) - (int64_t)list->pages.count);
        if (!page)
            return false;
        append(pool, list, page);
    }
    return true;
}

static PageChildren *children_after(PagePool *pool, const PageList *list, size_t count)
{
    return count > 0 ? &list->pages.items[count - 1]->children : &pool->roots;
}

/* The next page that has the most of these tokens at its start. */
static Page *best_match(PagePool *pool, const PageList *list, const int64_t *tokens, int64_t count, int64_t *common)
{
    Page *best = NULL, *page;
    *common = 0;
    LIST_FOREACH(page, children_after(pool, list, list->pages.count), among_siblings)
    {
        int64_t same = 0;
        while (same < page->filled && same < count && page->tokens[same] == tokens[same])
            same++;
        if (same > *common) {
            best = page;
            *common = same;
        }
    }
    return best;
}

/* A page that nobody else writes is continued, and any other is copied. */
static bool take_part(PagePool *pool, PageList *list, Page *source, int64_t common)
{
    reserve_entry(list);
    if (source->users == 0 && common == source->filled) {
        append(pool, list, source);
        return true;
    }
    if (is_on_device(pool) && common < FEWEST_TOKENS_WORTH_A_WAIT)
        return false;
    hold(pool, source);
    Page *copy = blank_page(pool, 1);
    bool is_copied =
        copy && session_copy(pool->session, copy->memory, source->memory, pool->page_bytes, &(Error){0}) == OK;
    if (copy)
        append(pool, list, copy);
    let_go(pool, source);
    return is_copied;
}

bool pages_find(PagePool *pool, PageList *list, const int64_t *tokens, int64_t count, int64_t *held)
{
    int64_t common;
    Page *page;
    for (*held = 0;
         (page = best_match(pool, list, tokens + *held, count - 1 - *held, &common)) && common == pool->page_tokens;
         *held += pool->page_tokens) {
        reserve_entry(list);
        append(pool, list, page);
    }
    bool has_room = pages_for(pool, count) - (int64_t)list->pages.count <= pool->limit - pool->used;
    if (has_room && page && take_part(pool, list, page, common))
        *held += common;
    if (has_room && pages_extend(pool, list, count))
        return true;
    pages_release(pool, list);
    *held = 0;
    return false;
}

void pages_publish(PagePool *pool, const PageList *list, const int64_t *tokens, int64_t count)
{
    for (int64_t i = pages_for(pool, count); i-- > 0 && list->pages.items[i]->filled < pool->page_tokens;) {
        Page *page = list->pages.items[i];
        if (page->filled == 0)
            LIST_INSERT_HEAD(children_after(pool, list, (size_t)i), page, among_siblings);
        int64_t left = count - i * pool->page_tokens;
        page->filled = left < pool->page_tokens ? left : pool->page_tokens;
        memcpy(page->tokens, tokens + i * pool->page_tokens, (size_t)page->filled * sizeof *tokens);
    }
}

void pages_release(PagePool *pool, PageList *list)
{
    while (list->pages.count > 0)
        let_go(pool, list->pages.items[--list->pages.count]);
    list->memory.count = 0;
    if (!is_on_device(pool))
        keep_idle(pool, pool->idle_limit);
}
