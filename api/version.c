#include "api/entry.h"
#include "runtime/session.h"

const char *onnxfuse_version(void)
{
    return ONNXFUSE_VERSION;
}

typedef struct {
    Arena *arena;
    bool found;
} CudaSearch;

static Status search_for_cuda(void *context, Error *err)
{
    (void)err;
    CudaSearch *search = context;
    search->found = cuda_library_path(search->arena) != NULL;
    return OK;
}

const char *onnxfuse_back_ends(void)
{
    CudaSearch search = {arena_create()};
    enter(search.arena, search_for_cuda, &search, NULL);
    arena_destroy(search.arena);
    return search.found ? "cpu, cuda" : "cpu";
}
