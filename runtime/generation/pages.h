#ifndef RUNTIME_GENERATION_PAGES_H
#define RUNTIME_GENERATION_PAGES_H

/*
 * A page holds all layers' keys and values for some tokens. Pages whose tokens were published form a tree, in
 * which a later text finds those that it begins with. They stay after their last user, until room is needed.
 */

#include "graph/arena.h"
#include "runtime/session.h"

#include <sys/queue.h>

typedef struct Page Page;
typedef LIST_HEAD(PageChildren, Page) PageChildren;

typedef struct {
    Session *session; /* on whose device they lie */
    size_t page_bytes;
    int64_t page_tokens;
    int64_t limit, idle_limit; /* in pages */
    int64_t used, idle;
    PageChildren roots;
    PageChildren blank; /* in slabs that have other pages in use */
    int64_t allocated;
    TAILQ_HEAD(, Page) by_age; /* the idle ones; a page comes before its parent */
} PagePool;

/* Those of one text, in order. */
typedef struct {
    Arena *arena;
    VECTOR(Page *) pages;
    VECTOR(void *) memory;
} PageList;

static inline int64_t pages_for(const PagePool *pool, int64_t tokens)
{
    return (tokens + pool->page_tokens - 1) / pool->page_tokens;
}

/* The pool must not move afterwards. Its limits are still to be set. */
void pages_open(PagePool *pool, Session *session);
/* Frees the idle pages. */
void pages_trim(PagePool *pool);

/* Gives the list room for that many tokens. False if the limit or the machine's memory stands against it. */
bool pages_extend(PagePool *pool, PageList *list, int64_t tokens);
/*
 * The same for an empty list and a text, of which `held` tokens are then in the pages already. The last token is never
 * among them, since its logits are needed. After a failure the list is still empty.
 */
bool pages_find(PagePool *pool, PageList *list, const int64_t *tokens, int64_t count, int64_t *held);
/* Lets others find the first `count` tokens, which the pages now hold. */
void pages_publish(PagePool *pool, const PageList *list, const int64_t *tokens, int64_t count);
void pages_release(PagePool *pool, PageList *list);

#endif
