/* Seeded shapes and features for the attention kernels. */
#ifndef TESTS_GPU_ATTENTION_CASES_H
#define TESTS_GPU_ATTENTION_CASES_H

#include "tests/gpu/attention/buffers.h"

enum { MAX_TEST_BATCH = 80 };

typedef enum {
    FAMILY_PREFILL, /* lengths around the tile edges */
    FAMILY_BANDED,  /* long rows under a narrow window */
    FAMILY_BLOCKED, /* long rows under a mask of blocks that all heads share */
    FAMILY_DECODE,  /* a few queries, and up to thousands of keys */
    FAMILY_CROWDED, /* more tiles than the GPU has multiprocessors */
    FAMILY_ODD,     /* head sizes and alignments that rule out tensor cores */
    FAMILY_PLAIN,   /* no padding, window, softcap or bias */
} Family;

typedef enum { LAYOUT_TOKENS_FIRST, LAYOUT_HEADS_FIRST, LAYOUT_JOINED } Layout;
typedef enum { POSITIONS_SLOTS, POSITIONS_TABLE_PER_ROW, POSITIONS_GIVEN, POSITIONS_STARTS } Positions;
/* The axes along which a bias or a mask varies. */
enum { BIAS_BATCH = 1, BIAS_HEAD = 2, BIAS_QUERY = 4, BIAS_KEY = 8 };

typedef struct {
    AttentionArgs shape; /* sizes and attributes only */
    Layout layout;
    Positions positions;
    bool packed, cached, paged, has_past, has_ranges;
    bool overflows;           /* some rows have more tokens than the cache has room for */
    bool clears_slots;        /* the kernel may write zeros to unused slots */
    int block;                /* if not 0, the terms hide the keys outside a query's block of this size */
    int bias_axes, mask_axes; /* 0 for none */
    bool has_sinks;
    int misaligned; /* elements before the first query */
    int spread;     /* the scores' standard deviation, roughly */
} Case;

Case draw_case(Random *random, Family family, bool with_float32);
/* Favours 0, 1, `most` and the lengths beside a tile's edge. */
int draw_length(Random *random, int most);
void describe_case(const Case *test, char *text, size_t size);

#endif
