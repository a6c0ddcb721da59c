#include "proto/source.h"

#include "proto/mistaken.h"
#include "proto/path.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>

Status source_open(Arena *arena, const char *path, Source **source, Error *err)
{
    Source *opened = NEW(arena, Source);
    opened->arena = opened->data_files.arena = opened->data_places.arena = arena;
    TRY(mapping_open(arena, path, &opened->wire.file, err));
    VECTOR_PUSH(arena, opened->files, opened->wire.file);
    opened->entry = path_entry(arena, path);
    opened->resolved = path_resolve(arena, path);
    /* A file that is open but has no name any more, as under /proc/self/fd, has no data files either. */
    if (!opened->entry || !opened->resolved)
        opened->entry = opened->resolved = arena_strdup(arena, path);
    *source = opened;
    return OK;
}

Status source_check(Source *source, const ProtobufCMessageDescriptor *descriptor, Error *err)
{
    Status status = wire_check(&source->wire, descriptor, err);
    const char *mistake = status == OK ? NULL : mistaken_format(source->wire.file);
    return mistake ? fail(err, BAD_MODEL, "%s", mistake) : status;
}

static bool is_absolute(const char *location)
{
    return location[0] == '/' || (isalpha((unsigned char)location[0]) && location[1] == ':' && location[2] == '/');
}

static bool climbs_out(const char *location)
{
    int depth = 0;
    for (const char *part = location; *part && depth >= 0; part += strspn(part, "/")) {
        size_t size = strcspn(part, "/");
        if (size == 2 && part[0] == '.' && part[1] == '.')
            depth--;
        else if (size != 1 || part[0] != '.')
            depth++;
        part += size;
    }
    return depth < 0;
}

static const char *with_slashes(Arena *arena, const char *location)
{
    char *copy = arena_strdup(arena, location);
    for (char *backslash = copy; (backslash = strchr(backslash, '\\'));)
        *backslash = '/';
    return copy;
}

/*
 * A model that is a link has two folders. In a Hugging Face cache its data is a link beside the first, which leads
 * into the second. No other link may lead out: a stranger's archive could have us copy any file into the output.
 */
static Status find_data(Source *source, const char *location, const char **resolved, Error *err)
{
    Arena *arena = source->arena;
    const char *relative = with_slashes(arena, location);
    if (is_absolute(relative))
        return fail(err, BAD_MODEL, "is an absolute path, but must be relative to the model's folder");
    if (climbs_out(relative))
        return fail(err, BAD_MODEL, "lies outside the model's folder, which is not allowed");

    const char *near = path_folder(arena, source->entry), *far = path_folder(arena, source->resolved);
    const char *const candidates[] = {path_join(arena, near, relative), path_join(arena, near, location),
                                      path_join(arena, far, relative)};
    for (size_t i = 0; i < COUNT_OF(candidates); i++) {
        *resolved = path_resolve(arena, candidates[i]);
        if (!*resolved && errno != ENOENT)
            break;
        if (!*resolved)
            continue;
        if (!path_is_inside(*resolved, near) && !path_is_inside(*resolved, far) && !path_is_folder(*resolved))
            return fail(err, BAD_MODEL, "is a link that leads outside the model's folder; copy the file there instead");
        void *kept = arena_strdup(arena, location);
        *table_slot_text(&source->data_places, *resolved) = kept;
        *table_slot_text(&source->data_places, or_empty(path_entry(arena, candidates[i]))) = kept;
        return OK;
    }
    return fail(err, IO_ERROR, "cannot be opened: %s; it must be downloaded or copied along with the model",
                strerror(errno));
}

static Status open_data(Source *source, const char *location, const Mapping **file, Error *err)
{
    const char *path;
    TRY(find_data(source, location, &path, err));
    TRY(mapping_open(source->arena, path, file, err));
    MappedWindow window = {0};
    window_move(&window, *file, 0, 0);
    const char *mistake = mistaken_download(*file);
    window_close(&window);
    return mistake ? fail(err, BAD_MODEL, "%s", mistake) : OK;
}

Status source_map_data(Source *source, const char *location, const Mapping **file, Error *err)
{
    *file = table_get_text(&source->data_files, location);
    if (*file)
        return OK;
    if (open_data(source, location, file, err) != OK)
        return add_context(err, "data file \"%.200s\"", location);
    *table_slot_text(&source->data_files, location) = (void *)*file;
    VECTOR_PUSH(source->arena, source->files, *file);
    return OK;
}

const Extras *extras_create(Source *source, Span message, FieldSet taken)
{
    return arena_copy(source->arena, &(Extras){source, message, taken}, sizeof(Extras));
}

bool extras_needed(Source *source, Span message, FieldSet taken)
{
    FOR_EACH_FIELD (field, &source->wire, message)
        if (!field_is_in(&field, taken))
            return true;
    return false;
}
