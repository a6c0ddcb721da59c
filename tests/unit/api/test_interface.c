/* The public interface, as a C program sees it. */

#include "onnxfuse.h"
#include "tests/unit/suite.h"

#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char suite_name[] = "public interface";

static const char ENCODER[] = "models/demo/encoder.onnx", DECODER[] = "models/demo/decoder.onnx";

enum { INPUTS = 3, THREADS = 4, NEW_TOKENS = 4 };

static const int64_t shape[] = {2, 3}, ids[] = {5, 6, 7, 8, 9, 0}, mask[] = {1, 1, 1, 1, 1, 0}, segments[6];
static const OnnxFuseTensor feed[INPUTS] = {
    {"input_ids", ONNXFUSE_INT64, 2, shape, ids},
    {"attention_mask", ONNXFUSE_INT64, 2, shape, mask},
    {"token_type_ids", ONNXFUSE_INT64, 2, shape, segments},
};

static OnnxFuseOptions *options_with(const char *name, const char *value)
{
    OnnxFuseOptions *options = onnxfuse_options_create();
    ck_assert_int_eq(onnxfuse_options_set(options, "device", "cpu", NULL), ONNXFUSE_OK);
    ck_assert_int_eq(onnxfuse_options_set(options, name, value, NULL), ONNXFUSE_OK);
    return options;
}

/* The options are freed at once: a session must not depend on them. */
static OnnxFuseSession *open_encoder(void)
{
    OnnxFuseOptions *options = options_with("threads", "1");
    OnnxFuseSession *session;
    ck_assert_int_eq(onnxfuse_session_open(ENCODER, options, &session, NULL), ONNXFUSE_OK);
    onnxfuse_options_destroy(options);
    return session;
}

START_TEST(a_refused_option_changes_nothing)
{
    OnnxFuseOptions *options = options_with("skip", "norms");
    OnnxFuseError error;
    ck_assert_int_eq(onnxfuse_options_set(options, "skip", "qkv,nonsense", &error), ONNXFUSE_BAD_USAGE);
    ck_assert_ptr_nonnull(strstr(error.message, "skip: 'nonsense' is unknown"));
    ck_assert_int_eq(onnxfuse_options_set(options, "colour", "1", &error), ONNXFUSE_BAD_USAGE);
    ck_assert_ptr_nonnull(strstr(error.message, "sdpa_kernel"));

    OnnxFuseReport *report;
    ck_assert_int_eq(onnxfuse_fuse(DECODER, NULL, options, &report, &error), ONNXFUSE_OK);
    ck_assert_str_eq(error.message, "");
    ck_assert_str_eq(onnxfuse_report_field(report, "options/skip"), "[\"norms\"]");
    onnxfuse_report_destroy(report);
    onnxfuse_options_destroy(options);
}
END_TEST

START_TEST(a_report_is_read_by_path_and_survives_its_json)
{
    OnnxFuseReport *report, *parsed;
    ck_assert_int_eq(onnxfuse_inspect(DECODER, NULL, &report, NULL), ONNXFUSE_OK);
    ck_assert(!onnxfuse_report_was_stored(report));
    ck_assert_str_eq(onnxfuse_report_field(report, "summary/fused_blocks"), "2");
    ck_assert_str_eq(onnxfuse_report_field(report, "blocks/1/became"), "GroupQueryAttention");
    ck_assert_ptr_null(onnxfuse_report_field(report, "blocks/2/became"));
    ck_assert_ptr_null(onnxfuse_report_field(report, "version/more"));

    const char *json, *page, *same_page;
    ck_assert_int_eq(onnxfuse_report_render(report, ONNXFUSE_REPORT_JSON, &json, NULL), ONNXFUSE_OK);
    ck_assert_int_eq(onnxfuse_report_parse(json, &parsed, NULL), ONNXFUSE_OK);
    ck_assert_int_eq(onnxfuse_report_render(report, ONNXFUSE_REPORT_HTML, &page, NULL), ONNXFUSE_OK);
    ck_assert_int_eq(onnxfuse_report_render(parsed, ONNXFUSE_REPORT_HTML, &same_page, NULL), ONNXFUSE_OK);
    ck_assert(strcmp(page, same_page) == 0);
    ck_assert_int_eq(onnxfuse_report_render(report, (OnnxFuseReportFormat)-1, &page, NULL), ONNXFUSE_BAD_USAGE);
    onnxfuse_report_destroy(report);
    onnxfuse_report_destroy(parsed);
}
END_TEST

