#ifndef TESTS_FUZZ_HARNESS_H
#define TESTS_FUZZ_HARNESS_H

#include "graph/arena.h"

#include <protobuf-c/protobuf-c.h>

/* Each fuzzer defines these two. */
extern const ProtobufCMessageDescriptor *const fuzzed_message;
Status fuzz_file(Arena *arena, const char *path, uint64_t choices, Error *err);

/* In a folder that is this process's own. */
const char *scratch_path(Arena *arena, const char *name);
/* Takes one of `count` alternatives from `choices`, which follow from the input alone. */
size_t choose(uint64_t *choices, size_t count);
/* Reports a finding that no sanitizer would. */
_Noreturn void report_finding(const char *what, const char *detail);

/* libFuzzer's interface. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

#endif
