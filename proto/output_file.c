#include "proto/output_file.h"

#include "graph/recipe.h"
#include "proto/path.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { BUFFER_BYTES = 256 << 10, WRITE_BACK_BYTES = 8 << 20, NEW_FILE_MODE = 0666, PERMISSION_BITS = 0777 };

struct OutputFile {
    const char *path, *temporary;
    const char *handle; /* by which a file without a name is linked */
    int descriptor;
    bool is_linked, keep;
    uint64_t written, end, sent_to_disk;
    size_t buffered; /* to follow `end` */
    char buffer[BUFFER_BYTES];
};

static Status fail_to_write(const OutputFile *file, int cause, Error *err)
{
    return fail(err, IO_ERROR, "%s: cannot be written: %s", file->path, strerror(cause));
}

static void discard(void *resource)
{
    const OutputFile *file = resource;
    if (file->descriptor >= 0)
        close(file->descriptor);
    if (file->is_linked && !file->keep)
        unlink(file->temporary);
}

static OutputFile *prepare(Arena *arena, const char *path)
{
    OutputFile *file = NEW(arena, OutputFile);
    uint64_t unique = (uintptr_t)file ^ (uint64_t)getpid();
    if (getrandom(&unique, sizeof unique, GRND_NONBLOCK) < 0)
        unique = ~unique;
    file->path = path;
    file->temporary =
        path_join(arena, path_folder(arena, path), arena_printf(arena, "onnx-fuse-%016" PRIx64 ".tmp", unique));
    file->descriptor = -1;
    arena_defer(arena, discard, file);
    return file;
}

static Status create(Arena *arena, OutputFile *file, Error *err)
{
    const char *folder = path_folder(arena, file->path);
    if (access("/proc/self/fd", X_OK) == 0)
        file->descriptor = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, NEW_FILE_MODE);
    if (file->descriptor < 0) {
        file->descriptor = open(file->temporary, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, NEW_FILE_MODE);
        file->is_linked = file->descriptor >= 0;
    }
    if (file->descriptor < 0 && errno == ENOENT)
        return fail(err, IO_ERROR, "%s: cannot be written: the folder %s does not exist", file->path, folder);
    if (file->descriptor < 0)
        return fail_to_write(file, errno, err);
    file->handle = arena_printf(arena, "/proc/self/fd/%d", file->descriptor);
    return OK;
}

static Status reserve(const OutputFile *file, uint64_t size, Error *err)
{
    /* Passing this limit would raise a signal that ends the process. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur)
        return fail(err, IO_ERROR,
                    "%s: cannot be written: its %" PRIu64 " bytes pass the limit on file size (ulimit -f)", file->path,
                    size);
    /* Asked first, since a reservation that fails fills the disk for everyone meanwhile. */
    struct statvfs disk;
    bool too_large =
        fstatvfs(file->descriptor, &disk) == 0 && disk.f_blocks && size > (uint64_t)disk.f_bfree * disk.f_frsize;
    if (too_large || (size && fallocate(file->descriptor, FALLOC_FL_KEEP_SIZE, 0, (off_t)size) != 0 && errno == ENOSPC))
        return fail(err, IO_ERROR, "%s: cannot be written: no space left on the disk for its %" PRIu64 " bytes",
                    file->path, size);
    return OK;
}

Status output_open(Arena *arena, const char *path, uint64_t size, OutputFile **file, Error *err)
{
    OutputFile *opened = prepare(arena, path);
    struct stat earlier;
    bool exists = stat(path, &earlier) == 0;
    if (!exists && (errno == ENAMETOOLONG || !path[0]))
        return fail_to_write(opened, errno, err);
    if (exists && !S_ISREG(earlier.st_mode))
        return fail(err, IO_ERROR, "%s: cannot be written: it is a %s; name a file", path,
                    S_ISDIR(earlier.st_mode) ? "folder" : "device or a pipe");
    TRY(create(arena, opened, err));
    if (exists)
        fchmod(opened->descriptor, earlier.st_mode & PERMISSION_BITS);
    *file = opened;
    return reserve(opened, size, err);
}

