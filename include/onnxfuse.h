/*
 * libonnxfuse: fuses the attention of ONNX models, and runs them on an NVIDIA GPU or the CPU.
 *
 * Build with `pkg-config --cflags --libs onnxfuse`.
 *
 * Errors     A function that can fail returns a status and, unless `error` is NULL, describes the cause there. The
 *            library never prints, exits or aborts, and a handle stays usable after an error.
 * Threads    There is no global state. A handle belongs to one thread at a time, and different handles may be used at
 *            once. Options that nobody changes may be shared.
 * Memory     Each handle has a function that frees it and takes NULL. Whatever a function returns through a pointer to
 *            const belongs to the handle that it came from. Strings end with NUL.
 * Releases   Later ones keep every name, number and layout here. They may add functions, options, members of an enum,
 *            and fields at the end of the structs that only the library allocates.
 */
#ifndef ONNXFUSE_H
#define ONNXFUSE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ONNXFUSE_VERSION "0.1.0"
#define ONNXFUSE_API __attribute__((visibility("default")))

/* The library's version, which may be later than this header's. */
ONNXFUSE_API const char *onnxfuse_version(void);
/* The back ends that are installed: "cpu" or "cpu, cuda". Whether there is a GPU shows when a session opens. */
ONNXFUSE_API const char *onnxfuse_back_ends(void);

/* ---- Errors ---- */

typedef enum {
    ONNXFUSE_OK = 0,
    ONNXFUSE_BAD_MODEL = 1,     /* the file is no valid ONNX model */
    ONNXFUSE_BAD_INPUT = 2,     /* a tensor has the wrong name, type, shape or values */
    ONNXFUSE_BAD_USAGE = 3,     /* an option or argument is wrong */
    ONNXFUSE_UNSUPPORTED = 4,   /* valid, but beyond what the library implements */
    ONNXFUSE_NOT_MET = 5,       /* the option `require` or `verify` failed */
    ONNXFUSE_IO_ERROR = 6,      /* a file cannot be read or written */
    ONNXFUSE_OUT_OF_MEMORY = 7, /* on the host or the GPU */
    ONNXFUSE_DEVICE_ERROR = 8,  /* there is no GPU, or it failed */
} OnnxFuseStatus;

enum { ONNXFUSE_MESSAGE_CAPACITY = 1024 };

typedef struct {
    OnnxFuseStatus status;
    char message[ONNXFUSE_MESSAGE_CAPACITY]; /* one line, without control characters */
} OnnxFuseError;

/* ---- Options ---- */

/* One set serves every function; each reads the options that concern it. NULL stands for the defaults. */
typedef struct OnnxFuseOptions OnnxFuseOptions;

/* Returns NULL if there is no memory. */
ONNXFUSE_API OnnxFuseOptions *onnxfuse_options_create(void);
ONNXFUSE_API void onnxfuse_options_destroy(OnnxFuseOptions *options);

