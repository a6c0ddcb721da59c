#include "cli/command.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FLAGS = 48, MAX_FLAG_NAME = 32, MAX_MESSAGE = 2 * ONNXFUSE_MESSAGE_CAPACITY, HELP_COLUMN = 26 };
/* What getopt_long returns for the first flag: above every short option. */
enum { FIRST_FLAG_CODE = 256 };

static const Flag common_flags[] = {
    {"help", NULL, FOR_PROGRAM, "show this help"},
    {"version", NULL, FOR_PROGRAM, "show the version and the back ends"},
    {0},
};

typedef struct {
    const Flag *items[MAX_FLAGS];
    size_t count;
} Flags;

void print_masked(FILE *stream, const char *text)
{
    enum { C1_LEAD = 0xc2, C1_FIRST = 0x80, C1_LAST = 0x9f }; /* the upper control characters, in UTF-8 */
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        bool is_upper_control = *c == C1_LEAD && c[1] >= C1_FIRST && c[1] <= C1_LAST;
        fputc(iscntrl(*c) || is_upper_control ? '?' : *c, stream);
        c += is_upper_control;
    }
}

static void say_list(const char *format, va_list args) __attribute__((format(printf, 1, 0)));

static void say_list(const char *format, va_list args)
{
    char message[MAX_MESSAGE];
    vsnprintf(message, sizeof message, format, args);
    fflush(stdout);
    fprintf(stderr, "%s: ", program_invocation_short_name);
    print_masked(stderr, message);
    fputc('\n', stderr);
}

void say(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    say_list(format, args);
    va_end(args);
}

ExitStatus complain_of_usage(const Call *call, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    say_list(format, args);
    va_end(args);
    fprintf(stderr, "Try '%s --help'.\n", call->command->name);
    return EXIT_BAD_USAGE;
}

ExitStatus complain_of_memory(void)
{
    say("out of memory");
    return EXIT_BAD_INPUT;
}

ExitStatus exit_status_of(OnnxFuseStatus status, const OnnxFuseError *error)
{
    if (status == ONNXFUSE_OK)
        return EXIT_DONE;
    say("%s", error->message);
    if (status == ONNXFUSE_BAD_USAGE)
        return EXIT_BAD_USAGE;
    return status == ONNXFUSE_NOT_MET ? EXIT_NOT_MET : EXIT_BAD_INPUT;
}

static void add_flags(Flags *flags, const Flag *list)
{
    for (; list && list->name && flags->count < MAX_FLAGS; list++)
        flags->items[flags->count++] = list;
}

static Flags flags_of(const Command *command)
{
    Flags flags = {0};
    for (size_t i = 0; i < MAX_FLAG_LISTS; i++)
        add_flags(&flags, command->flags[i]);
    add_flags(&flags, common_flags);
    return flags;
}

static void print_flag(const Flag *flag)
{
    int column = printf("  --%s %s", flag->name, flag->argument ? flag->argument : "");
    printf("%*s", HELP_COLUMN - column, "");
    for (const char *c = flag->help; *c; c++)
        printf("%c%*s", *c, *c == '\n' ? HELP_COLUMN : 0, "");
    putchar('\n');
}

static void print_help(const Command *command)
{
    Flags flags = flags_of(command);
    printf("%s\nOptions:\n", command->usage);
    for (size_t i = 0; i < flags.count; i++)
        print_flag(flags.items[i]);
    printf("\n%s", command->epilogue);
}

/* getopt_long takes abbreviations, which a flag added later would make ambiguous. We do not. */
static bool is_spelled_out(const char *word, const Flag *flag)
{
    return strcspn(word, "=") == strlen("--") + strlen(flag->name);
}