START_TEST(null_is_refused_or_ignored)
{
    OnnxFuseError error;
    OnnxFuseSession *session;
    ck_assert_int_eq(onnxfuse_fuse(NULL, NULL, NULL, NULL, &error), ONNXFUSE_BAD_USAGE);
    ck_assert_str_eq(error.message, "onnxfuse_fuse: input is NULL");
    ck_assert_int_eq(onnxfuse_session_open("absent.onnx", NULL, &session, NULL), ONNXFUSE_IO_ERROR);
    ck_assert_ptr_null(session);
    ck_assert_int_eq(onnxfuse_session_run(session, feed, INPUTS, ONNXFUSE_HOST, NULL), ONNXFUSE_BAD_USAGE);
    ck_assert_ptr_null(onnxfuse_session_result(session, 0));
    onnxfuse_session_close(NULL);
    onnxfuse_report_destroy(NULL);
    onnxfuse_options_destroy(NULL);
}
END_TEST

START_TEST(ports_and_results_are_described)
{
    OnnxFuseSession *session = open_encoder();
    const OnnxFusePort *port = onnxfuse_session_input(session, 0);
    ck_assert_str_eq(port->name, "input_ids");
    ck_assert_int_eq(port->shape[0], -1);
    ck_assert_str_eq(port->dim_names[0], "batch_size");
    ck_assert_ptr_null(onnxfuse_session_input(session, INPUTS));
    ck_assert_int_eq(onnxfuse_session_gpu(session), -1);

    ck_assert_int_eq(onnxfuse_session_run(session, feed, INPUTS, ONNXFUSE_DEVICE, NULL), ONNXFUSE_OK);
    const OnnxFuseTensor *hidden = onnxfuse_session_result(session, 0);
    int64_t count = shape[0] * shape[1] * hidden->shape[2];
    ck_assert_str_eq(hidden->name, onnxfuse_session_output(session, 0)->name);
    ck_assert_int_eq(hidden->memory, ONNXFUSE_HOST);
    ck_assert_uint_eq(onnxfuse_tensor_bytes(hidden), count * sizeof(float));
    ck_assert_double_eq(onnxfuse_tensor_element(hidden, count - 1), ((const float *)hidden->data)[count - 1]);
    ck_assert(isnan(onnxfuse_tensor_element(hidden, count)));
    onnxfuse_session_close(session);
}
END_TEST

static const int64_t negative[] = {2, -3}, huge[] = {INT64_MAX, INT64_MAX};
static const OnnxFuseTensor malformed[] = {
    {NULL, ONNXFUSE_INT64, 2, shape, ids},
    {"input_ids", (OnnxFuseType)99, 2, shape, ids},
    {"input_ids", ONNXFUSE_INT64, -1, shape, ids},
    {"input_ids", ONNXFUSE_INT64, 99, shape, ids},
    {"input_ids", ONNXFUSE_INT64, 2, NULL, ids},
    {"input_ids", ONNXFUSE_INT64, 2, negative, ids},
    {"input_ids", ONNXFUSE_INT64, 2, huge, ids},
    {"input_ids", ONNXFUSE_INT64, 2, shape, NULL},
    {"input_ids", ONNXFUSE_INT64, 2, shape, (const char *)ids + 1},
    {"input_ids", ONNXFUSE_INT64, 2, shape, ids, ONNXFUSE_DEVICE},
};

START_TEST(a_malformed_tensor_is_refused_and_the_session_goes_on)
{
    OnnxFuseSession *session = open_encoder();
    OnnxFuseTensor inputs[INPUTS] = {malformed[_i], feed[1], feed[2]};
    ck_assert_int_eq(onnxfuse_session_run(session, inputs, INPUTS, ONNXFUSE_HOST, NULL), ONNXFUSE_BAD_INPUT);
    ck_assert_ptr_null(onnxfuse_session_result(session, 0));
    ck_assert_int_eq(onnxfuse_session_run(session, feed, INPUTS, ONNXFUSE_HOST, NULL), ONNXFUSE_OK);
    onnxfuse_session_close(session);
}
END_TEST

typedef struct {
    const OnnxFuseOptions *options;
    bool succeeded;
    double first_value;
    int64_t tokens[NEW_TOKENS];
    size_t token_count;
} Worker;

