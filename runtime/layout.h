#ifndef RUNTIME_LAYOUT_H
#define RUNTIME_LAYOUT_H

/* Operators that become views, or at most copies between views. */

#include "runtime/program.h"

/* NULL for any other operator. */
Shortcut *find_shortcut(const Node *node);

#endif
