#ifndef PROTO_MODEL_FILE_H
#define PROTO_MODEL_FILE_H

#include "graph/graph.h"

/* Loads a model into `arena`, sorted and with every name resolved. Weights stay in mappings that the arena holds. */
Status model_load(Arena *arena, const char *path, Model **model, Error *err);
/* Fails if a file that it was loaded from has since been overwritten in place. */
Status model_check_files(const Model *model, Error *err);

typedef struct {
    bool external_data; /* put the weights in PATH.data even if nothing requires it */
    void (*progress)(void *context, uint64_t bytes_done, uint64_t bytes_in_all);
    void *progress_context;
} SaveOptions;

/* Replaces the file and its data whole, or leaves both as they were. */
Status model_save(const Model *model, const char *path, const SaveOptions *options, Error *err);

#endif
