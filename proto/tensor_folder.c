/* Folders of tensor files, as inputs and outputs of a graph. */

#include "proto/tensor_file.h"

#include "graph/table.h"
#include "proto/path.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { NEW_FOLDER_MODE = 0777, MAX_STEM_BYTES = 200 };

static const char input_prefix[] = "input_";

static const char *stem_for(Arena *arena, const char *name)
{
    char *stem = arena_printf(arena, "%.*s", MAX_STEM_BYTES, name);
    for (char *c = stem; *c; c++)
        if (*c == '/' || iscntrl((unsigned char)*c) || (*c == '.' && c == stem))
            *c = '_';
    return stem;
}

static const Port *input_named(const Graph *graph, const char *name)
{
    for (size_t i = 0; i < graph->inputs.count; i++)
        if (strcmp(graph->inputs.items[i].name, name) == 0)
            return &graph->inputs.items[i];
    return NULL;
}

static const char *name_by_stem(Arena *arena, const Graph *graph, const char *file_name)
{
    const char *stem = arena_printf(arena, "%.*s", (int)(strlen(file_name) - strlen(".npy")), file_name);
    if (input_named(graph, stem))
        return stem;
    for (size_t i = 0; i < graph->inputs.count; i++)
        if (strcmp(stem_for(arena, graph->inputs.items[i].name), stem) == 0)
            return graph->inputs.items[i].name;
    return stem;
}

/* The N of input_N.pb, or -1. */
static long input_number(const char *file_name)
{
    if (strncmp(file_name, input_prefix, strlen(input_prefix)) != 0)
        return -1;
    const char *digits = file_name + strlen(input_prefix);
    char *end;
    long number = strtol(digits, &end, 10);
    return isdigit((unsigned char)*digits) && strcmp(end, ".pb") == 0 ? number : -1;
}

/* As in ONNX's test data, inputs with a default are not counted. NULL past the last. */
static const char *name_by_number(const Graph *graph, long number)
{
    for (size_t i = 0; i < graph->inputs.count; i++)
        if (!graph->inputs.items[i].value->initializer && number-- == 0)
            return graph->inputs.items[i].name;
    return NULL;
}

static Status fit_integers(Arena *arena, TensorFile *file, DType dtype, Error *err)
{
    const Tensor *given = file->tensor;
    if (given->dtype == dtype || !dtype_is_integer(given->dtype) || !dtype_is_integer(dtype))
        return OK;
    Tensor *fitted = arena_copy(arena, given, sizeof *given);
    fitted->dtype = dtype;
    TRY(tensor_allocate(arena, fitted, err));
    convert_elements(given->dtype, given->data, dtype, fitted->data, tensor_count(given));
    /* The integers alone would miss a change of sign in 64 bits. */
    for (int64_t i = 0, count = tensor_count(given); i < count; i++)
        if (tensor_integer(fitted, i) != tensor_integer(given, i) ||
            tensor_double(fitted, i) != tensor_double(given, i))
            return fail(err, BAD_INPUT,
                        "input \"%.200s\" is %s, which cannot hold %.0f (element %" PRId64 " of this %s)", file->name,
                        dtype_name(dtype), tensor_double(given, i), i, dtype_name(given->dtype));
    file->tensor = fitted;
    return OK;
}

static Status match_input(Arena *arena, const Graph *graph, TensorFormat format, const char *file_name,
                          TensorFile *file, Error *err)
{
    if (format == TENSOR_FORMAT_NPY)
        file->name = name_by_stem(arena, graph, file_name);
    else if (!file->name[0])
        file->name = name_by_number(graph, input_number(file_name));
    if (!file->name)
        return fail(err, BAD_INPUT, "the tensor has no name, and the model has no input of that number");
    const Port *input = input_named(graph, file->name);
    return input ? fit_integers(arena, file, input->dtype, err) : OK;
}

