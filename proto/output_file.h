#ifndef PROTO_OUTPUT_FILE_H
#define PROTO_OUTPUT_FILE_H

/*
 * A file that takes its place only once it is whole. Until then it has no name, so that not even a kill leaves it
 * behind; where the file system cannot do that it has a temporary name, which its arena removes.
 */

#include "graph/arena.h"

#include <stdbool.h>
#include <stdint.h>

/* All the steps below in one, for bytes that are at hand. */
Status output_file_replace(Arena *arena, const char *path, const void *bytes, size_t size, Error *err);

typedef struct OutputFile OutputFile;

/* `size` is reserved at once, so that a full disk shows before the work and not after it. */
Status output_open(Arena *arena, const char *path, uint64_t size, OutputFile **file, Error *err);
/* Each byte is written once. */
Status output_write_at(OutputFile *file, uint64_t offset, const void *bytes, size_t size, Error *err);
/* A TensorSink that appends. */
Status output_write(void *file, const void *bytes, size_t size, Error *err);
/* Waits until all is on the disk. */
Status output_sync(OutputFile *file, Error *err);
/* Gives the file its temporary name, if it has none yet. */
Status output_link(OutputFile *file, Error *err);
/* Links the file if need be, and renames it to its path. */
Status output_commit(OutputFile *file, Error *err);

/* In the folder of its path. Known from the start. */
const char *output_temporary_path(const OutputFile *file);
/* Whether the temporary name outlives the arena. */
void output_keep(OutputFile *file, bool keep);
/* A second file with the same path and bytes: a hard link if `may_link` and the file system allow, or else a copy. */
Status output_duplicate(Arena *arena, OutputFile *file, bool may_link, OutputFile **twin, Error *err);

/* Makes the renames so far in the folder of `path` outlast a power cut, where the file system can. */
void output_sync_folder(Arena *arena, const char *path);

#endif