/*
 * Sets an option from text. An unknown name or a bad value is ONNXFUSE_BAD_USAGE, and changes nothing. A switch takes
 * "1" or "0". A list takes items between commas, and adds them to those set before. Defaults come first.
 *
 * Fusing
 *   target          bundled, ort-cuda, ort-cpu or onnx: the engine that the result is for
 *   dtype           keep, fp16 or bf16: the type of the weights, the activations and the cache
 *   max_positions   131072: the positions that rotary tables cover
 *   skip            list of attention, qkv, rotary, padding and norms: fusions to leave out
 *   remove_padding  switch: for ort-cpu and onnx, run an encoder's token-wise nodes on its real tokens
 *   require         list of the same: fail with ONNXFUSE_NOT_MET where one of these is declined
 *   dump            a new file, which gets a listing of the graph after each pass
 *   external_data   switch: put the weights in OUTPUT.data even if they would fit in the model
 *   verify          switch: compare the result with the original, on the CPU unless `device` is cuda
 *   inputs          a folder of tensors to verify on, in place of made-up ones
 *
 * Sessions
 *   device          auto, cpu or cuda; auto:N and cuda:N take GPU number N
 *   threads         0, for one on each core
 *   sdpa_kernel     the attention kernels allowed: flash, efficient, cudnn and math, or ONNX Runtime's bit set
 *   kernel_info     switch: send a message that names the kernel of each attention node
 *   profile         switch: time each operator; see onnxfuse_session_profile
 *   tf32            switch: let float32 products on a GPU round their factors to 10 bits, which is several times faster
 *   gpu_memory      0, for no limit: the MiB that weights, caches and activations may take on the GPU
 *   replay          1: capture runs as CUDA graphs. Set 0 if another thread may synchronize the whole device
 *
 * Sessions that generate
 *   encoder         a model that runs once for each request, and whose first output the decoder attends to
 *   first_step      a model that takes the prompt, where the decoder needs a past (Optimum's decoder_model.onnx)
 *   port            list of NAME=ROLE, for a port whose role the graph does not prove; see docs/generation.md
 *   cache_tokens    0, for half of the host's or the GPU's memory: the most tokens that all requests may hold
 *
 * Generating, for each request
 *   max_new_tokens  64, for each prompt
 *   temperature     0, which takes the likeliest token; 1 if only top_k or top_p is set
 *   top_k           0, for all: draw from this many of the likeliest tokens
 *   top_p           1: draw from the fewest tokens that hold this share of the probability
 *   stop            list of token ids that end a prompt's text
 *   seed            0: of the draws, and of a benchmark's inputs
 *   variant         0: requests with the same prompt and seed draw differently if this differs
 *   source          list of the encoder's token ids
 *   request_inputs  a folder of further inputs, as for onnxfuse_session_run_files
 *   repetition_penalty  1: divides the positive logits of tokens that the text has, and multiplies the negative ones
 *   log_probabilities   switch: give each token's, by the model's own logits
 *
 * Benchmarks, where a size that is not set is the model's fixed one or a small default
 *   batch           the rows of a run
 *   length          the new tokens in each row: N, or MIN:MAX for a ragged batch
 *   lengths         list of exactly these, one for each row
 *   context         the tokens that are in the cache already
 *   stream          switch: draw new lengths for each run
 *   runs            as many as take about a second
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_options_set(OnnxFuseOptions *options, const char *name, const char *value,
                                                 OnnxFuseError *error);

/* Called during long work. The stage "writing" counts bytes; "verifying" has a total of 0, which means unknown. */
typedef void OnnxFuseProgressHandler(void *context, const char *stage, uint64_t done, uint64_t total);
ONNXFUSE_API void onnxfuse_options_on_progress(OnnxFuseOptions *options, OnnxFuseProgressHandler *handler,
                                               void *context);

typedef enum {
    ONNXFUSE_MESSAGE_WARNING = 0,     /* something runs slower than the caller may expect */
    ONNXFUSE_MESSAGE_KERNEL_INFO = 1, /* asked for by `kernel_info` or ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO=1 */
} OnnxFuseMessageKind;

/* Called with one line, on the thread that uses the session, for as long as that is open. */
typedef void OnnxFuseMessageHandler(void *context, OnnxFuseMessageKind kind, const char *message);
ONNXFUSE_API void onnxfuse_options_on_message(OnnxFuseOptions *options, OnnxFuseMessageHandler *handler, void *context);

/* ---- Fusing ---- */

typedef struct OnnxFuseReport OnnxFuseReport;

/*
 * Fuses the model in the file `input` and writes it, with its report, to `output`, which may be the same path, or NULL
 * to write nothing. After a failure an earlier output is as it was. Unless `report` is NULL it receives a report on
 * ONNXFUSE_OK and on ONNXFUSE_NOT_MET, and NULL otherwise.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_fuse(const char *input, const char *output, const OnnxFuseOptions *options,
                                          OnnxFuseReport **report, OnnxFuseError *error);

/* Gives the report that a fused model carries. On any other model it is onnxfuse_fuse without an output. */
ONNXFUSE_API OnnxFuseStatus onnxfuse_inspect(const char *model, const OnnxFuseOptions *options, OnnxFuseReport **report,
                                             OnnxFuseError *error);

