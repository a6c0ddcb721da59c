#ifndef CLI_BENCH_H
#define CLI_BENCH_H

#include "cli/command.h"

extern const Command bench_command;

#endif
