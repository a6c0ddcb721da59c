/*
 * Fuses a BERT-like encoder and runs it on two sentences of different lengths.
 *
 *     cc examples/embed.c $(pkg-config --cflags --libs onnxfuse) -o embed
 *     ./embed models/demo/encoder.onnx fused.onnx
 */
#include <onnxfuse.h>
#include <stdio.h>

enum { BATCH = 2, TOKENS = 4, INPUTS = 3 };

static const int64_t shape[] = {BATCH, TOKENS};
static const int64_t ids[BATCH][TOKENS] = {{11, 25, 37, 12}, {11, 42, 12, 0}};
static const int64_t mask[BATCH][TOKENS] = {{1, 1, 1, 1}, {1, 1, 1, 0}};
static const int64_t segments[BATCH][TOKENS];

static const OnnxFuseTensor inputs[INPUTS] = {
    {"input_ids", ONNXFUSE_INT64, 2, shape, ids, ONNXFUSE_HOST},
    {"attention_mask", ONNXFUSE_INT64, 2, shape, mask, ONNXFUSE_HOST},
    {"token_type_ids", ONNXFUSE_INT64, 2, shape, segments, ONNXFUSE_HOST},
};

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL FUSED\n", argv[0]);
        return 2;
    }
    OnnxFuseError error;
    OnnxFuseReport *report = NULL;
    OnnxFuseSession *session = NULL;
    OnnxFuseOptions *options = onnxfuse_options_create();

    /* ONNXFUSE_OK is 0, so the first failure ends the chain. */
    int failed = onnxfuse_options_set(options, "require", "attention", &error) ||
                 onnxfuse_fuse(argv[1], argv[2], options, &report, &error) ||
                 onnxfuse_session_open(argv[2], options, &session, &error) ||
                 onnxfuse_session_run(session, inputs, INPUTS, ONNXFUSE_HOST, &error);
    if (failed) {
        fprintf(stderr, "%s\n", error.message);
    } else {
        const OnnxFuseTensor *hidden = onnxfuse_session_result(session, 0);
        printf("fused %s blocks\n", onnxfuse_report_field(report, "summary/fused_blocks"));
        printf("ran on %s\n", onnxfuse_session_device(session));
        printf("%s begins with %.4f\n", hidden->name, onnxfuse_tensor_element(hidden, 0));
    }

    onnxfuse_session_close(session);
    onnxfuse_report_destroy(report);
    onnxfuse_options_destroy(options);
    return failed;
}
