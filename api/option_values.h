#ifndef API_OPTION_VALUES_H
#define API_OPTION_VALUES_H

/* Readers of the options' text. Each leaves its result alone on failure. */

#include "graph/arena.h"

#include <stdbool.h>
#include <stdint.h>

typedef VECTOR(const char *) Items;
typedef VECTOR(int64_t) Integers;

Status parse_switch(const char *text, bool *value, Error *err);
Status parse_integer(const char *text, int64_t least, int64_t most, int64_t *value, Error *err);
Status parse_int(const char *text, int least, int most, int *value, Error *err);
/* With a decimal point, whatever the locale. */
Status parse_float(const char *text, float least, float most, float *value, Error *err);
/* Appends the numbers between commas. Unlike the others, it may have appended some when it fails. */
Status parse_integers(Arena *arena, const char *text, int64_t least, int64_t most, Integers *values, Error *err);
/* The message of a failure lists the names. */
Status parse_choice(Arena *arena, const char *text, const char *const *names, int count, int *index, Error *err);
/* The parts between commas: one at least, and some may be empty. */
Items split_list(Arena *arena, const char *text);

#endif
