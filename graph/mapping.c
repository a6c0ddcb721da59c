#include "graph/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* One fault may map the neighbouring pages too, as far as a page table reaches. */
enum { FAULT_REACH = 2 << 20 };

static void unmap(void *resource)
{
    const Mapping *mapping = resource;
    munmap((void *)mapping->bytes, mapping->size);
}

static int64_t modification_time(const struct stat *facts)
{
    const int64_t nanoseconds_per_second = 1000000000;
    return (int64_t)((uint64_t)facts->st_mtim.tv_sec * nanoseconds_per_second + (uint64_t)facts->st_mtim.tv_nsec);
}

static Status map_descriptor(int descriptor, Mapping *mapping, Error *err)
{
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return fail(err, IO_ERROR, "cannot be read: %s", strerror(errno));
    if (S_ISDIR(facts.st_mode))
        return fail(err, IO_ERROR, "is a folder, not a file");
    if (!S_ISREG(facts.st_mode))
        return fail(err, IO_ERROR, "is a pipe or a device, not a regular file; save it to a file first");
    *mapping = (Mapping){.size = (size_t)facts.st_size,
                         .device = facts.st_dev,
                         .inode = facts.st_ino,
                         .modified = modification_time(&facts)};
    mapping->bytes = mapping->size ? mmap(NULL, mapping->size, PROT_READ, MAP_SHARED, descriptor, 0) : (const void *)"";
    if (mapping->bytes == MAP_FAILED)
        return fail(err, IO_ERROR, "its %zu bytes cannot be mapped: %s", mapping->size, strerror(errno));
    return OK;
}

Status mapping_open(Arena *arena, const char *path, const Mapping **mapping, Error *err)
{
    Mapping *file = NEW(arena, Mapping);
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return fail(err, IO_ERROR, "cannot be opened: %s", strerror(errno));
    Status status = map_descriptor(descriptor, file, err);
    close(descriptor);
    TRY(status);
    if (file->size)
        arena_defer(arena, unmap, file);
    char absolute[PATH_MAX];
    file->path = realpath(path, absolute) ? arena_strdup(arena, absolute) : NULL;
    *mapping = file;
    return OK;
}

Status mapping_check(const Mapping *mapping, Error *err)
{
    struct stat facts;
    if (!mapping->path || stat(mapping->path, &facts) != 0 || facts.st_dev != mapping->device ||
        facts.st_ino != mapping->inode)
        return OK;
    if ((size_t)facts.st_size == mapping->size && modification_time(&facts) == mapping->modified)
        return OK;
    return fail(
        err, IO_ERROR,
        "%s was overwritten while it was in use; open it again, and next time replace it by renaming a new file",
        mapping->path);
}

void window_close(MappedWindow *window)
{
    const Mapping *mapping = window->mapping;
    if (!mapping)
        return;
    size_t start = window->start > FAULT_REACH ? (window->start / FAULT_REACH - 1) * FAULT_REACH : 0;
    size_t end = window->end + FAULT_REACH < mapping->size ? window->end + FAULT_REACH : mapping->size;
    madvise((void *)(mapping->bytes + start), end - start, MADV_DONTNEED);
    window->mapping = NULL;
}

void window_move(MappedWindow *window, const Mapping *mapping, size_t offset, size_t size)
{
    size_t start = offset < window->start ? offset : window->start;
    size_t end = offset + size > window->end ? offset + size : window->end;
    if (mapping == window->mapping && end - start <= MAPPED_WINDOW_BYTES) {
        *window = (MappedWindow){mapping, start, end};
        return;
    }
    window_close(window);
    *window = (MappedWindow){mapping, offset, offset + size};
}
