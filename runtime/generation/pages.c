#include "runtime/generation/pages.h"

#include "runtime/pool.h"

#include <stdlib.h>
#include <string.h>

struct Page {
    void *memory;
    int64_t users;
    int64_t filled; /* the published tokens; it is in the tree unless that is 0 */
    int64_t tokens[PAGE_TOKENS];
    PageChildren children;
    LIST_ENTRY(Page) among_siblings;
    TAILQ_ENTRY(Page) among_idle;
};

void pages_open(PagePool *pool, size_t page_bytes, int64_t limit, int64_t idle_limit)
{
    *pool = (PagePool){page_bytes, limit, idle_limit};
    TAILQ_INIT(&pool->by_age);
}

static void destroy(Page *page)
{
    side_release(NULL, page->memory);
    free(page);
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
        destroy(evict_oldest(pool)); // NOLINT(clang-analyzer-unix.Malloc): it misses that TAILQ_REMOVE moves the head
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
        destroy(page);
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

static Page *blank_page(PagePool *pool)
{
    Page *page = pool->used + pool->idle < pool->limit ? calloc(1, sizeof *page) : NULL;
    if (page && side_allocate(NULL, pool->page_bytes, &page->memory, &(Error){0}) == OK)
        return page;
    free(page);
    page = pool->idle > 0 ? evict_oldest(pool) : NULL;
    if (page)
        page->filled = 0;
    return page;
}

bool pages_extend(PagePool *pool, PageList *list, int64_t tokens)
{
    if (pages_for(tokens) - (int64_t)list->pages.count > pool->limit - pool->used)
        return false;
    while ((int64_t)list->pages.count < pages_for(tokens)) {
        reserve_entry(list);
        Page *page = blank_page(pool);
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
    hold(pool, source);
    Page *copy = blank_page(pool);
    if (copy) {
        memcpy(copy->memory, source->memory, pool->page_bytes);
        append(pool, list, copy);
    }
    let_go(pool, source);
    return copy;
}

bool pages_find(PagePool *pool, PageList *list, const int64_t *tokens, int64_t count, int64_t *held)
{
    int64_t common;
    Page *page;
    for (*held = 0;
         (page = best_match(pool, list, tokens + *held, count - 1 - *held, &common)) && common == PAGE_TOKENS;
         *held += PAGE_TOKENS) {
        reserve_entry(list);
        append(pool, list, page);
    }
    bool has_room = pages_for(count) - (int64_t)list->pages.count <= pool->limit - pool->used;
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
    for (int64_t i = pages_for(count); i-- > 0 && list->pages.items[i]->filled < PAGE_TOKENS;) {
        Page *page = list->pages.items[i];
        if (page->filled == 0)
            LIST_INSERT_HEAD(children_after(pool, list, (size_t)i), page, among_siblings);
        int64_t left = count - i * PAGE_TOKENS;
        page->filled = left < PAGE_TOKENS ? left : PAGE_TOKENS;
        memcpy(page->tokens, tokens + i * PAGE_TOKENS, (size_t)page->filled * sizeof *tokens);
    }
}

void pages_release(PagePool *pool, PageList *list)
{
    while (list->pages.count > 0)
        let_go(pool, list->pages.items[--list->pages.count]);
    list->memory.count = 0;
    keep_idle(pool, pool->idle_limit);
}
