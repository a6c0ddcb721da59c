/* Decides which files a model becomes, and puts them in place. */

#include "proto/model_file.h"

#include "proto/limits.h"
#include "proto/path.h"
#include "proto/writer.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

/* Below this a copy is cheap, and better than a second hard link, which the onnx package refuses to read. */
enum { LINKED_DATA_BYTES = 16 << 20 };

typedef struct {
    Arena *arena;
    Writer writer;
    const char *path, *data_path;
    OutputFile *model, *data; /* `data` is NULL if all is in the model */
    OutputFile *interim;
} Save;

static Status measure(Save *save, const char *data_location)
{
    encoder_start_measuring(&save->writer.encoder, data_location);
    return write_model(&save->writer);
}

static Status choose_layout(Save *save, bool external, Error *err)
{
    const Encoder *encoder = &save->writer.encoder;
    if (!external)
        TRY(measure(save, NULL));
    if (external || encoder->message.size > MAX_WRITTEN_BYTES)
        TRY(measure(save, path_name(save->data_path)));
    if (encoder->message.size > MAX_WRITTEN_BYTES)
        return fail(err, UNSUPPORTED, "%s: the graph passes protobuf's limit of 2 GB even without its weights",
                    save->path);
    return OK;
}

/* The input may be replaced by its result, but not lose its weights to another file. */
static Status check_input_survives(const Save *save, Error *err)
{
    const Extras *extras = save->writer.model->extras;
    const char *model = path_entry(save->arena, save->path);
    if (!extras || !model)
        return OK;
    const Source *source = extras->source;
    if (strcmp(model, source->entry) == 0 || strcmp(model, source->resolved) == 0)
        return OK;
    const char *data = save->writer.encoder.data.size ? arena_printf(save->arena, "%s.data", model) : model;
    const char *at_risk = NULL;
    if (table_get_text(&source->data_places, model))
        at_risk = save->path;
    else if (table_get_text(&source->data_places, data) || strcmp(data, source->resolved) == 0)
        at_risk = save->data_path;
    if (at_risk)
        return fail(err, IO_ERROR, "%s: cannot be written: the input model needs that file; choose another output name",
                    at_risk);
    return OK;
}

static Status write_measured(Save *save, OutputFile *data, OutputFile **model, Error *err)
{
    Encoder *encoder = &save->writer.encoder;
    TRY(output_open(save->arena, save->path, encoder->message.size, model, err));
    encoder_start_writing(encoder, *model, data);
    TRY(write_model(&save->writer));
    if (data)
        TRY(output_sync(data, err));
    return output_sync(*model, err);
}

/*
 * Two files cannot be renamed at once, and between the renames one model would lie beside the other's data. So an
 * interim model goes first, which reads the new data under its temporary name. From then on the output is the new one,
 * while a twin of the data and then the final model take their places.
 */
static Status commit_over_earlier(Save *save, Error *err)
{
    OutputFile *twin;
    TRY(output_duplicate(save->arena, save->data, save->writer.encoder.data.size >= LINKED_DATA_BYTES, &twin, err));
    TRY(output_link(twin, err));
    output_sync_folder(save->arena, save->path);
    TRY(output_commit(save->interim, err));
    output_keep(save->data, true);
    output_sync_folder(save->arena, save->path);
    TRY(output_commit(twin, err));
    output_sync_folder(save->arena, save->path);
    TRY(output_commit(save->model, err));
    output_keep(save->data, false);
    return OK;
}

static Status commit(Save *save, Error *err)
{
    TRY(output_link(save->model, err));
    if (save->interim)
        return commit_over_earlier(save, err);
    if (save->data)
        TRY(output_commit(save->data, err));
    return output_commit(save->model, err);
}

static void restore_signals(void *mask)
{
    pthread_sigmask(SIG_SETMASK, mask, NULL);
}

/* Until `holder` goes. A signal then waits for the temporary names to be gone. */
static void hold_signals(Arena *holder)
{
    sigset_t held, *earlier = NEW(holder, sigset_t);
    sigfillset(&held);
    pthread_sigmask(SIG_BLOCK, &held, earlier);
    arena_defer(holder, restore_signals, earlier);
}

static Status save_files(Save *save, Arena *signal_holder, const SaveOptions *options, Error *err)
{
    Encoder *encoder = &save->writer.encoder;
    TRY(choose_layout(save, save->writer.model->had_external_data || (options && options->external_data), err));
    TRY(check_input_survives(save, err));
    uint64_t data_size = encoder->data.size, size = data_size + encoder->message.size;
    if (data_size)
        TRY(output_open(save->arena, save->data_path, data_size, &save->data, err));
    encoder->options = options;
    TRY(write_measured(save, save->data, &save->model, err));

    if (save->data && access(save->path, F_OK) == 0) {
        encoder->options = NULL;
        TRY(measure(save, path_name(output_temporary_path(save->data))));
        TRY(write_measured(save, NULL, &save->interim, err));
    }
    hold_signals(signal_holder);
    TRY(commit(save, err));
    output_sync_folder(save->arena, save->path);
    if (options && options->progress)
        options->progress(options->progress_context, size, size);
    return OK;
}

Status model_save(const Model *model, const char *path, const SaveOptions *options, Error *err)
{
    /* An arena's children go before its own resources. */
    Arena *outer = arena_create_child(model->arena), *arena = arena_create_child(outer);
    Save save = {arena, .path = path, .data_path = arena_printf(arena, "%s.data", path)};
    writer_start(&save.writer, arena, model, err);
    Status status = save_files(&save, outer, options, err);
    arena_destroy(outer);
    return status;
}