static ExitStatus parse(Call *call, int argc, char **argv)
{
    Flags flags = flags_of(call->command);
    struct option known[MAX_FLAGS + 1] = {0};
    for (size_t i = 0; i < flags.count; i++)
        known[i] = (struct option){flags.items[i]->name, flags.items[i]->argument ? required_argument : no_argument,
                                   NULL, FIRST_FLAG_CODE + (int)i};
    for (int code; (code = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        const char *word = argv[optind - (optarg && optarg == argv[optind - 1] ? 2 : 1)];
        if (code == ':')
            return complain_of_usage(call, "%s needs a value", word);
        if (code == '?' && optopt >= FIRST_FLAG_CODE)
            return complain_of_usage(call, "--%s takes no value", flags.items[optopt - FIRST_FLAG_CODE]->name);
        if (code == '?' && optopt)
            return complain_of_usage(call, "unknown option -%c", optopt);
        if (code == '?' || (code != 'h' && !is_spelled_out(word, flags.items[code - FIRST_FLAG_CODE])))
            return complain_of_usage(call, "unknown option %s", word);
        const Flag *flag = code == 'h' ? &common_flags[0] : flags.items[code - FIRST_FLAG_CODE];
        call->flags[call->flag_count++] = (GivenFlag){flag, flag->argument ? optarg : ""};
    }
    call->operands = argv + optind;
    call->operand_count = argc - optind;
    return EXIT_DONE;
}

int command_count_operands(const Command *command, int argc, char **argv)
{
    Flags flags = flags_of(command);
    int count = 0;
    for (int i = 1; i < argc; i++) {
        const char *word = argv[i];
        if (strcmp(word, "--") == 0)
            return count + argc - i - 1;
        count += word[0] != '-' || !word[1];
        for (size_t j = 0; strncmp(word, "--", 2) == 0 && j < flags.count; j++)
            i += flags.items[j]->argument && strcmp(word + 2, flags.items[j]->name) == 0;
    }
    return count;
}

static ExitStatus set_library_option(const Call *call, GivenFlag given)
{
    char name[MAX_FLAG_NAME];
    snprintf(name, sizeof name, "%s", given.flag->name);
    for (char *dash; (dash = strchr(name, '-'));)
        *dash = '_';
    OnnxFuseError error;
    OnnxFuseStatus status = onnxfuse_options_set(call->options, name, given.flag->argument ? given.value : "1", &error);
    if (status == ONNXFUSE_BAD_USAGE && strncmp(error.message, name, strlen(name)) == 0)
        return complain_of_usage(call, "--%s%s", given.flag->name, error.message + strlen(name));
    return exit_status_of(status, &error);
}

static void print_message(void *context, OnnxFuseMessageKind kind, const char *message)
{
    (void)context;
    if (kind == ONNXFUSE_MESSAGE_KERNEL_INFO)
        puts(message);
    else
        say("warning: %s", message);
}

static ExitStatus parse_and_perform(Call *call, int argc, char **argv)
{
    ExitStatus status = parse(call, argc, argv);
    if (status != EXIT_DONE)
        return status;
    if (call_value(call, "help")) {
        print_help(call->command);
        return EXIT_DONE;
    }
    if (call_value(call, "version")) {
        printf("%.*s %s\nback ends: %s\n", (int)strcspn(call->command->name, " "), call->command->name,
               onnxfuse_version(), onnxfuse_back_ends());
        return EXIT_DONE;
    }
    onnxfuse_options_on_message(call->options, print_message, NULL);
    for (size_t i = 0; i < call->flag_count && status == EXIT_DONE; i++)
        if (call->flags[i].flag->use == FOR_LIBRARY)
            status = set_library_option(call, call->flags[i]);
    return status == EXIT_DONE ? call->command->perform(call) : status;
}

/* Room for every flag that the arguments can hold: "-hh" is two. */
static GivenFlag *allocate_flags(int argc, char **argv)
{
    size_t room = 1;
    for (int i = 1; i < argc; i++)
        room += strlen(argv[i]);
    return calloc(room, sizeof(GivenFlag));
}

ExitStatus command_main(const Command *command, int argc, char **argv)
{
    signal(SIGXFSZ, SIG_IGN); /* a limit on file size then fails a write, and we can say so and clean up */
    Call call = {command, onnxfuse_options_create(), allocate_flags(argc, argv)};
    ExitStatus status = call.options && call.flags ? parse_and_perform(&call, argc, argv) : complain_of_memory();
    onnxfuse_options_destroy(call.options);
    free(call.flags);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == EXIT_DONE) {
        say("cannot write to standard output");
        return EXIT_BAD_INPUT;
    }
    return status;
}

const char *call_next_value(const Call *call, const char *name, size_t *position)
{
    while (*position < call->flag_count) {
        const GivenFlag *given = &call->flags[(*position)++];
        if (strcmp(given->flag->name, name) == 0)
            return given->value;
    }
    return NULL;
}

const char *call_value(const Call *call, const char *name)
{
    const char *last = NULL;
    size_t position = 0;
    for (const char *value; (value = call_next_value(call, name, &position));)
        last = value;
    return last;
}

ExitStatus call_check_operands(const Call *call, const char *const *names)
{
    int count = 0;
    for (; names[count]; count++)
        if (count == call->operand_count)
            return complain_of_usage(call, "%s is missing", names[count]);
    if (call->operand_count > count)
        return complain_of_usage(call, "unexpected argument '%s'", call->operands[count]);
    return EXIT_DONE;
}
