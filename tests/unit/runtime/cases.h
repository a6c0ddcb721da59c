#ifndef TESTS_UNIT_RUNTIME_CASES_H
#define TESTS_UNIT_RUNTIME_CASES_H

/* One list for two tests: without a GPU that each case gets its launches, and with one that they give the CPU's result.
 */

typedef struct {
    const char *launches; /* their kernels in order, as a profile names them but for "attention" */
    const char *script;
    const char *on_hopper; /* the launches there, if they differ */
} OperatorCase;

extern const OperatorCase operator_cases[];
extern const int operator_case_count;

#endif
