#ifndef TESTS_UNIT_SUITE_H
#define TESTS_UNIT_SUITE_H

#include <check.h>

/* Each test program defines these two; main.c runs them. */
extern const char suite_name[];
void add_tests(TCase *tests);

#endif