static int keep_token(void *context, size_t row, int64_t token)
{
    (void)row;
    Worker *worker = context;
    worker->tokens[worker->token_count++] = token;
    return worker->token_count == NEW_TOKENS;
}

static OnnxFuseSession *fuse_and_open(const char *model, const OnnxFuseOptions *options)
{
    char path[] = "/tmp/onnx-fuse-test-XXXXXX";
    close(mkstemp(path));
    OnnxFuseSession *session = NULL;
    if (onnxfuse_fuse(model, path, options, NULL, NULL) == ONNXFUSE_OK)
        onnxfuse_session_open(path, options, &session, NULL);
    unlink(path);
    return session;
}

static void *use_everything(void *context)
{
    Worker *worker = context;
    const OnnxFusePrompt prompt = {ids, 3};
    OnnxFuseSession *encoder = fuse_and_open(ENCODER, worker->options);
    OnnxFuseSession *decoder = fuse_and_open(DECODER, worker->options);
    worker->succeeded =
        onnxfuse_session_run(encoder, feed, INPUTS, ONNXFUSE_HOST, NULL) == ONNXFUSE_OK &&
        onnxfuse_session_generate(decoder, &prompt, 1, worker->options, keep_token, worker, NULL, NULL) == ONNXFUSE_OK;
    worker->first_value = onnxfuse_tensor_element(onnxfuse_session_result(encoder, 0), 0);
    onnxfuse_session_close(encoder);
    onnxfuse_session_close(decoder);
    return NULL;
}

/* `make test` runs this under ThreadSanitizer too. */
START_TEST(threads_fuse_and_run_at_once)
{
    OnnxFuseOptions *options = options_with("threads", "2");
    Worker alone = {options}, workers[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i] = alone;
        ck_assert_int_eq(pthread_create(&threads[i], NULL, use_everything, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    use_everything(&alone);
    for (int i = 0; i < THREADS; i++) {
        ck_assert(workers[i].succeeded);
        ck_assert_uint_eq(workers[i].token_count, NEW_TOKENS);
        ck_assert_double_eq(workers[i].first_value, alone.first_value);
        ck_assert_mem_eq(workers[i].tokens, alone.tokens, sizeof alone.tokens);
    }
    onnxfuse_options_destroy(options);
}
END_TEST

typedef struct {
    OnnxFuseSession *origin, *own;
    double value;
} Sharer;

static void *share_and_run(void *context)
{
    Sharer *sharer = context;
    if (!sharer->own)
        onnxfuse_session_share(sharer->origin, &sharer->own, NULL);
    for (int i = 0; i < 3; i++)
        if (onnxfuse_session_run(sharer->own, feed, INPUTS, ONNXFUSE_HOST, NULL) == ONNXFUSE_OK)
            sharer->value += onnxfuse_tensor_element(onnxfuse_session_result(sharer->own, 0), 0);
    return NULL;
}

/* No weight is packed yet when the threads start, and the origin is one of those that run. */
START_TEST(shared_handles_run_at_once_and_outlast_their_origin)
{
    OnnxFuseSession *origin = open_encoder();
    Sharer sharers[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        sharers[i] = (Sharer){origin, i == 0 ? origin : NULL};
        ck_assert_int_eq(pthread_create(&threads[i], NULL, share_and_run, &sharers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    onnxfuse_session_close(origin);
    for (int i = 1; i < THREADS; i++) {
        ck_assert(sharers[i].value != 0 && sharers[i].value == sharers[0].value);
        ck_assert_int_eq(onnxfuse_session_run(sharers[i].own, feed, INPUTS, ONNXFUSE_HOST, NULL), ONNXFUSE_OK);
        onnxfuse_session_close(sharers[i].own);
    }
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, shared_handles_run_at_once_and_outlast_their_origin);
    tcase_add_test(tests, a_refused_option_changes_nothing);
    tcase_add_test(tests, a_report_is_read_by_path_and_survives_its_json);
    tcase_add_test(tests, null_is_refused_or_ignored);
    tcase_add_test(tests, ports_and_results_are_described);
    tcase_add_loop_test(tests, a_malformed_tensor_is_refused_and_the_session_goes_on, 0,
                        sizeof malformed / sizeof *malformed);
    tcase_add_test(tests, threads_fuse_and_run_at_once);
}
