#ifndef GRAPH_ERROR_H
#define GRAPH_ERROR_H

typedef enum {
    OK,
    BAD_MODEL,
    BAD_INPUT,
    STOPPED_AT_GUARD, /* an input that the original takes, but that breaks an assumption of the fused model */
    BAD_USAGE,
    UNSUPPORTED, /* valid, but beyond what we implement */
    NOT_MET,     /* --require or --verify */
    IO_ERROR,
    OUT_OF_MEMORY,
    DEVICE_ERROR,
} Status;

enum { ERROR_CAPACITY = 1024 };

typedef struct {
    Status status;
    char message[ERROR_CAPACITY];
} Error;

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Control characters become '?', since messages quote names from the model. */
void error_set(Error *err, Status status, const char *format, ...) PRINTF_LIKE(3);

/* Records the cause and yields `code`. A macro, so that static analysis sees the result. */
#define fail(err, code, ...) (error_set(err, code, __VA_ARGS__), (code))

/* Puts "context: " before the message and returns the recorded status. */
Status add_context(Error *err, const char *format, ...) PRINTF_LIKE(2);

/* Returns from the calling function if the step fails. */
#define TRY(step)                                                                                                      \
    do {                                                                                                               \
        Status try_status = (step);                                                                                    \
        if (try_status != OK)                                                                                          \
            return try_status;                                                                                         \
    } while (0)

#endif