/*
 * Runs two model files on the same inputs and compares them as the option `verify` does. `other` may come from any
 * tool, and have another float type or be quantised. It reads the options `inputs`, `device` and `threads`. A
 * difference is ONNXFUSE_NOT_MET, and different interfaces are ONNXFUSE_BAD_INPUT. `report` is as in onnxfuse_fuse, but
 * holds only the verification.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_verify(const char *original, const char *other, const OnnxFuseOptions *options,
                                            OnnxFuseReport **report, OnnxFuseError *error);

/* ---- Reports ---- */

typedef enum {
    ONNXFUSE_REPORT_TEXT = 0,
    ONNXFUSE_REPORT_COLOURED_TEXT = 1, /* with a terminal's escape codes */
    ONNXFUSE_REPORT_JSON = 2,          /* as report.schema.json describes it */
    ONNXFUSE_REPORT_HTML = 3,          /* one page that works offline */
} OnnxFuseReportFormat;

/* Makes a report from its JSON form. */
ONNXFUSE_API OnnxFuseStatus onnxfuse_report_parse(const char *json, OnnxFuseReport **report, OnnxFuseError *error);
ONNXFUSE_API void onnxfuse_report_destroy(OnnxFuseReport *report);

/* 1 if the report was stored in a model, 0 if it was made just now. */
ONNXFUSE_API int onnxfuse_report_was_stored(const OnnxFuseReport *report);

/*
 * One field of the JSON form, by a path such as "summary/fused_blocks" or "blocks/0/became": a string as it is, and
 * anything else as JSON. NULL if there is no such field.
 */
ONNXFUSE_API const char *onnxfuse_report_field(OnnxFuseReport *report, const char *path);

ONNXFUSE_API OnnxFuseStatus onnxfuse_report_render(OnnxFuseReport *report, OnnxFuseReportFormat format,
                                                   const char **text, OnnxFuseError *error);
/* Replaces the file whole, or leaves it as it was. */
ONNXFUSE_API OnnxFuseStatus onnxfuse_report_save(OnnxFuseReport *report, OnnxFuseReportFormat format, const char *path,
                                                 OnnxFuseError *error);

/* ---- Tensors ---- */

/* Element types, numbered as in ONNX. A model's port may have any other of ONNX's numbers. */
typedef enum {
    ONNXFUSE_FLOAT32 = 1,
    ONNXFUSE_UINT8 = 2,
    ONNXFUSE_INT8 = 3,
    ONNXFUSE_UINT16 = 4,
    ONNXFUSE_INT16 = 5,
    ONNXFUSE_INT32 = 6,
    ONNXFUSE_INT64 = 7,
    ONNXFUSE_BOOL = 9,
    ONNXFUSE_FLOAT16 = 10,
    ONNXFUSE_FLOAT64 = 11,
    ONNXFUSE_UINT32 = 12,
    ONNXFUSE_UINT64 = 13,
    ONNXFUSE_BFLOAT16 = 16,
} OnnxFuseType;

typedef enum { ONNXFUSE_HOST = 0, ONNXFUSE_DEVICE = 1 } OnnxFuseMemory;

/* Describes elements that lie densely in row-major order, aligned to their size. It owns nothing. */
typedef struct {
    const char *name;
    OnnxFuseType type;
    int rank;
    const int64_t *shape;
    const void *data;
    OnnxFuseMemory memory;
} OnnxFuseTensor;

/* "float32", "int64" and so on. */
ONNXFUSE_API const char *onnxfuse_type_name(OnnxFuseType type);
/* The bytes that the elements take. */
ONNXFUSE_API size_t onnxfuse_tensor_bytes(const OnnxFuseTensor *tensor);
/* One element of a tensor on the host, by its flat index; NaN if there is none. */
ONNXFUSE_API double onnxfuse_tensor_element(const OnnxFuseTensor *tensor, int64_t index);

/* ---- Sessions ---- */

typedef struct OnnxFuseSession OnnxFuseSession;

/* An input or output as the model declares it. */
typedef struct {
    const char *name;
    OnnxFuseType type;
    int rank;                     /* -1 if it is not declared */
    const int64_t *shape;         /* -1 for a size that is not fixed */
    const char *const *dim_names; /* NULL for an axis without a name */
    int is_optional;              /* an input with a default */
} OnnxFusePort;

