#ifndef TESTS_UNIT_GENERATION_DEMO_H
#define TESTS_UNIT_GENERATION_DEMO_H

/* A demo model in a CPU session, with names that tell nothing. */

#include "runtime/generation/decoder.h"
#include "tests/unit/suite.h"

enum { DEMO_POSITIONS = 2048 };

typedef struct {
    Arena *arena;
    Roles roles;
    Session *session;
    const Decoder *decoder;
    Error err;
} Demo;

/* `name` is "decoder" or "encoder". Destroy the arena afterwards. */
Demo demo_open(const char *name, bool fused);
/* With rotary tables of this many rows; 0 leaves the model unfused. */
Demo demo_open_fused(const char *name, int64_t positions);

#define ASSERT_DONE(demo, step) ck_assert_msg((step) == OK, "%s", (demo).err.message)

#endif
