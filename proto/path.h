#ifndef PROTO_PATH_H
#define PROTO_PATH_H

#include "graph/arena.h"

#include <stdbool.h>

/* What follows the last slash, and what precedes it ("." if there is none). */
const char *path_name(const char *path);
const char *path_folder(Arena *arena, const char *path);
const char *path_join(Arena *arena, const char *folder, const char *name);
/* Absolute, with every link followed. NULL if there is no such file. */
const char *path_resolve(Arena *arena, const char *path);
/* The same, but a link in the last place stays: this names what a rename would replace. */
const char *path_entry(Arena *arena, const char *path);
/* Both are resolved. */
bool path_is_inside(const char *path, const char *folder);
bool path_is_folder(const char *path);

typedef VECTOR(const char *) FileNames;

/* The names in a folder that end in `suffix`, sorted, without hidden ones. False, with errno set, on a failure. */
bool path_list(Arena *arena, const char *folder, const char *suffix, FileNames *names);

#endif
