#include "proto/path.h"

#include <dirent.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

const char *path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *path_folder(Arena *arena, const char *path)
{
    const char *slash = strrchr(path, '/');
    if (!slash)
        return ".";
    return slash == path ? "/" : arena_printf(arena, "%.*s", (int)(slash - path), path);
}

const char *path_join(Arena *arena, const char *folder, const char *name)
{
    bool has_slash = folder[0] && folder[strlen(folder) - 1] == '/';
    return arena_printf(arena, "%s%s%s", folder, has_slash ? "" : "/", name);
}

const char *path_resolve(Arena *arena, const char *path)
{
    char resolved[PATH_MAX];
    return realpath(path, resolved) ? arena_strdup(arena, resolved) : NULL;
}

const char *path_entry(Arena *arena, const char *path)
{
    const char *folder = path_resolve(arena, path_folder(arena, path));
    return folder ? path_join(arena, folder, path_name(path)) : NULL;
}

bool path_is_inside(const char *path, const char *folder)
{
    size_t size = strlen(folder);
    return strncmp(path, folder, size) == 0 && (path[size] == '/' || strcmp(folder, "/") == 0);
}

bool path_is_folder(const char *path)
{
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

static void close_folder(void *folder)
{
    closedir(folder);
}

static int compare_names(const void *a, const void *b)
{
    return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

bool path_list(Arena *arena, const char *folder, const char *suffix, FileNames *names)
{
    *names = (FileNames){0};
    Arena *holder = arena_create_child(arena);
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    arena_defer(holder, close_folder, listing);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *name = entry->d_name;
        if (name[0] != '.' && strlen(name) > strlen(suffix) &&
            strcmp(name + strlen(name) - strlen(suffix), suffix) == 0)
            VECTOR_PUSH(arena, *names, arena_strdup(arena, name));
    }
    arena_destroy(holder);
    if (names->count)
        qsort(names->items, names->count, sizeof *names->items, compare_names);
    return true;
}
