#ifndef CLI_GENERATE_H
#define CLI_GENERATE_H

#include "cli/command.h"

extern const Command generate_command;

#endif