/*
 * Opens a fused model or any other. Its files stay mapped: once one is overwritten in place, runs are
 * ONNXFUSE_IO_ERROR. A forked child may use a session on the CPU, and may only close one on a GPU.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_open(const char *model, const OnnxFuseOptions *options,
                                                  OnnxFuseSession **session, OnnxFuseError *error);
ONNXFUSE_API void onnxfuse_session_close(OnnxFuseSession *session);

/*
 * Opens another handle on the same weights, so that two threads can run at once. It may be called while `session` is in
 * use, and the handles may be closed in any order. The new one does not generate, and tunes only in
 * onnxfuse_session_warm_up. Under the option gpu_memory it is ONNXFUSE_UNSUPPORTED.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_share(OnnxFuseSession *session, OnnxFuseSession **shared,
                                                   OnnxFuseError *error);

/* The number of the GPU that the session runs on, or -1 for the CPU. */
ONNXFUSE_API int onnxfuse_session_gpu(const OnnxFuseSession *session);
/* For people: the GPU's name, or "cpu" with the reason why `device` auto took no GPU. */
ONNXFUSE_API const char *onnxfuse_session_device(const OnnxFuseSession *session);

/* Both give NULL past the last. */
ONNXFUSE_API const OnnxFusePort *onnxfuse_session_input(const OnnxFuseSession *session, size_t index);
ONNXFUSE_API const OnnxFusePort *onnxfuse_session_output(const OnnxFuseSession *session, size_t index);

/*
 * Runs the model and waits for it. Inputs are matched by name, and integers of another width are converted if they
 * fit. Those on the device are read in place, so the work that makes them must have ended; masks are best left on the
 * host. With ONNXFUSE_DEVICE as `outputs_in`, a session on a GPU leaves its outputs there.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_run(OnnxFuseSession *session, const OnnxFuseTensor *inputs, size_t count,
                                                 OnnxFuseMemory outputs_in, OnnxFuseError *error);

/*
 * Runs the model, and on a GPU first tunes and captures that run, and loads what smaller ones need. No other run pays
 * for tuning. A session's first onnxfuse_session_run does this too, so give one of them the largest batch.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_warm_up(OnnxFuseSession *session, const OnnxFuseTensor *inputs,
                                                     size_t count, OnnxFuseError *error);

/*
 * Gives back the memory that runs took, with the last results and the pages kept for reuse. Returns the bytes still
 * held on the GPU.
 */
ONNXFUSE_API size_t onnxfuse_session_trim(OnnxFuseSession *session);

/*
 * Runs the model on a folder of input_N.pb or NAME.npy files, or on made-up inputs if `inputs` is NULL. Unless
 * `outputs` is NULL, that folder receives output_N.pb or NAME.npy files, of the same kind as the inputs.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_run_files(OnnxFuseSession *session, const char *inputs,
                                                       const char *outputs, OnnxFuseError *error);

/*
 * An output of the last run, in the model's order; NULL past the last, and after a run that failed. It is valid until
 * the next run begins, so copy it before feeding it to that run.
 */
ONNXFUSE_API const OnnxFuseTensor *onnxfuse_session_result(const OnnxFuseSession *session, size_t index);

/* Memory on the session's device, which for a CPU session is the host. Release it before closing the session. */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_allocate(OnnxFuseSession *session, size_t bytes, void **memory,
                                                      OnnxFuseError *error);
ONNXFUSE_API void onnxfuse_session_release(OnnxFuseSession *session, void *memory);
/* Copies in any direction between the host and the session's device, and waits for it. */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_copy(OnnxFuseSession *session, void *target, const void *source,
                                                  size_t bytes, OnnxFuseError *error);

typedef enum {
    ONNXFUSE_PROFILE_TABLE = 0, /* time by operator and kernel */
    ONNXFUSE_PROFILE_TRACE = 1, /* Chrome's trace events as JSON, which Perfetto opens */
} OnnxFuseProfileFormat;

/* The times of the last run of a session opened with the option `profile`. The text is valid until the next run. */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_profile(OnnxFuseSession *session, OnnxFuseProfileFormat format,
                                                     const char **text, OnnxFuseError *error);

