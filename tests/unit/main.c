#include "tests/unit/suite.h"

#include <stdlib.h>

/* Only a hang should reach this, even under a sanitizer on a busy machine. */
enum { TIMEOUT_SECONDS = 300 };

int main(void)
{
    Suite *suite = suite_create(suite_name);
    TCase *tests = tcase_create(suite_name);
    tcase_set_timeout(tests, TIMEOUT_SECONDS);
    add_tests(tests);
    suite_add_tcase(suite, tests);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
