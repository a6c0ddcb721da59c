#ifndef CLI_COMMAND_H
#define CLI_COMMAND_H

/* What both programs share: flags and help from one table, messages and exit statuses. */

#include "onnxfuse.h"

#include <stdbool.h>
#include <stdio.h>

typedef enum { EXIT_DONE, EXIT_BAD_INPUT, EXIT_BAD_USAGE, EXIT_NOT_MET } ExitStatus;

typedef enum {
    FOR_LIBRARY, /* sets the library's option of the same name, with '_' for '-' */
    FOR_PROGRAM,
} FlagUse;

typedef struct {
    const char *name;
    const char *argument; /* its placeholder in the help, or NULL if it takes none */
    FlagUse use;
    const char *help; /* may hold line breaks */
} Flag;

typedef struct Command Command;

typedef struct {
    const Flag *flag;
    const char *value;
} GivenFlag;

/* A parsed command line. */
typedef struct {
    const Command *command;
    OnnxFuseOptions *options;
    GivenFlag *flags;
    size_t flag_count;
    char **operands;
    int operand_count;
} Call;

enum { MAX_FLAG_LISTS = 4 };

struct Command {
    const char *name;                  /* as typed: "onnx-run bench" */
    const char *usage;                 /* the help before the flags */
    const Flag *flags[MAX_FLAG_LISTS]; /* each list ends with a zeroed flag */
    const char *epilogue;
    ExitStatus (*perform)(const Call *call);
};

/* Parses the arguments after argv[0], answers --help and --version, and otherwise performs the command. */
ExitStatus command_main(const Command *command, int argc, char **argv);

/* How many of the arguments after argv[0] are neither flags nor their values. */
int command_count_operands(const Command *command, int argc, char **argv);

/* The flag's value when it was last given ("" if it takes none), or NULL. */
const char *call_value(const Call *call, const char *name);
/* Steps through a flag's values: `*position` starts at 0. */
const char *call_next_value(const Call *call, const char *name, size_t *position);
/* Refuses a call whose operands are not as many as `names`, which ends with NULL. */
ExitStatus call_check_operands(const Call *call, const char *const *names);

/* Prints '?' for each control character. */
void print_masked(FILE *stream, const char *text);
/* These print to standard error after the program's name, with control characters masked. */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
ExitStatus complain_of_usage(const Call *call, const char *format, ...) __attribute__((format(printf, 2, 3)));
ExitStatus complain_of_memory(void);
/* Prints the error unless the status is ONNXFUSE_OK. */
ExitStatus exit_status_of(OnnxFuseStatus status, const OnnxFuseError *error);

#endif