/* ---- Generating and benchmarks ---- */

typedef struct {
    const int64_t *tokens;
    size_t count;
} OnnxFusePrompt;

/* Gets each new token as it comes, a stop token too. Any result but 0 ends the generation for all prompts. */
typedef int OnnxFuseTokenHandler(void *context, size_t prompt, int64_t token);

typedef struct {
    int64_t tokens; /* of all prompts */
    double seconds_to_first_token;
    double tokens_per_second;              /* of all prompts, after their first tokens; 0 if there were no more */
    const float *const *log_probabilities; /* by prompt and token, with that option; otherwise NULL */
} OnnxFuseGeneration;

/*
 * Continues a batch of prompts, which may differ in length, with a model that has a KV cache. The handler must not use
 * the session. It and `summary` may be NULL; the summary is valid until the next run. No request may be open. If a
 * prompt fails, the others still finish.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_generate(OnnxFuseSession *session, const OnnxFusePrompt *prompts,
                                                      size_t count, const OnnxFuseOptions *options,
                                                      OnnxFuseTokenHandler *handler, void *context,
                                                      const OnnxFuseGeneration **summary, OnnxFuseError *error);

/*
 * Adds a request, at any time between steps, and copies all that it is given. `inputs` are further inputs on the host,
 * for the encoder or else the decoder. A prompt that begins with tokens whose pages are still held reuses them.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_add_request(OnnxFuseSession *session, const OnnxFusePrompt *prompt,
                                                         const OnnxFuseTensor *inputs, size_t count,
                                                         const OnnxFuseOptions *options, uint64_t *request,
                                                         OnnxFuseError *error);
/* Ends a request without an event. Returns 0 if it was not open. */
ONNXFUSE_API int onnxfuse_session_cancel(OnnxFuseSession *session, uint64_t request);

typedef enum {
    ONNXFUSE_GOES_ON = 0,
    ONNXFUSE_ENDED_BY_STOP = 1,
    ONNXFUSE_ENDED_BY_LIMIT = 2,
    ONNXFUSE_ENDED_BY_ERROR = 3,
} OnnxFuseEnding;

/* A request's next token, or its failure. */
typedef struct {
    uint64_t request;
    int64_t token;         /* -1 with an error */
    float log_probability; /* NaN without that option */
    OnnxFuseEnding ending;
    const OnnxFuseError *error; /* NULL without one */
} OnnxFuseEvent;

/*
 * Runs the model once for the open requests. Each gets at most one event, and none while it waits or its prompt is
 * being read. A request that fails does not fail the step.
 */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_step(OnnxFuseSession *session, OnnxFuseError *error);
/* One of the last step's events; NULL past the last. It is valid until the next step or run. */
ONNXFUSE_API const OnnxFuseEvent *onnxfuse_session_event(const OnnxFuseSession *session, size_t index);

typedef struct {
    int64_t waiting, running;
    int64_t tokens_held, tokens_kept,
        token_limit;                        /* in whole pages: those in use, those kept for reuse, and the most */
    int64_t tokens_computed, tokens_reused; /* since the session was opened */
} OnnxFuseRequests;

/* How things stand now. All is 0 before the first request. */
ONNXFUSE_API const OnnxFuseRequests *onnxfuse_session_requests(OnnxFuseSession *session);

typedef struct {
    int64_t batch, shortest, longest, context, runs; /* as they were run */
    double tokens;                                   /* real new tokens in a run; the mean in a stream */
    double median_seconds, least_seconds;            /* with a wait after each run */
    double back_to_back_seconds;                     /* for each run, with one wait after the last */
    double tokens_per_second;                        /* by the median; in a stream, by the time back to back */
} OnnxFuseTiming;

/* Times the model on made-up inputs. The timing is valid until the next run. */
ONNXFUSE_API OnnxFuseStatus onnxfuse_session_bench(OnnxFuseSession *session, const OnnxFuseOptions *options,
                                                   const OnnxFuseTiming **timing, OnnxFuseError *error);

#ifdef __cplusplus
}
#endif

#endif