/* The disk then works while we do, and little is left for the final sync. */
static void start_write_back(OutputFile *file)
{
    uint64_t whole = file->end - file->end % WRITE_BACK_BYTES;
    bool has_holes = file->written < file->end;
    if (has_holes || whole <= file->sent_to_disk)
        return;
    sync_file_range(file->descriptor, (off_t)file->sent_to_disk, (off_t)(whole - file->sent_to_disk),
                    SYNC_FILE_RANGE_WRITE);
    file->sent_to_disk = whole;
}

static Status write_through(OutputFile *file, uint64_t offset, const char *bytes, size_t size, Error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(file->descriptor, bytes + done, size - done, (off_t)(offset + done));
        if (count < 0 && errno == EINTR)
            continue;
        if (count <= 0)
            return fail_to_write(file, count ? errno : ENOSPC, err);
        done += (size_t)count;
    }
    file->written += size;
    file->end = MAX(file->end, offset + size);
    start_write_back(file);
    return OK;
}

static Status flush(OutputFile *file, Error *err)
{
    size_t size = file->buffered;
    file->buffered = 0;
    return write_through(file, file->end, file->buffer, size, err);
}

Status output_write_at(OutputFile *file, uint64_t offset, const void *bytes, size_t size, Error *err)
{
    bool follows = offset == file->end + file->buffered;
    if (!follows || size > BUFFER_BYTES - file->buffered)
        TRY(flush(file, err));
    if (!follows || size >= BUFFER_BYTES)
        return write_through(file, offset, bytes, size, err);
    if (size)
        memcpy(file->buffer + file->buffered, bytes, size);
    file->buffered += size;
    return OK;
}

Status output_write(void *file, const void *bytes, size_t size, Error *err)
{
    OutputFile *output = file;
    return output_write_at(output, output->end + output->buffered, bytes, size, err);
}

Status output_sync(OutputFile *file, Error *err)
{
    TRY(flush(file, err));
    return fsync(file->descriptor) == 0 || errno == EINVAL ? OK : fail_to_write(file, errno, err);
}

Status output_link(OutputFile *file, Error *err)
{
    TRY(flush(file, err));
    if (!file->is_linked && linkat(AT_FDCWD, file->handle, AT_FDCWD, file->temporary, AT_SYMLINK_FOLLOW) != 0)
        return fail_to_write(file, errno, err);
    file->is_linked = true;
    return OK;
}

Status output_commit(OutputFile *file, Error *err)
{
    TRY(output_link(file, err));
    if (rename(file->temporary, file->path) != 0)
        return fail_to_write(file, errno, err);
    file->is_linked = false;
    return OK;
}

const char *output_temporary_path(const OutputFile *file)
{
    return file->temporary;
}

void output_keep(OutputFile *file, bool keep)
{
    file->keep = keep;
}

Status output_duplicate(Arena *arena, OutputFile *file, bool may_link, OutputFile **twin, Error *err)
{
    TRY(output_link(file, err));
    if (may_link) {
        *twin = prepare(arena, file->path);
        (*twin)->is_linked = link(file->temporary, (*twin)->temporary) == 0;
        if ((*twin)->is_linked)
            return OK;
    }
    const Mapping *bytes;
    if (mapping_open(arena, file->temporary, &bytes, err) != OK)
        return add_context(err, "%s", file->temporary);
    const int64_t size = (int64_t)bytes->size;
    TRY(output_open(arena, file->path, bytes->size, twin, err));
    TRY(tensor_stream(arena, tensor_in_file(arena, DTYPE_UINT8, 1, &size, bytes, 0), output_write, *twin, err));
    return output_sync(*twin, err);
}

void output_sync_folder(Arena *arena, const char *path)
{
    int folder = open(path_folder(arena, path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return;
    fsync(folder);
    close(folder);
}

static Status write_whole(Arena *arena, const char *path, const void *bytes, size_t size, Error *err)
{
    OutputFile *file;
    TRY(output_open(arena, path, size, &file, err));
    TRY(output_write(file, bytes, size, err));
    return output_commit(file, err);
}

Status output_file_replace(Arena *arena, const char *path, const void *bytes, size_t size, Error *err)
{
    Arena *scratch = arena_create_child(arena);
    Status status = write_whole(scratch, path, bytes, size, err);
    arena_destroy(scratch);
    return status;
}