static Status list_inputs(Arena *arena, const char *path, FileNames *inputs, TensorFormat *format, Error *err)
{
    FileNames all;
    if (!path_list(arena, path, ".pb", &all))
        return fail(err, IO_ERROR, "%s: cannot be read as a folder of inputs: %s", path, strerror(errno));
    *inputs = (FileNames){0};
    for (size_t i = 0; i < all.count; i++)
        if (input_number(all.items[i]) >= 0)
            VECTOR_PUSH(arena, *inputs, all.items[i]);
    *format = inputs->count || !path_list(arena, path, ".npy", inputs) || !inputs->count ? TENSOR_FORMAT_PB
                                                                                         : TENSOR_FORMAT_NPY;
    return OK;
}

static bool names_an_output(Arena *arena, const Graph *graph, const char *file_name)
{
    const char *name = name_by_stem(arena, graph, file_name);
    for (size_t i = 0; i < graph->outputs.count && !input_named(graph, name); i++)
        if (strcmp(stem_for(arena, graph->outputs.items[i].name), name) == 0)
            return true;
    return false;
}

Status tensor_folder_read(Arena *arena, const char *path, const Graph *graph, TensorFolder *folder, Error *err)
{
    *folder = (TensorFolder){0};
    FileNames inputs;
    TRY(list_inputs(arena, path, &inputs, &folder->format, err));
    if (!inputs.count && name_by_number(graph, 0))
        return fail(err, BAD_INPUT, "%s: holds no input_N.pb or NAME.npy file, such as \"%s.npy\"", path,
                    stem_for(arena, name_by_number(graph, 0)));
    Table givers = {arena};
    for (size_t i = 0; i < inputs.count; i++) {
        /* An earlier run may have put its outputs here. */
        if (folder->format == TENSOR_FORMAT_NPY && names_an_output(arena, graph, inputs.items[i]))
            continue;
        const char *file_path = path_join(arena, path, inputs.items[i]);
        TensorFile file;
        TRY(tensor_file_read(arena, file_path, &file, err));
        if (match_input(arena, graph, folder->format, inputs.items[i], &file, err) != OK)
            return add_context(err, "%s", file_path);
        void **giver = table_slot_text(&givers, file.name);
        if (*giver)
            return fail(err, BAD_INPUT, "%s: input \"%.200s\" is given by %s too", file_path, file.name,
                        (char *)*giver);
        *giver = (void *)inputs.items[i];
        VECTOR_PUSH(arena, folder->files, file);
    }
    return OK;
}

static bool make_folder(Arena *arena, const char *path)
{
    if (mkdir(path, NEW_FOLDER_MODE) == 0 || path_is_folder(path))
        return true;
    if (errno != ENOENT || !strchr(path, '/') || !make_folder(arena, path_folder(arena, path)))
        return false;
    return mkdir(path, NEW_FOLDER_MODE) == 0 || path_is_folder(path);
}

/* Names that differ only in what a file's name cannot hold get a number. */
static const char *unique_npy_name(Arena *arena, Table *taken, const char *name)
{
    const char *stem = stem_for(arena, name), *file_name = arena_printf(arena, "%s.npy", stem);
    for (int number = 1; table_get_text(taken, file_name); number++)
        file_name = arena_printf(arena, "%s_%d.npy", stem, number);
    *table_slot_text(taken, file_name) = taken;
    return file_name;
}

Status tensor_folder_write(Arena *arena, const char *path, const TensorFolder *folder, Error *err)
{
    if (!make_folder(arena, path))
        return fail(err, IO_ERROR, "%s: cannot be made a folder for outputs: %s", path, strerror(errno));
    Table taken = {arena};
    for (size_t i = 0; i < folder->files.count; i++) {
        TensorFile file = folder->files.items[i];
        const char *file_name = folder->format == TENSOR_FORMAT_NPY ? unique_npy_name(arena, &taken, file.name)
                                                                    : arena_printf(arena, "output_%zu.pb", i);
        TRY(tensor_file_write(arena, path_join(arena, path, file_name), folder->format, file, err));
    }
    return OK;
}
